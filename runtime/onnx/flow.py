"""An ONNX graph as a line of working nodes, each with the constants that it needs."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from onnx import GraphProto, NodeProto, helper

from tightrope.runtime.onnx.skeleton import bytes_of, subgraphs, tensors_in_node
from tightrope.schemas.errors import PipelineError

RANDOM_OPS = ("Random", "Multinomial", "Bernoulli")


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def reads_of(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = (*(name for inner in graph.node for name in reads_of(inner)), *(each.name for each in graph.output))
        yield from (name for name in used if name not in own)


def rename(graph: GraphProto, renamed: Callable[[str], str]) -> None:
    """Its tensors. Nodes lose their own names."""
    for node in graph.node:
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))
        for label in ("name", "doc_string", "metadata_props"):
            node.ClearField(label)
        for inner in subgraphs(node):
            rename(inner, renamed)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed(value.name)
    for weight in graph.initializer:
        weight.name = renamed(weight.name)


@dataclass(frozen=True, slots=True)
class Needs:
    nodes: tuple[NodeProto, ...]  # Repeatable nodes, in order.
    weights: tuple[str, ...]
    tensors: tuple[str, ...]  # From the model's inputs or from working nodes.


class Flow:
    """Nodes that compute only from constants, and DequantizeLinear, are not in the line: every segment that needs one
    repeats it. That keeps weights out of the tensors between segments, and quantised operators fusable."""

    def __init__(self, graph: GraphProto) -> None:
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = tuple(value.name for value in graph.input if value.name not in self.weights)
        self.outputs = tuple(value.name for value in graph.output)
        self.line: list[NodeProto] = []
        self._repeatable: dict[str, tuple[int, NodeProto]] = {}
        constant = set(self.weights)
        for position, node in enumerate(self._useful_in_order(graph)):
            folds = constant.issuperset(reads_of(node)) and not node.op_type.startswith(RANDOM_OPS)
            if folds:
                constant.update(node.output)
            if folds or node.op_type == "DequantizeLinear":
                self._repeatable.update(dict.fromkeys(node.output, (position, node)))
            else:
                self.line.append(node)

    def _useful_in_order(self, graph: GraphProto) -> Iterator[NodeProto]:
        """The file's own order where that is valid. networkx would cost the prepare child 19 MiB of the budget."""
        maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        useful, pending = set(), [maker[name] for name in self.outputs if name in maker]
        while pending:
            if (index := pending.pop()) not in useful:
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
            sorter.done(index := heapq.heappop(ready))
            yield graph.node[index]

    def needs(self, names: Iterable[str]) -> Needs:
        nodes: dict[int, NodeProto] = {}
        found: dict[str, None] = {}
        pending = list(names)[::-1]
        while pending:
            name = pending.pop()
            if name not in self._repeatable:
                found[name] = None
            elif (entry := self._repeatable[name])[0] not in nodes:
                nodes[entry[0]] = entry[1]
                pending.extend(reads_of(entry[1]))
        return Needs(
            tuple(nodes[position] for position in sorted(nodes)),
            tuple(name for name in found if name in self.weights),
            tuple(name for name in found if name not in self.weights),
        )

    def weight_bytes(self, node: NodeProto) -> int:
        needs = self.needs(reads_of(node))
        inner = (tensor for each in (node, *needs.nodes) for tensor in tensors_in_node(each))
        return sum(map(bytes_of, (*inner, *(self.weights[name] for name in needs.weights))))
