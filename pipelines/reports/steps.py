"""A plan's steps, with what each loads and unloads in the first window under the pools' own rule of eviction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from tightrope.reports.flow import turns_of
from tightrope.runtime.graph.plan import Need, Plan, RuntimePlan
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, Repeat
from tightrope.runtime.planning.eviction import Cycle, victim
from tightrope.schemas.facts import HOST, Segment


@dataclass(frozen=True, slots=True)
class StepReport:
    """One step of a plan, or one segment of a model."""

    name: str
    kind: str  # call, infer, copy or loop.
    place: str
    depth: int  # How many loops it is in.
    detail: str
    need_bytes: Mapping[str, int]  # What cannot be evicted while it runs in one lane.
    resident_bytes: Mapping[str, int]  # With the fixed bytes, every lane and the cached weights.
    weight_bytes: Mapping[str, int]  # Those cached weights.
    loads: tuple[str, ...]
    unloads: tuple[str, ...]

    @property
    def summary(self) -> str:
        moves = (("unloads", self.unloads), ("loads", self.loads))
        return "; ".join([self.detail, *(f"{verb} {', '.join(names)}" for verb, names in moves if names)])


class _Loaded(NamedTuple):
    name: str
    segment: Segment


def steps_of(plan: Plan, whole: RuntimePlan) -> Iterator[StepReport]:
    graph = plan.graph
    cycle = Cycle([need.segment.key for need in plan.needs if need.segment])
    position = 0
    loaded: dict[str, dict[str, _Loaded]] = {place: {} for place in whole.budgets}
    for need in plan.needs:
        kind, place, detail = _describe(graph, need)
        need_bytes, loads, unloads = dict(need.values), [], []
        if need.model and need.segment:
            need_bytes[place] = need_bytes.get(place, 0) + need.segment.weight_bytes + need.work_bytes
            if not graph.models[need.model].is_lowered and need.segment.key not in loaded[place]:
                loads.append(_segment_name(graph, need.model, need.segment))
                loaded[place][need.segment.key] = _Loaded(loads[-1], need.segment)
        resident, weights = {}, {}
        for where, cached in loaded.items():
            committed = whole.fixed_bytes(where) + whole.lanes * need.values.get(where, 0)
            unloads += _evict(cached, whole.budgets[where].capacity - committed, need, cycle, position)
            weights[where] = _weight_bytes(cached)
            resident[where] = committed + weights[where]
        if need.segment:
            position += 1
        moves = tuple(loads), tuple(unloads)
        yield StepReport(need.step.name, kind, place, need.depth, detail, need_bytes, resident, weights, *moves)


def _describe(graph: Graph, need: Need) -> tuple[str, str, str]:
    """Give the kind of the need's step, its place, and a phrase about it."""
    step = need.step
    if isinstance(step, Call):
        return "call", HOST, str(graph.types[step.output])
    if isinstance(step, Copy):
        return "copy", graph.place_of(step.output), f"{graph.types[step.output]}: {step.reason}"
    if isinstance(step, Loop):
        return "loop", HOST, "for each element"
    if isinstance(step, Repeat):
        return "loop", HOST, turns_of(step)
    if isinstance(step, Infer):
        placement = graph.placements[step.model]
        if graph.models[step.model].is_lowered:
            return "infer", placement.place, f"{graph.types[step.writes[0]]}; here since {placement.reason}"
        assert need.segment
        return "infer", placement.place, f"runs {_segment_name(graph, step.model, need.segment)}"
    assert_never(step)


def _segment_name(graph: Graph, model: str, segment: Segment) -> str:
    segments = graph.facts[model].segments
    return model if len(segments) == 1 else f"{model}[{segments.index(segment) + 1}]"


def _weight_bytes(cached: Mapping[str, _Loaded]) -> int:
    return sum(entry.segment.weight_bytes for entry in cached.values())


def _evict(cached: dict[str, _Loaded], room: int, need: Need, cycle: Cycle[str], position: int) -> list[str]:
    """Remove segments until the rest fit in `room`, and give their names."""
    names = []
    while _weight_bytes(cached) > room:
        idle = [key for key in cached if not need.segment or key != need.segment.key]
        mapped = [key for key in idle if cached[key].segment.mapped]
        chosen = victim(mapped or idle, [(cycle, position)])
        if chosen is None:
            break
        names.append(cached.pop(chosen).name)
    return names
