"""Pipelines whose models follow one another."""

import numpy as np

from support.graphs import layers

WIDTH = 512
X = np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)
A, B = layers(2, WIDTH, seed=1), layers(2, WIDTH, seed=2)  # 2 MiB of weights each.
TOP_K = {"op": "top_k", "k": 5, "softmax": True}
TOP_K_BYTES = 5 * (4 + 8)  # A score and an index for each.


def chain(a=None, b=None, between=None, last=None, **keys):
    """x -> a -> between -> b -> last. `a` and `b` are the models' settings."""
    nodes = {"a": {"op": "infer", "model": "a"}, **(between or {}), "b": {"op": "infer", "model": "b"}}
    return {
        "inputs": {"x": "tensor"},
        "models": {"a": {"data": A, **(a or {})}, "b": {"data": B, **(b or {})}},
        "nodes": nodes | ({"best": last} if last else {}),
        **keys,
    }


def copies_in(pipeline):
    return [step for step in pipeline.plan().steps if step.kind == "copy"]
