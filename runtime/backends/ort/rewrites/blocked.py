"""Editing an optimised graph that uses onnxruntime's blocked layout (NCHWc), which its x86 convolutions work in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from tightrope.runtime.backends.identity import cpu_identity
from tightrope.runtime.onnx.flow import reads_of
from tightrope.runtime.onnx.skeleton import offset_of
from tightrope.schemas.values import Array

DOMAIN = "com.microsoft.nchwc"
BLOCK = 16  # Channels in a block with AVX-512, and a multiple of the number with any other instructions.


def has_full_blocks() -> bool:
    """Whether a block is `BLOCK` channels. Edits that lay weights out were measured only there."""
    return "AVX512F" in cpu_identity()


def read_weight(weight: TensorProto, weights_file: Path) -> Array:
    """Flat, since a blocked one does not lie as its shape says."""
    return np.fromfile(weights_file, np.float32, math.prod(weight.dims), offset=offset_of(weight))


def blocked_node(op: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs, [output], domain=DOMAIN, **attributes)


def import_domain(model: ModelProto) -> None:
    if all(each.domain != DOMAIN for each in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)


def replace_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """With those of `nodes` that lead to an output. onnxruntime would run the others too."""
    wanted, kept = {each.name for each in graph.output}, []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads_of(node))
            kept.append(NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(reversed(kept))
