"""A plan, as data and as text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from tightrope.nodes.imaging.photo import MAX_PIXELS
from tightrope.nodes.inputs.image import ImageInput
from tightrope.reports.flow import NodeReport, nodes_of
from tightrope.reports.pictures.mermaid import flowchart
from tightrope.reports.pictures.page import fragment, page
from tightrope.runtime.graph.plan import WORK, Need, Plan, RuntimePlan
from tightrope.runtime.graph.steps import Call, Copy, Infer
from tightrope.runtime.planning.eviction import Cycle, victim
from tightrope.runtime.planning.refusals import item_need
from tightrope.schemas.facts import HOST, Timing
from tightrope.schemas.types import PhotoType
from tightrope.schemas.units import format_size
from tightrope.view import PipelineView

_MOST_SEGMENTS_LISTED = 4


@dataclass(frozen=True, slots=True)
class StepReport:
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


@dataclass(frozen=True, slots=True)
class ModelReport:
    engine: str
    device: str
    reason: str
    precision: str
    segments: int
    weight_bytes: int
    work_bytes: int
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PlanReport:
    name: str
    budget_bytes: Mapping[str, int]  # Only those stated.
    peak_bytes: Mapping[str, int]
    smallest_bytes: Mapping[str, int]
    fixed_bytes: Mapping[str, Mapping[str, int]]
    lanes: int
    threads: int
    window: int
    swaps: bool
    dominant: str
    largest_image_pixels: int | None
    models: Mapping[str, ModelReport]
    steps: tuple[StepReport, ...]
    nodes: tuple[NodeReport, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self) -> str:
        """A page that stands alone: the graph, and the memory at each step."""
        return page(self)

    def to_mermaid(self) -> str:
        return flowchart(self.nodes)

    def _repr_html_(self) -> str:
        return fragment(self)

    def __str__(self) -> str:
        return "\n".join([*self._table(), "", *self.summary()])

    def _table(self) -> Iterator[str]:
        rows = [("step", "on", "needs", "")]
        for (_, kind), group in groupby(self.steps, lambda step: (step.name, step.kind)):
            steps = list(group)
            is_long = kind == "infer" and len(steps) > _MOST_SEGMENTS_LISTED
            rows += [_row(steps)] if is_long else [_row([step]) for step in steps]
        name, place, need = (max(len(row[column]) for row in rows) for column in range(3))
        yield from (f"{a:{name}}  {b:{place}}  {c:>{need}}  {d}".rstrip() for a, b, c, d in rows)

    def summary(self) -> Iterator[str]:
        for label, model in self.models.items():
            pieces = "whole" if model.segments == 1 else f"in {model.segments} segments"
            yield (
                f"{label}: {format_size(model.weight_bytes)} of weights, {pieces}, {model.precision} precision, "
                f"on {model.device} with {model.engine} ({model.reason})"
            )
            yield from (f"  {note}" for note in model.notes)
        weights = "weights are swapped" if self.swaps else "nothing is ever unloaded"
        yield f"lanes: {self.lanes}; threads in each: {self.threads}; window: up to {self.window}; {weights}"
        for where, peak in self.peak_bytes.items():
            budget = f" of {format_size(self.budget_bytes[where])}" if where in self.budget_bytes else ""
            smallest = format_size(self.smallest_bytes[where])
            yield f"{where}: peak {format_size(peak)}{budget}; smallest budget {smallest}"
            if parts := [f"{what} {format_size(nbytes)}" for what, nbytes in self.fixed_bytes[where].items() if nbytes]:
                yield f"  fixed: {', '.join(parts)}"
        yield self.dominant
        if self.largest_image_pixels is not None:
            yield f"the largest baseline JPEG that fits has {self.largest_image_pixels // 100_000 / 10:g} megapixels"


def _row(steps: Sequence[StepReport]) -> tuple[str, str, str, str]:
    """For one step, or for all the segments of a model."""
    first, said = steps[0], steps[0].summary
    if len(steps) > 1:
        moves = {"loads": sum(len(s.loads) for s in steps), "unloads": sum(len(s.unloads) for s in steps)}
        runs = f"{first.detail.rpartition('[')[0]} in {len(steps)} segments"
        said = "; ".join([runs, *(f"{verb} {count}" for verb, count in moves.items() if count)])
    need = max(step.need_bytes.get(step.place, 0) for step in steps)
    return "  " * first.depth + first.name, first.place, format_size(need), said


def report(view: PipelineView, *, may_prepare: bool) -> PlanReport:
    smallest, _ = view.runtime.smallest_budgets(may_prepare=may_prepare)
    plan, layout = view.plan, view.runtime_plan
    models = {
        model: ModelReport(
            placement.settings.engine,
            placement.settings.device,
            placement.reason,
            facts.precision,
            len(facts.segments),
            facts.weight_bytes,
            facts.work_bytes,
            (*facts.notes, *_timing_notes(facts.timing)),
        )
        for model, placement in plan.graph.placements.items()
        for facts in [plan.graph.facts[model]]
        if facts.notes or not plan.graph.models[model].is_lowered
    }
    return PlanReport(
        view.name,
        {place: budget.capacity for place, budget in layout.budgets.items() if budget.is_stated},
        {place: layout.peak(place) for place in layout.budgets},
        smallest,
        {place: dict(fixed) for place, fixed in layout.fixed.items()},
        view.lanes,
        plan.graph.threads // view.lanes,
        plan.batch_sizes.window,
        not layout.resident >= layout.budgets.keys(),
        _dominant(plan, layout),
        _largest_image(plan, layout),
        models,
        tuple(_steps(plan, layout)),
        nodes_of(plan.graph),
    )


def _timing_notes(timing: Timing) -> Iterator[str]:
    if scaling := timing.scaling:
        shared, apart = scaling.two_threads, scaling.two_lanes
        yield f"two cores ran it {shared:.1f} times as fast as one when sharing an item, and {apart:.1f} with one each"
    if timing.best_batch:
        yield f"it runs in batches of {timing.best_batch}, since larger ones were no faster"


def _segment_name(plan: Plan, need: Need) -> str:
    segments = plan.graph.facts[need.model or ""].segments
    return f"{need.model}" if len(segments) == 1 else f"{need.model}[{segments.index(need.segment) + 1}]"


def _steps(plan: Plan, layout: RuntimePlan) -> Iterator[StepReport]:
    """The first window, played with the eviction rule that the pools use."""
    graph = plan.graph
    keys = [need.segment.key for need in plan.needs if need.segment]
    mapped = {need.segment.key for need in plan.needs if need.segment and need.segment.mapped}
    cycle, position = Cycle(keys), 0
    loaded: dict[str, dict[str, tuple[str, int]]] = {place: {} for place in layout.budgets}
    for need in plan.needs:
        step, loads, unloads, own = need.step, [], [], dict(need.values)
        kind, place, detail = "loop", HOST, "for each element"
        if isinstance(step, Call):
            kind, detail = "call", str(graph.types[step.output])
        elif isinstance(step, Copy):
            kind, place, detail = "copy", graph.place_of(step.output), f"{graph.types[step.output]}: {step.reason}"
        elif isinstance(step, Infer) and need.segment:
            kind, place, detail = "infer", graph.placements[step.model].place, f"runs {_segment_name(plan, need)}"
            own[place] = own.get(place, 0) + need.segment.weight_bytes + need.work_bytes
            if graph.models[step.model].is_lowered:
                detail = f"{graph.types[step.writes[0]]}; here since {graph.placements[step.model].reason}"
            elif need.segment.key not in loaded[place]:
                loaded[place][need.segment.key] = _segment_name(plan, need), need.segment.weight_bytes
                loads.append(_segment_name(plan, need))
        resident, weights = {}, {}
        for where, cached in loaded.items():
            firm = sum(layout.fixed[where].values()) + layout.lanes * need.values.get(where, 0)
            while (total := firm + sum(nbytes for _, nbytes in cached.values())) > layout.budgets[where].capacity:
                idle = [key for key in cached if not need.segment or key != need.segment.key]
                idle = [key for key in idle if key in mapped] or idle
                if (chosen := victim(idle, [(cycle, position)])) is None:
                    break
                unloads.append(cached.pop(chosen)[0])
            resident[where], weights[where] = total, total - firm
        position += need.segment is not None
        moves = tuple(loads), tuple(unloads)
        yield StepReport(step.name, kind, place, need.depth, detail, own, resident, weights, *moves)


def _dominant(plan: Plan, layout: RuntimePlan) -> str:
    fixed = layout.fixed[HOST]
    busiest = max(plan.needs, key=lambda need: need.values.get(HOST, 0))
    values = layout.lanes * busiest.values.get(HOST, 0)
    work = fixed.get(WORK, 0)
    weights = layout.peak(HOST) - sum(fixed.values()) - values
    hungriest = max(plan.needs, key=lambda need: need.work_bytes).model
    lower_values = (
        "`max_side` on decode, or a smaller `max_pixels`," if isinstance(busiest.step, Call) else "smaller inputs"
    )
    nbytes, what, cure = max(
        (weights, "weights", "a smaller `memory` lowers it, by keeping fewer of them loaded"),
        (work, f"the work memory of {hungriest}", "a smaller input, `shapes`, `batch` or `threads` lowers it"),
        (values, f"the values at {busiest.step.name}", f"{lower_values} or fewer `threads` lower it"),
        (fixed["queue"], "room for waiting items and results", "a smaller `memory` lowers it"),
        (fixed["floor"], "the interpreter and libraries", "no setting lowers it"),
    )
    return f"the largest part of the peak is {what} ({format_size(nbytes)}); {cure}"


def _largest_image(plan: Plan, layout: RuntimePlan) -> int | None:
    intakes = [step for step in plan.graph.steps if isinstance(step, Call) and isinstance(step.op, ImageInput)]
    if not intakes:
        return None
    room = layout.budgets[HOST].capacity - layout.firm_bytes(HOST)
    low, high = 0, min(getattr(step.op, "max_pixels", None) or MAX_PIXELS for step in intakes)

    def fits(pixels: int) -> bool:
        photo = PhotoType(max(1, math.isqrt(pixels * 3 // 4)), max(1, math.isqrt(pixels * 4 // 3)))
        return item_need(plan, {step.name: photo for step in intakes}, layout.budgets, HOST) <= room

    if fits(high):
        return high
    while high - low > max(1000, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
