"""Divides a layer whose one weight is larger than a segment, so that the model can be cut inside it.

Weights are divided only along their first axis, where each part is a run of bytes in the source and nothing is read.
A divided layer must refuse whatever the original refuses. Slice, MatMul and Add accept more than the layers that they
stand in for, so each rule below says what restores the check. A layer whose check cannot be restored stays whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tightrope.runtime.onnx.flow import attributes_of, opset_of, set_nodes, weight_names
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.runtime.onnx.skeleton import bytes_of, element_bits, is_external, rows_of
from tightrope.schemas.types import Shape

_LEAST_OPSET = 11
_AXES_AS_INPUT = 13  # From this opset on, Unsqueeze takes its axes as an input.
_TO_THE_END = 2**63 - 1


def split_large_layers(model: ModelProto, limit: int) -> None:
    """Divide, in place, each layer whose weight has more bytes than `limit`."""
    large = {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if is_external(tensor) and bytes_of(tensor) > limit and _has_rows(tensor)
    }
    if large and opset_of(model) >= _LEAST_OPSET:
        _Splitter(model, large, limit).rewrite()


def _has_rows(weight: TensorProto) -> bool:
    return len(weight.dims) > 1 and weight.dims[0] > 1 and element_bits(weight.data_type) >= 8


@dataclass(frozen=True, slots=True)
class _Part:
    """Some rows of a weight, as an initializer of their own."""

    name: str
    start: int
    stop: int
    is_last: bool


class _Splitter:
    """Each method that adds nodes gives the name of their result, or None if the layer stays whole."""

    def __init__(self, model: ModelProto, large: dict[str, TensorProto], limit: int) -> None:
        graph = self._graph = model.graph
        self._opset = opset_of(model)
        self._limit = limit
        self._large = large
        self._shapes: dict[str, Shape | None] = {name: kind.shape for name, kind in inferred_types(model).items()}
        self._shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._untransposed = {
            node.output[0]: node.input[0]
            for node in graph.node
            if (node.domain, node.op_type) == ("", "Transpose") and attributes_of(node).get("perm", [1, 0]) == [1, 0]
        }
        taken = weight_names(graph).union(*(node.output for node in graph.node))
        self._new_names = (name for number in itertools.count() if (name := f"tightrope/{number}") not in taken)
        self._parts: dict[str, list[_Part]] = {}  # By weight.
        self._nodes: list[NodeProto] = []

    def rewrite(self) -> None:
        rules = {"MatMul": self._matmul, "Gemm": self._gemm, "Conv": self._conv, "Gather": self._gather}
        for node in self._graph.node:
            rule = None if node.domain else rules.get(node.op_type)
            if rule and rule(list(filter(None, node.input)), attributes_of(node)):
                self._nodes[-1].output[0] = node.output[0]
            else:
                self._nodes.append(node)
        set_nodes(self._graph, self._nodes)

    def _matmul(self, inputs: Sequence[str], _: dict[str, Any]) -> str | None:
        left, right = inputs
        if self._is_large_matrix(self._untransposed.get(right, "")):
            return self._product_by_outputs(left, self._untransposed[right])
        return self._product_by_inputs(left, right) if self._is_large_matrix(right) else None

    def _gemm(self, inputs: Sequence[str], attributes: dict[str, Any]) -> str | None:
        left, right, *biases = inputs
        is_plain = (attributes.get("alpha", 1), attributes.get("beta", 1), attributes.get("transA", 0)) == (1, 1, 0)
        if not is_plain or not self._is_large_matrix(right):
            return None
        columns = self._large[right].dims[0 if attributes.get("transB") else 1]
        # Add would stretch the product to fit a bias with more rows, which Gemm refuses.
        if biases and self._shapes.get(biases[0]) not in ((), (1,), (1, 1), (columns,), (1, columns)):
            return None
        self._parts_of(right)
        if len(self._shapes.get(left) or ()) != 2:  # MatMul takes any rank. This fails on all but Gemm's.
            two_sides = self._add("Reshape", self._add("Shape", left), self._integer([2]))
            left = self._add("Reshape", left, two_sides)
        if attributes.get("transB"):
            product = self._product_by_outputs(left, right)
        else:
            product = self._product_by_inputs(left, right)
        return self._add("Add", product, biases[0]) if biases else product

    def _conv(self, inputs: Sequence[str], attributes: dict[str, Any]) -> str | None:
        image, kernel, *biases = inputs
        if attributes.get("group", 1) != 1 or kernel not in self._large:
            return None
        maps = []
        for part in self._parts_of(kernel):
            own_biases = [self._slice(bias, part, 0) for bias in biases]
            maps.append(self._add("Conv", image, part.name, *own_biases, **attributes))
        return self._add("Concat", *maps, axis=1)

    def _gather(self, inputs: Sequence[str], attributes: dict[str, Any]) -> str | None:
        """Every part looks up every index, held to its own rows, and keeps the answers to those that are its own."""
        table, given = inputs
        if attributes.get("axis", 0) != 0 or not self._is_large_matrix(table):
            return None
        parts = self._parts_of(table)
        zero, row_count = self._integer(0), self._integer(parts[-1].stop)
        given = self._add("Cast", given, to=TensorProto.INT64)
        from_start = self._add("Where", self._add("Less", given, zero), self._add("Add", given, row_count), given)
        # An index before the first row moves past the last, where the last part refuses it.
        indexes = self._add("Where", self._add("Less", from_start, zero), row_count, from_start)
        found = None
        for part in parts:
            own = self._add("Sub", indexes, self._integer(part.start))
            is_earlier = self._add("Less", own, zero)
            own = self._add("Where", is_earlier, zero, own)
            if not part.is_last:
                own = self._add("Where", self._add("Less", indexes, self._integer(part.stop)), own, zero)
            rows = self._add("Gather", part.name, own)
            found = self._add("Where", self._with_last_axis(is_earlier), found, rows) if found else rows
        return found

    def _product_by_inputs(self, left: str, weight: str) -> str:
        """Sum the products of each part with its own columns of `left`."""
        # Engines sum 16-bit floats in 32 bits. A partial sum that was stored in 16 could overflow.
        data_type = self._large[weight].data_type
        is_narrow = data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        total = ""
        for part in self._parts_of(weight):
            factors = [self._slice(left, part, -1), part.name]
            if is_narrow:
                factors = [self._add("Cast", factor, to=TensorProto.FLOAT) for factor in factors]
            product = self._add("MatMul", *factors)
            total = self._add("Add", total, product) if total else product
        return self._add("Cast", total, to=data_type) if is_narrow else total

    def _product_by_outputs(self, left: str, weight: str) -> str:
        """Join the products of `left` with each transposed part."""
        products = [self._add("MatMul", left, self._add("Transpose", part.name)) for part in self._parts_of(weight)]
        return self._add("Concat", *products, axis=-1)

    def _slice(self, tensor: str, part: _Part, axis: int) -> str:
        """The last slice of a tensor that may be too long takes all the rest, so that its reader refuses it."""
        shape = self._shapes.get(tensor)
        may_be_longer = part.is_last and not (shape and shape[axis] == part.stop)
        bounds = (part.start, _TO_THE_END if may_be_longer else part.stop, axis)
        return self._add("Slice", tensor, *(self._integer([bound]) for bound in bounds))

    def _with_last_axis(self, tensor: str) -> str:
        if self._opset >= _AXES_AS_INPUT:
            return self._add("Unsqueeze", tensor, self._integer([-1]))
        return self._add("Unsqueeze", tensor, axes=[-1])

    def _is_large_matrix(self, name: str) -> bool:
        return name in self._large and len(self._large[name].dims) == 2

    def _parts_of(self, name: str) -> list[_Part]:
        """Give a weight's parts, adding them to the graph the first time."""
        if name not in self._parts:
            weight = self._large[name]
            row_count = weight.dims[0]
            step = math.ceil(row_count / math.ceil(bytes_of(weight) / self._limit))
            self._parts[name] = []
            for start in range(0, row_count, step):
                stop = min(row_count, start + step)
                part = _Part(next(self._new_names), start, stop, is_last=stop == row_count)
                self._graph.initializer.append(rows_of(weight, part.name, start, stop))
                self._parts[name].append(part)
        return self._parts[name]

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._new_names)
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _integer(self, value: int | list[int]) -> str:
        name = next(self._new_names)
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
        return name
