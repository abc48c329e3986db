"""Divides a layer whose one weight is larger than a segment, so that the model can be cut inside it.

Weights are divided only along their first axis, where each part is a run of bytes in the source and nothing is read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tightrope.runtime.onnx.flow import attributes_of
from tightrope.runtime.onnx.skeleton import bytes_of, is_external, rows_of

_LEAST_OPSET = 11
_AXES_AS_INPUT = 13


@dataclass(frozen=True, slots=True)
class _Part:
    name: str
    start: int
    stop: int


class _Rewriter:
    def __init__(self, model: ModelProto, opset: int, limit: int) -> None:
        self._graph = model.graph
        self._opset = opset
        self._limit = limit
        self._large = {
            tensor.name: tensor
            for tensor in model.graph.initializer
            if is_external(tensor) and len(tensor.dims) > 1 and bytes_of(tensor) > limit
        }
        self._transposed = {
            node.output[0]: node.input[0]
            for node in model.graph.node
            if node.op_type == "Transpose" and attributes_of(node).get("perm", [1, 0]) == [1, 0]
        }
        self._parts: dict[str, list[_Part]] = {}
        self._numbers = itertools.count()
        self._nodes: list[NodeProto] = []

    def rewrite(self) -> None:
        if not self._large:
            return
        for node in self._graph.node:
            if not node.domain and (result := self._divided(node)):
                assert self._nodes[-1].output[0] == result
                self._nodes[-1].output[0] = node.output[0]
            else:
                self._nodes.append(NodeProto.FromString(node.SerializeToString()))
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [name := self._new_name()], **attributes))
        return name

    def _integer(self, value: int | list[int]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name := self._new_name()))
        return name

    def _new_name(self) -> str:
        return f"tightrope/{next(self._numbers)}"

    def _slice(self, tensor: str, part: _Part, axis: int) -> str:
        return self._add("Slice", tensor, *(self._integer([each]) for each in (part.start, part.stop, axis)))

    def _parts_of(self, name: str, rank: int | None = None) -> Sequence[_Part]:
        weight = self._large.get(name)
        if weight is None or rank not in (None, len(weight.dims)) or weight.dims[0] == 1:
            return ()
        if name not in self._parts:
            step = math.ceil(weight.dims[0] / math.ceil(bytes_of(weight) / self._limit))
            self._parts[name] = list(self._divide(weight, step))
        return self._parts[name]

    def _divide(self, weight: TensorProto, step: int) -> Iterator[_Part]:
        for start in range(0, weight.dims[0], step):
            part = _Part(self._new_name(), start, min(weight.dims[0], start + step))
            self._graph.initializer.append(rows_of(weight, part.name, part.start, part.stop))
            yield part

    def _divided(self, node: NodeProto) -> str | None:
        """The name of the result, or None if the node stays as it is."""
        inputs, given = [name for name in node.input if name], attributes_of(node)
        if node.op_type == "MatMul":
            if parts := self._parts_of(self._transposed.get(inputs[1], ""), 2):
                return self._by_outputs(inputs[0], parts)
            return self._by_inputs(inputs[0], parts) if (parts := self._parts_of(inputs[1], 2)) else None
        is_plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
        if node.op_type == "Gemm" and is_plain:
            if not (parts := self._parts_of(inputs[1], 2)):
                return None
            product = (self._by_outputs if given.get("transB") else self._by_inputs)(inputs[0], parts)
            return self._add("Add", product, inputs[2]) if inputs[2:] else product
        if node.op_type == "Conv" and given.get("group", 1) == 1 and (parts := self._parts_of(inputs[1])):
            pieces = [
                self._add("Conv", inputs[0], part.name, *(self._slice(bias, part, 0) for bias in inputs[2:]), **given)
                for part in parts
            ]
            return self._add("Concat", *pieces, axis=1)
        if node.op_type == "Gather" and given.get("axis", 0) == 0 and (parts := self._parts_of(inputs[0], 2)):
            return self._looked_up(inputs[1], parts)
        return None

    def _by_inputs(self, left: str, parts: Sequence[_Part]) -> str:
        total = ""
        for part in parts:
            product = self._add("MatMul", self._slice(left, part, -1), part.name)
            total = self._add("Add", total, product) if total else product
        return total

    def _by_outputs(self, left: str, parts: Sequence[_Part]) -> str:
        return self._add("Concat", *[self._add("MatMul", left, self._add("Transpose", p.name)) for p in parts], axis=-1)

    def _looked_up(self, indexes: str, parts: Sequence[_Part]) -> str:
        """Every part looks up every index, held to its own rows, and keeps the answers to those that are its own."""
        zero, given = self._integer(0), self._add("Cast", indexes, to=TensorProto.INT64)
        from_end = self._add("Add", given, self._integer(parts[-1].stop))
        indexes = self._add("Where", self._add("Less", given, zero), from_end, given)
        found = ""
        for part in parts:
            own = self._add("Sub", indexes, self._integer(part.start))
            is_earlier = self._add("Less", own, zero)
            own = self._add("Where", is_earlier, zero, own)
            if part is not parts[-1]:  # The last still refuses an index past the end.
                own = self._add("Where", self._add("Less", indexes, self._integer(part.stop)), own, zero)
            rows = self._add("Gather", part.name, own)
            if found and self._opset >= _AXES_AS_INPUT:
                rows = self._add("Where", self._add("Unsqueeze", is_earlier, self._integer([-1])), found, rows)
            elif found:
                rows = self._add("Where", self._add("Unsqueeze", is_earlier, axes=[-1]), found, rows)
            found = rows
        return found


def split_large_layers(model: ModelProto, limit: int) -> None:
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset >= _LEAST_OPSET:
        _Rewriter(model, opset, limit).rewrite()
