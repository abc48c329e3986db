"""Joins quantised segments into one ONNX model, whose weights go straight to a file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import BinaryIO

from onnx import GraphProto, ModelProto, NodeProto

from tightrope.runtime.onnx.flow import rename, set_nodes, weight_names
from tightrope.runtime.onnx.pieces import Span
from tightrope.runtime.onnx.skeleton import SMALL_BYTES, append_weight, is_external, tensors_in, tensors_in_node

WEIGHTS_FILE = "model.onnx_data"


class Stitcher:
    """A stitcher takes quantised segments in order, and gives a model with the inputs and outputs of `original`."""

    def __init__(self, original: ModelProto, weights_file: BinaryIO) -> None:
        self._weights_file = weights_file
        self._model = ModelProto(metadata_props=original.metadata_props)
        for function in original.functions:
            # Segments come with their functions inlined. One that has weights would point into the original's file.
            if not any(is_external(tensor) for node in function.node for tensor in tensors_in_node(node)):
                self._model.functions.append(function)
        self._opsets: dict[str, int] = {}
        self._count = 0
        weights = weight_names(original.graph)
        graph = self._model.graph
        graph.name = "int8"
        graph.input.extend(value for value in original.graph.input if value.name not in weights)
        graph.output.extend(original.graph.output)

    def add(self, segment: ModelProto, span: Span) -> None:
        """Append a segment. Its inputs and outputs get the span's names, and its other tensors names of their own."""
        graph = segment.graph
        self._count += 1
        ends = zip((*graph.input, *graph.output), (*span.inputs, *span.outputs), strict=True)
        names = {"": ""} | {value.name: name for value, name in ends}
        rename(graph, lambda name: names.get(name, f"tightrope/int8/{self._count}/{name}"))
        for tensor in tensors_in(graph):
            if len(tensor.raw_data) > SMALL_BYTES:
                append_weight(tensor, self._weights_file, WEIGHTS_FILE, [tensor.raw_data])
                tensor.ClearField("raw_data")
        self._model.graph.node.extend(graph.node)
        self._model.graph.initializer.extend(graph.initializer)
        self._model.graph.sparse_initializer.extend(graph.sparse_initializer)
        self._model.ir_version = max(self._model.ir_version, segment.ir_version)
        self._opsets |= {opset.domain: opset.version for opset in segment.opset_import}

    def finished(self) -> ModelProto:
        """Give the whole model, whose large weights are in the weights file."""
        model = self._model
        for domain, version in self._opsets.items():
            model.opset_import.add(domain=domain, version=version)
        _skip_round_trips(model.graph)
        set_nodes(model.graph, _quantising_at_once(model.graph.node))
        return model


def _skip_round_trips(graph: GraphProto) -> None:
    """Let each segment read the integers of the one before.

    At a cut, one segment turned its result back into floats and the next quantised it again, with the same range.
    What is left unread is removed when the model is prepared.
    """
    scalars = {weight.name for weight in graph.initializer if not weight.dims and not is_external(weight)}
    dequantised = {
        node.output[0]: list(node.input)
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[1] in scalars
    }
    again = {
        node.output[0]: dequantised[node.input[0]]
        for node in graph.node
        if node.op_type == "QuantizeLinear" and node.input[0] in dequantised
    }
    for node in graph.node:
        while node.op_type == "DequantizeLinear" and node.input[0] in again:
            node.input[:] = again[node.input[0]]


def _quantising_at_once(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """Put each QuantizeLinear straight after its input's maker, so that no cut can come between what is fused."""
    groups: list[list[NodeProto]] = []
    group_of: dict[str, list[NodeProto]] = {}
    for node in nodes:
        if node.op_type == "QuantizeLinear" and node.input[0] in group_of:
            group = group_of[node.input[0]]
        else:
            group = []
            groups.append(group)
        group.append(node)
        group_of.update(dict.fromkeys(node.output, group))
    return [node for group in groups for node in group]
