"""Joins quantised segments into one ONNX model, whose weights go straight to a file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import BinaryIO

from onnx import GraphProto, ModelProto, NodeProto

from tightrope.runtime.onnx.flow import rename
from tightrope.runtime.onnx.pieces import Span
from tightrope.runtime.onnx.skeleton import SMALL_BYTES, append_weight, tensors_in

WEIGHTS_FILE = "model.onnx_data"


class Stitcher:
    def __init__(self, original: ModelProto, weights_file: BinaryIO) -> None:
        self._weights_file = weights_file
        self._model = ModelProto(metadata_props=original.metadata_props, functions=original.functions)
        self._opsets: dict[str, int] = {}
        self._count = 0
        weights = {each.name for each in original.graph.initializer}
        graph = self._model.graph
        graph.name = "int8"
        graph.input.extend(each for each in original.graph.input if each.name not in weights)
        graph.output.extend(original.graph.output)

    def add(self, segment: ModelProto, span: Span) -> None:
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
        self._model.ir_version = max(self._model.ir_version, segment.ir_version)
        self._opsets |= {each.domain: each.version for each in segment.opset_import}

    def finished(self) -> ModelProto:
        model = self._model
        for domain, version in self._opsets.items():
            model.opset_import.add(domain=domain, version=version)
        _skip_round_trips(model.graph)
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in _quantising_at_once(model.graph.node)]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        return model


def _skip_round_trips(graph: GraphProto) -> None:
    """At a seam, one segment turned its result back into floats and the next quantised it again. Both used the same
    range, so the next can read the first's integers. What is left unread goes when the model is prepared."""
    scalars = {each.name for each in graph.initializer if not each.dims and not each.external_data}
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
    """Each QuantizeLinear straight after its input's maker, so that no cut can come between what is fused."""
    groups: list[list[NodeProto]] = []
    group_of: dict[str, list[NodeProto]] = {}
    for node in nodes:
        if node.op_type == "QuantizeLinear" and node.input[0] in group_of:
            group = group_of[node.input[0]]
        else:
            groups.append(group := [])
        group.append(node)
        group_of.update(dict.fromkeys(node.output, group))
    return [node for group in groups for node in group]
