"""A plan's graph as its author would draw it: the planner's own glue is left out, and its copies are kept."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tightrope.nodes.control_ops import AsImage, Choose, FrameOf, Holds, IsNull, Pack
from tightrope.nodes.input_kind import InputKind
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, Read, Step
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import PhotoType


@dataclass(frozen=True, slots=True)
class NodeReport:
    name: str
    kind: str  # input, state, call, infer, copy, loop, gather or output.
    device: str  # A model's device, a copy's destination, or host.
    detail: str
    reads: tuple[int, ...] = ()  # Indexes of earlier nodes.
    conditions: tuple[int, ...] = ()  # The nodes whose values decide whether it runs.
    loop: int | None = None  # The index of the loop that it is in.


def nodes_of(graph: Graph) -> tuple[NodeReport, ...]:
    return _Tracer(graph).nodes()


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: list[NodeReport] = []
        self._makers: dict[int, tuple[int, ...]] = {}  # By slot.

    def nodes(self) -> tuple[NodeReport, ...]:
        self._trace(self._graph.steps, None)
        for name, read in self._graph.outputs.items():
            gives = str(type_at(self._graph.types[read.slot], read.path))
            self._nodes.append(NodeReport(name, "output", HOST, f"output: {gives}", self._sources([read])))
        return tuple(self._nodes)

    def _sources(self, reads: Iterable[Read]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(maker for read in reads for maker in self._makers.get(read.slot, ())))

    def _add(self, node: NodeReport, writes: Iterable[int]) -> int:
        self._makers |= dict.fromkeys(writes, (len(self._nodes),))
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _trace(self, steps: Sequence[Step], loop: int | None) -> None:
        for step in steps:
            conditions = self._sources(map(Read, step.guards))
            if isinstance(step, Loop):
                reads = self._sources([step.over])
                start = NodeReport(step.name, "loop", HOST, "for each element", reads, conditions, loop)
                self._trace(step.steps, self._add(start, [step.element]))
                reads, kept = self._sources(step.ends[:1]), self._sources(step.ends[1:])
                self._add(NodeReport(step.name, "gather", HOST, "gathers the results", reads, kept, loop), step.writes)
            elif isinstance(step, Call) and isinstance(step.op, FrameOf | IsNull):
                continue
            elif isinstance(step, Call) and isinstance(step.op, Pack | Holds | AsImage):
                self._makers[step.output] = self._sources(step.reads)
            else:
                kind, device, detail = self._describe(step)
                name = re.sub(r" \+ \S*/", " + ", step.name)  # Fused nodes need their common prefix only once.
                node = NodeReport(name, kind, device, detail, self._sources(step.reads), conditions, loop)
                self._add(node, step.writes)

    def _describe(self, step: Call | Infer | Copy) -> tuple[str, str, str]:
        graph = self._graph
        if isinstance(step, Infer):
            device = graph.placements[step.model].settings.device
            return "infer", device, f"runs {step.model} on {device}"
        gives = graph.types[step.output]
        if isinstance(step, Copy):
            device = HOST if step.to_host else step.backend[1]
            return "copy", device, f"{gives}; {step.reason}"
        if isinstance(step.op, InputKind):
            return "input", HOST, f"input: {'an image' if isinstance(gives, PhotoType) else gives}"
        if any(state.current == step.output for state in graph.states):
            return "state", HOST, f"state: {gives}"
        op = "when, else" if isinstance(step.op, Choose) else "fused" if " + " in step.name else _spelled(type(step.op))
        return "call", HOST, f"{op}: {gives}"


def _spelled(op: type) -> str:
    """As a pipeline names it."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op.__name__.lstrip("_")).lower()
