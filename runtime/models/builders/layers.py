"""The layers that the families share. `name` is always the layer's prefix in the checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tightrope.runtime.models.builders.checkpoint import Floats
from tightrope.runtime.models.builders.graph import GraphBuilder

_BATCH_NORM_EPSILON = 1e-5


def conv_norm(graph: GraphBuilder, x: str, conv: str, norm: str, stride: int = 1) -> str:
    """Add a convolution, with the batch normalisation after it folded in."""
    read = graph.checkpoint.read
    gain = read(f"{norm}.weight") / np.sqrt(read(f"{norm}.running_var") + np.float32(_BATCH_NORM_EPSILON))
    kernel = read(f"{conv}.weight")
    kernel *= gain[:, None, None, None]
    side = kernel.shape[-1]
    return graph.node(
        "Conv",
        x,
        graph.weight(f"{conv}.weight", kernel),
        graph.weight(f"{conv}.bias", read(f"{norm}.bias") - read(f"{norm}.running_mean") * gain),
        kernel_shape=[side] * 2,
        strides=[stride] * 2,
        pads=[side // 2] * 4,
    )


def linear(graph: GraphBuilder, x: str, name: str, gain: Floats | float = 1.0) -> str:
    """Add a linear layer from the checkpoint, with `gain` on its outputs folded in."""
    bias = graph.checkpoint.read(f"{name}.bias") if f"{name}.bias" in graph.checkpoint else None
    return affine(graph, x, name, graph.checkpoint.read(f"{name}.weight"), bias, gain)


def affine(
    graph: GraphBuilder, x: str, name: str, matrix: Floats, bias: Floats | None, gain: Floats | float = 1.0
) -> str:
    """Add a product and its bias. `matrix` has a row for each output, and is scaled in place."""
    # Written transposed: quantisers take a MatMul only if its second input is itself a weight.
    columns = matrix.T
    columns *= gain
    x = graph.node("MatMul", x, graph.weight(f"{name}.weight", columns))
    return x if bias is None else graph.node("Add", x, graph.weight(f"{name}.bias", bias * gain))


def classify(graph: GraphBuilder, x: str, name: str) -> None:
    """Add the last linear layer, and make it the model's output `logits`."""
    linear(graph, x, name)
    graph.output("logits", ["batch", len(graph.checkpoint.read(f"{name}.bias"))])


def layer_norm(graph: GraphBuilder, x: str, name: str, epsilon: float) -> str:
    gain, bias = graph.stored(f"{name}.weight"), graph.stored(f"{name}.bias")
    return graph.node("LayerNormalization", x, gain, bias, axis=-1, epsilon=float(epsilon))


@dataclass(frozen=True, slots=True)
class Attention:
    """One multi-head attention layer is described by the prefixes of its four linear layers, and its size."""

    query: str
    key: str
    value: str
    output: str
    width: int
    heads: int

    def apply(
        self,
        graph: GraphBuilder,
        queries: str,
        keys: str,
        values: str,
        gain: Floats | float = 1.0,
        mask: str | None = None,
    ) -> str:
        """Add the layer to the graph, with `gain` on its outputs folded in. `mask` is added to the scores."""
        read, head_width = graph.checkpoint.read, self.width // self.heads

        def by_head(x: str, order: list[int]) -> str:
            return graph.node("Transpose", graph.reshape(x, 0, 0, self.heads, head_width), perm=order)

        queries = by_head(linear(graph, queries, self.query, head_width**-0.5), [0, 2, 1, 3])
        # The keys' bias adds the same to all of a query's scores, which softmax ignores.
        keys = by_head(affine(graph, keys, self.key, read(f"{self.key}.weight"), None), [0, 2, 3, 1])
        scores = graph.node("MatMul", queries, keys)
        shares = graph.node("Softmax", scores if mask is None else graph.node("Add", scores, mask), axis=-1)
        values = by_head(affine(graph, values, self.value, read(f"{self.value}.weight"), None), [0, 2, 1, 3])
        mixed = graph.node("Transpose", graph.node("MatMul", shares, values), perm=[0, 2, 1, 3])

        matrix, bias = read(f"{self.output}.weight"), read(f"{self.output}.bias")
        if f"{self.value}.bias" in graph.checkpoint:
            # The shares sum to one, so the values' bias passes through whole and can join the last one.
            bias += matrix @ read(f"{self.value}.bias")
        return affine(graph, graph.reshape(mixed, 0, 0, self.width), self.output, matrix, bias, gain)
