"""A plan's graph as its author would draw it: steps that only pass values on are left out, and copies are kept."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tightrope.nodes.control_ops import AsImage, Choose, FrameOf, Holds, IsNull, Pack
from tightrope.nodes.input_kind import InputKind
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, Read, Repeat, Step
from tightrope.runtime.graph.walk import StepVisitor
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import PhotoType


@dataclass(frozen=True, slots=True)
class NodeReport:
    """One box in the picture of a graph."""

    name: str
    kind: str  # input, state, call, infer, copy, loop, gather or output.
    device: str  # A model's device, a copy's destination, or host.
    detail: str
    reads: tuple[int, ...] = ()  # Indexes of earlier nodes.
    conditions: tuple[int, ...] = ()  # The nodes whose values decide whether it runs.
    loop: int | None = None  # The index of the loop that it is in.


def nodes_of(graph: Graph) -> tuple[NodeReport, ...]:
    """Give the boxes for a graph, each after those that it reads."""
    return _NodeCollector(graph).nodes()


def turns_of(step: Repeat) -> str:
    """Say how often a repeat's body runs."""
    if step.most_turns is None:
        return "for each token"
    return f"{'up to ' if step.until else ''}{step.most_turns} turns"


class _NodeCollector(StepVisitor):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: list[NodeReport] = []
        self._makers: dict[int, tuple[int, ...]] = {}  # The nodes that each slot's value comes from.
        self._loop: int | None = None

    def nodes(self) -> tuple[NodeReport, ...]:
        self.visit_block(self._graph.steps)
        for name, read in self._graph.outputs.items():
            gives = str(type_at(self._graph.types[read.slot], read.path))
            self._nodes.append(NodeReport(name, "output", HOST, f"output: {gives}", self._sources([read])))
        return tuple(self._nodes)

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            if isinstance(call.op, Pack | Holds | AsImage):
                self._makers[call.output] = self._sources(call.reads)
            elif not isinstance(call.op, FrameOf | IsNull):
                kind, detail = self._describe(call)
                self._add_step(call, kind, HOST, detail)

    def visit_infer(self, step: Infer) -> None:
        device = self._graph.placements[step.model].settings.device
        self._add_step(step, "infer", device, f"runs {step.model} on {device}")

    def visit_copy(self, step: Copy) -> None:
        device = HOST if step.to_host else step.backend[1]
        self._add_step(step, "copy", device, f"{self._graph.types[step.output]}; {step.reason}")

    def visit_loop(self, step: Loop) -> None:
        outer, over = self._loop, self._sources([step.over])
        start = NodeReport(step.name, "loop", HOST, "for each element", over, self._conditions(step), outer)
        self._loop = self._add(start, [step.element])
        self.visit_block(step.steps)
        self._loop = outer
        reads, kept = self._sources(step.ends[:1]), self._sources(step.ends[1:])
        self._add(NodeReport(step.name, "gather", HOST, "gathers the results", reads, kept, outer), step.writes)

    def visit_repeat(self, step: Repeat) -> None:
        outer, initial = self._loop, self._sources(carry.initial for carry in step.carries)
        start = NodeReport(step.name, "loop", HOST, turns_of(step), initial, self._conditions(step), outer)
        self._loop = self._add(start, [step.turn, *(carry.slot for carry in step.carries)])
        self.visit_block(step.steps)
        self._loop = outer
        reads, until = self._sources([step.result]), self._sources([step.until] if step.until else [])
        self._add(NodeReport(step.name, "gather", HOST, "gives the last result", reads, until, outer), step.writes)

    def _sources(self, reads: Iterable[Read]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(maker for read in reads for maker in self._makers.get(read.slot, ())))

    def _conditions(self, step: Step) -> tuple[int, ...]:
        return self._sources(map(Read, step.guards))

    def _add(self, node: NodeReport, writes: Iterable[int]) -> int:
        index = len(self._nodes)
        self._makers |= dict.fromkeys(writes, (index,))
        self._nodes.append(node)
        return index

    def _add_step(self, step: Step, kind: str, device: str, detail: str) -> None:
        name = re.sub(r" \+ \S*/", " + ", step.name)  # Fused nodes need their common prefix only once.
        node = NodeReport(name, kind, device, detail, self._sources(step.reads), self._conditions(step), self._loop)
        self._add(node, step.writes)

    def _describe(self, call: Call) -> tuple[str, str]:
        """Give the kind of a call's box, and the line under its name."""
        gives = self._graph.types[call.output]
        if isinstance(call.op, InputKind):
            return "input", f"input: {'an image' if isinstance(gives, PhotoType) else gives}"
        if any(state.current == call.output for state in self._graph.states):
            return "state", f"state: {gives}"
        if isinstance(call.op, Choose):
            return "call", f"when, else: {gives}"
        if " + " in call.name:
            return "call", f"fused: {gives}"
        return "call", f"{_spelled(type(call.op))}: {gives}"


def _spelled(op: type) -> str:
    """Give an op's class by the name that a pipeline uses for it."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op.__name__.lstrip("_")).lower()
