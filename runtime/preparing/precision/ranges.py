"""The ranges that a segment's tensors take.

onnxruntime's own calibrator keeps every tensor alive until the end of each run, which no small budget can hold.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tightrope.runtime.onnx.flow import set_nodes
from tightrope.schemas.values import Array

Range = tuple[np.float32, np.float32]
_ENDS = ("ReduceMin", "ReduceMax")


def watch(graph: GraphProto, names: Sequence[str]) -> None:
    """Add two outputs for each tensor: its least and greatest value, computed as soon as it is made."""

    def ends_of(made: Collection[str]) -> list[NodeProto]:
        return [
            helper.make_node(op, [name], [f"{name}/{op}"], keepdims=0) for name in made if name in names for op in _ENDS
        ]

    nodes = ends_of([value.name for value in graph.input])
    for node in graph.node:
        nodes += [node, *ends_of(node.output)]
    set_nodes(graph, nodes)
    graph.output.extend(
        helper.make_tensor_value_info(f"{name}/{op}", TensorProto.FLOAT, []) for name in names for op in _ENDS
    )


def widen(ranges: dict[str, Range], names: Sequence[str], ends: Sequence[Array]) -> None:
    """Widen the ranges to cover one more run. `ends` are the outputs that `watch` added."""
    for name, least, greatest in zip(names, ends[::2], ends[1::2], strict=True):
        low, high = ranges.get(name, (least, greatest))
        ranges[name] = np.float32(np.fmin(low, least)), np.float32(np.fmax(high, greatest))
