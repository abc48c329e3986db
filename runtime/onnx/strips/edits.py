"""The edits that let a graph run in strips. Each leaves its results as they were, up to rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from tightrope.runtime.onnx.flow import attributes_of, opset_of, set_nodes
from tightrope.runtime.onnx.strips.stretches import LARGE_BYTES, Stretch
from tightrope.runtime.onnx.strips.tensors import Sample
from tightrope.schemas.types import TensorType

_SIZES_INPUT = {"Reshape": 1, "Resize": 3}
_AXES_BECAME_INPUTS = 18  # The opset in which ReduceMean's did.


class _NodeWriter:
    """Writes nodes and constants whose names all start with one prefix."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self._count = 0
        self.nodes: list[NodeProto] = []

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}/strips/{self._count}"

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = self._new_name()
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output or self._new_name()], **attributes))
        return str(self.nodes[-1].output[0])


def split_instance_norms(model: ModelProto, sample: Sample) -> bool:
    """Spell out each large InstanceNormalization, and say whether there was one.

    Whole, it is local along no side. Its statistics can be taken channel by channel, and the rest is element-wise.
    """
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    nodes: list[NodeProto] = []
    for node in graph.node:
        given = sample.get(node.input[0]) if node.op_type == "InstanceNormalization" else None
        is_known = isinstance(given, TensorType) and given.is_concrete and given.dtype == "float32"
        if given is not None and is_known and given.nbytes > LARGE_BYTES:
            nodes += _spelled_out(model, node, makers.get(node.input[0]), len(given.shape or ()))
        else:
            nodes.append(node)
    has_changed = len(nodes) > len(graph.node)
    set_nodes(graph, nodes)
    return has_changed


def _spelled_out(model: ModelProto, norm: NodeProto, maker: NodeProto | None, rank: int) -> list[NodeProto]:
    writer = _NodeWriter(model.graph, norm.output[0])
    sides = list(range(2, rank))

    def given() -> str:
        # Group normalisation is exported as a reshape and this. One reshape for all readers would exist whole.
        if maker is not None and maker.op_type == "Reshape":
            return writer.add("Reshape", *maker.input, **attributes_of(maker))
        return str(norm.input[0])

    def mean_of(name: str) -> str:
        if opset_of(model) < _AXES_BECAME_INPUTS:
            return writer.add("ReduceMean", name, axes=sides)
        return writer.add("ReduceMean", name, writer.constant(sides))

    def by_channel(name: str) -> str:
        return writer.add("Reshape", name, writer.constant([-1, *[1] * len(sides)]))

    mean = mean_of(given())
    centred = writer.add("Sub", given(), mean)
    variance = mean_of(writer.add("Mul", centred, centred))
    epsilon = writer.constant(attributes_of(norm).get("epsilon", 1e-5), np.float32)
    factor = writer.add("Div", by_channel(norm.input[1]), writer.add("Sqrt", writer.add("Add", variance, epsilon)))
    # As a weight, the bias could not be divided by channel. This makes it a value, like the factor.
    bias = writer.add("Expand", by_channel(norm.input[2]), writer.add("Shape", factor))
    scaled = writer.add("Mul", writer.add("Sub", given(), mean), factor)
    writer.add("Add", scaled, bias, output=norm.output[0])
    return writer.nodes


def nodes_for_strips(graph: GraphProto, stretch: Stretch, sample: Sample) -> Iterator[NodeProto]:
    """Give the stretch's nodes. One that is told its output's sizes takes the divided one from its input instead."""
    for node in stretch.nodes:
        position = _SIZES_INPUT.get(node.op_type)
        if position is None or not any(node.input[position:]):
            yield node
            continue
        given, made = stretch.axes[node.input[0]], stretch.axes[node.output[0]]
        writer = _NodeWriter(graph, node.output[0])
        length = writer.add("Gather", writer.add("Shape", node.input[0]), writer.constant([given.index]))
        scale = Fraction(made.step, given.step)
        length = writer.add("Mul", length, writer.constant([scale.numerator]))
        length = writer.add("Div", length, writer.constant([scale.denominator]))
        edited = NodeProto.FromString(node.SerializeToString())
        rank = len(sample[node.output[0]].shape or ())
        edited.input[position] = _with_entry(writer, node.input[position], rank, made.index, length)
        yield from (*writer.nodes, edited)


def _with_entry(writer: _NodeWriter, vector: str, count: int, index: int, entry: str) -> str:
    def entries(positions: Sequence[int]) -> list[str]:
        return [writer.add("Gather", vector, writer.constant(positions))] if positions else []

    return writer.add("Concat", *entries(range(index)), entry, *entries(range(index + 1, count)), axis=0)
