"""The parts that decoders share, with the inputs and outputs that `generate` looks for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import affine
from tightrope.schemas.units import MiB

_MOST_WEIGHT_BYTES = 8 * MiB  # So that a segment holds a whole product, and building never holds much more.


class CachedAttention:
    """Causal self-attention over a cache, in the one operator that can update that cache in place."""

    def __init__(self, graph: GraphBuilder, heads: int, cached_heads: int, head_size: int) -> None:
        self._graph = graph
        self._heads = heads
        self._cached_heads = cached_heads
        self._head_size = head_size
        mask = graph.input("attention_mask", [1, "total_length"], TensorProto.INT64)
        self.total_length = graph.node("Cast", graph.node("Size", mask), to=TensorProto.INT32)
        self._last_position = graph.node("Sub", self.total_length, graph.constant([1], np.int32))

    def apply(self, layer: int, parts: Sequence[str], rotation: Sequence[str] = (), **attributes: Any) -> str:
        """Add one layer's attention. `parts` are its queries, keys and values, apart or side by side in one tensor."""
        graph, heads, size = self._graph, self._cached_heads, self._head_size
        kinds = ("key", "value")
        return graph.fused(
            "GroupQueryAttention",
            *(*parts, "", "")[:3],
            *(graph.input(f"past_key_values.{layer}.{kind}", [1, heads, "past_length", size]) for kind in kinds),
            self._last_position,
            self.total_length,
            *rotation,
            shape=[1, "length", self._heads * size],
            outputs={f"present.{layer}.{kind}": [1, heads, "total_length", size] for kind in kinds},
            num_heads=self._heads,
            kv_num_heads=heads,
            do_rotary=int(bool(rotation)),
            **attributes,
        )


def embed_tokens(graph: GraphBuilder, name: str) -> str:
    """Add the input `input_ids`, and the lookup of their rows in the layer `name`."""
    tokens = graph.input("input_ids", [1, "length"], TensorProto.INT64)
    return graph.node("Gather", graph.stored(f"{name}.weight"), tokens)


def project(graph: GraphBuilder, x: str, *names: str) -> str:
    """Add linear layers that read the same input, with their results side by side.

    Small ones become one product, and a large one several, each for some of its outputs.
    """
    checkpoint = graph.checkpoint
    shapes = [checkpoint.shape(f"{name}.weight") for name in names]

    def product(*parts: tuple[str, range]) -> str:
        matrix = np.concatenate([checkpoint.read(f"{name}.weight", rows) for name, rows in parts])
        biases = [
            checkpoint.read(f"{name}.bias", rows) if f"{name}.bias" in checkpoint else np.zeros(len(rows), np.float32)
            for name, rows in parts
        ]
        bias = np.concatenate(biases)
        name, rows = parts[0]
        return affine(graph, x, f"{name}.from_{rows.start}", matrix, bias if bias.any() else None)

    if 4 * sum(map(math.prod, shapes)) <= _MOST_WEIGHT_BYTES:
        return product(*((name, range(shape[0])) for name, shape in zip(names, shapes, strict=True)))
    products = []
    for name, (outputs, inputs) in zip(names, shapes, strict=True):
        step = math.ceil(outputs / math.ceil(4 * outputs * inputs / _MOST_WEIGHT_BYTES))
        products += [product((name, range(outputs)[start : start + step])) for start in range(0, outputs, step)]
    return graph.node("Concat", *products, axis=-1)


def last_position(graph: GraphBuilder, x: str) -> str:
    """Keep only the position from which the next token is chosen."""
    return graph.node("Gather", x, graph.constant([-1]), axis=1)


def score_tokens(graph: GraphBuilder, x: str, name: str) -> None:
    """Add the head, and make it the model's output `logits`."""
    project(graph, x, name)
    graph.output("logits", [1, 1, graph.checkpoint.shape(f"{name}.weight")[0]])
