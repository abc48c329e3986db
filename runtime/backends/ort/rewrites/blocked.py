"""Editing an optimised graph that uses onnxruntime's blocked layout (NCHWc), which its x86 convolutions work in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from tightrope.runtime.backends.identity import cpu_identity
from tightrope.runtime.onnx.flow import reads_of, set_nodes
from tightrope.runtime.onnx.skeleton import offset_of
from tightrope.schemas.values import Array

DOMAIN = "com.microsoft.nchwc"
BLOCK = 16  # Channels in a block with AVX-512, and a multiple of the number with any other instructions.


def has_full_blocks() -> bool:
    """Say whether a block has `BLOCK` channels on this CPU. Edits that lay weights out were measured only there."""
    return "AVX512F" in cpu_identity()


def read_weight(weight: TensorProto, weights_file: Path) -> Array:
    """Read a weight as a flat array, since a blocked one does not lie as its shape says."""
    return np.fromfile(weights_file, np.float32, math.prod(weight.dims), offset=offset_of(weight))


def blocked_node(op: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    """Make a node of one of onnxruntime's operators for the blocked layout."""
    return helper.make_node(op, inputs, [output], domain=DOMAIN, **attributes)


def import_domain(model: ModelProto) -> None:
    """Let the model use the operators for the blocked layout."""
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)


def set_useful_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Replace a graph's nodes with those of `nodes` that lead to an output. onnxruntime would run the others too."""
    wanted = {value.name for value in graph.output}
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads_of(node))
            kept.append(node)
    set_nodes(graph, reversed(kept))
