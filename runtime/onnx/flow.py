"""An ONNX graph as a line of working nodes, each with the constants that it needs; and helpers for editing graphs."""

from __future__ import annotations

import graphlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tightrope.runtime.onnx.skeleton import bytes_of, dense_bytes_of, is_external, subgraphs, tensors_in_node
from tightrope.schemas.errors import PipelineError

_RANDOM_OPS = ("Random", "Multinomial", "Bernoulli")


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """Give a node's attributes as Python values, by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def opset_of(model: ModelProto) -> int:
    """Give the version of ONNX's standard operators that a model uses, or 0 if it uses none."""
    return next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0)


def weight_names(graph: GraphProto) -> set[str]:
    """Give the names of a graph's initializers, dense and sparse. Older models list them among the inputs too."""
    return {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}


def is_random(node: NodeProto) -> bool:
    """Say whether a node may give another result on the same inputs."""
    if node.op_type.startswith(_RANDOM_OPS):
        return True
    if node.op_type == "Dropout" and any(node.input[2:]):  # Its third input can switch training on.
        return True
    return any(is_random(inner) for graph in subgraphs(node) for inner in graph.node)


def reads_of(node: NodeProto) -> Iterator[str]:
    """Give a node's inputs, and whatever its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = weight_names(graph) | {value.name for value in graph.input}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads_of(inner)]
        used += [value.name for value in graph.output]
        yield from (name for name in used if name not in own)


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Replace a graph's nodes. The new ones may include the old."""
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def filled_constants(graph: GraphProto) -> dict[str, int]:
    """Give the size of each tensor that ConstantOfShape makes from a constant. Engines fold those into weights."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    sizes = {}
    for node in graph.node:
        shape = constants.get(node.input[0]) if node.op_type == "ConstantOfShape" else None
        if shape is not None and shape.data_type == TensorProto.INT64 and not is_external(shape):
            element_bytes = bytes_of(node.attribute[0].t) if node.attribute else 4
            sizes[node.output[0]] = element_bytes * max(0, math.prod(numpy_helper.to_array(shape).ravel().tolist()))
    return sizes


def rename(graph: GraphProto, renamed: Callable[[str], str]) -> None:
    """Rename every tensor in a graph, at any depth. Nodes lose their own names."""
    for node in graph.node:
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))
        for label in ("name", "doc_string", "metadata_props"):
            node.ClearField(label)
        for inner in subgraphs(node):
            rename(inner, renamed)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed(value.name)
    for weight in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        weight.name = renamed(weight.name)


@dataclass(frozen=True, slots=True)
class Dependencies:
    """All that a segment must hold or be given in order to have some tensors."""

    nodes: tuple[NodeProto, ...]  # Repeatable nodes, in order.
    weights: tuple[str, ...]
    sparse_weights: tuple[str, ...]
    tensors: tuple[str, ...]  # From the model's inputs or from working nodes.


class Flow:
    """A flow puts a graph's working nodes in one line, which can be cut at any position.

    Nodes that compute only from constants, and DequantizeLinear, are not in the line: every segment that needs one
    repeats it. That keeps weights out of the tensors between segments, and quantised operators fusable.
    """

    def __init__(self, graph: GraphProto) -> None:
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse_weights = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        self._filled = filled_constants(graph)
        constants = weight_names(graph)
        self.inputs = tuple(value.name for value in graph.input if value.name not in constants)
        self.outputs = tuple(value.name for value in graph.output)
        self.line: list[NodeProto] = []
        self._repeatable: dict[str, tuple[int, NodeProto]] = {}  # By output: the node's position, and the node.
        for position, node in enumerate(self._useful_in_order(graph)):
            is_constant = constants.issuperset(reads_of(node)) and not is_random(node)
            if is_constant:
                constants.update(node.output)
            if is_constant or node.op_type == "DequantizeLinear":
                self._repeatable.update(dict.fromkeys(node.output, (position, node)))
            else:
                self.line.append(node)

    def _useful_in_order(self, graph: GraphProto) -> Iterator[NodeProto]:
        """Give the nodes that lead to an output, in the file's own order where that is valid.

        It uses graphlib, since networkx would cost the child 19 MiB of the budget.
        """
        maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        useful = set()
        pending = [maker[name] for name in self.outputs if name in maker]
        while pending:
            index = pending.pop()
            if index not in useful:
                useful.add(index)
                earlier = [maker[name] for name in reads_of(graph.node[index]) if name in maker]
                sorter.add(index, *earlier)
                pending += earlier
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise PipelineError("the model's graph has a cycle; export it again") from error
        ready: list[int] = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            first = heapq.heappop(ready)
            sorter.done(first)
            yield graph.node[first]

    def dependencies(self, names: Iterable[str]) -> Dependencies:
        """Trace these tensors back through repeatable nodes, to weights and to tensors that must be given."""
        nodes: dict[int, NodeProto] = {}
        found: dict[str, None] = {}
        pending = list(names)[::-1]
        while pending:
            name = pending.pop()
            if name not in self._repeatable:
                found[name] = None
                continue
            position, node = self._repeatable[name]
            if position not in nodes:
                nodes[position] = node
                pending.extend(reads_of(node))
        return Dependencies(
            tuple(nodes[position] for position in sorted(nodes)),
            tuple(name for name in found if name in self.weights),
            tuple(name for name in found if name in self.sparse_weights),
            tuple(name for name in found if name not in self.weights and name not in self.sparse_weights),
        )

    def weight_bytes(self, node: NodeProto) -> int:
        """Give the size of all the weights that a segment must hold for this node."""
        needed = self.dependencies(reads_of(node))
        tensors = [self.weights[name] for name in needed.weights]
        for holder in (node, *needed.nodes):
            tensors += tensors_in_node(holder)
        sparse_bytes = sum(dense_bytes_of(self.sparse_weights[name]) for name in needed.sparse_weights)
        filled_bytes = sum(self._filled.get(holder.output[0], 0) for holder in needed.nodes)
        return sum(map(bytes_of, tensors)) + sparse_bytes + filled_bytes
