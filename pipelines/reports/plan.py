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
from tightrope.reports.steps import StepReport, steps_of
from tightrope.reports.text import table_lines
from tightrope.runtime.graph.plan import FLOOR, QUEUE, WORK, Plan, RuntimePlan
from tightrope.runtime.graph.steps import Call, Graph
from tightrope.runtime.planning.refusals import item_need
from tightrope.runtime.system.memory import BUDGET_CAVEAT
from tightrope.schemas.facts import HOST, ModelFacts, Timing
from tightrope.schemas.types import PhotoType
from tightrope.schemas.units import format_size
from tightrope.view import PipelineView

_MOST_SEGMENTS_LISTED = 4


@dataclass(frozen=True, slots=True)
class ModelReport:
    """How one model of a pipeline is run."""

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
    """A pipeline's plan as plain data, which prints as text. Sizes are by place."""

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
    is_smallest_final: bool = True  # If not, cutting the models may allow a smaller budget than `smallest_bytes`.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self) -> str:
        """Give a page that stands alone, with the graph, and the memory at each step."""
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
        yield from table_lines(rows, right_aligned=(2,))

    def summary(self) -> Iterator[str]:
        """Give the lines under the table: the models, the lanes, and the memory of each place."""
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
        if not self.is_smallest_final:
            yield "that smallest budget is for the models as they are; `tightrope plan` finds the one for cut models"
        if BUDGET_CAVEAT:
            yield BUDGET_CAVEAT
        yield self.dominant
        if self.largest_image_pixels is not None:
            yield f"the largest baseline JPEG that fits has {self.largest_image_pixels // 100_000 / 10:g} megapixels"


def _row(steps: Sequence[StepReport]) -> tuple[str, str, str, str]:
    """Give a row of the table for one step, or for all the segments of a model."""
    first, said = steps[0], steps[0].summary
    if len(steps) > 1:
        moves = {"loads": sum(len(step.loads) for step in steps), "unloads": sum(len(step.unloads) for step in steps)}
        runs = f"{first.detail.rpartition('[')[0]} in {len(steps)} segments"
        said = "; ".join([runs, *(f"{verb} {count}" for verb, count in moves.items() if count)])
    need = max(step.need_bytes.get(step.place, 0) for step in steps)
    return "  " * first.depth + first.name, first.place, format_size(need), said


def report(view: PipelineView, *, may_prepare: bool) -> PlanReport:
    """Describe a loaded pipeline's plan. `may_prepare` allows cutting its models, to find their smallest budget."""
    smallest, is_smallest_final = view.runtime.smallest_budgets(may_prepare=may_prepare)
    plan, whole = view.plan, view.runtime_plan
    return PlanReport(
        name=view.name,
        budget_bytes={place: budget.capacity for place, budget in whole.budgets.items() if budget.is_stated},
        peak_bytes={place: whole.peak(place) for place in whole.budgets},
        smallest_bytes=smallest,
        fixed_bytes={place: dict(fixed) for place, fixed in whole.fixed.items()},
        lanes=view.lanes,
        threads=plan.graph.threads // view.lanes,
        window=plan.batch_sizes.window,
        swaps=not whole.resident >= whole.budgets.keys(),
        dominant=_dominant(plan, whole),
        largest_image_pixels=_largest_image(plan, whole),
        models=dict(_models_of(plan.graph)),
        steps=tuple(steps_of(plan, whole)),
        nodes=nodes_of(plan.graph),
        is_smallest_final=is_smallest_final,
    )


def _models_of(graph: Graph) -> Iterator[tuple[str, ModelReport]]:
    for model, placement in graph.placements.items():
        facts = graph.facts[model]
        if graph.models[model].is_lowered and not facts.notes:
            continue
        described = ModelReport(
            engine=placement.settings.engine,
            device=placement.settings.device,
            reason=placement.reason,
            precision=facts.precision,
            segments=len(facts.segments),
            weight_bytes=facts.weight_bytes,
            work_bytes=facts.work_bytes,
            notes=(*facts.notes, *_strip_notes(facts), *_timing_notes(facts.timing)),
        )
        yield model, described


def _strip_notes(facts: ModelFacts) -> Iterator[str]:
    if count := sum(segment.strips is not None for segment in facts.segments):
        yield f"strips in {count} of {len(facts.segments)} segments, wherever their tensors do not fit whole"


def _timing_notes(timing: Timing) -> Iterator[str]:
    if scaling := timing.scaling:
        shared, apart = scaling.two_threads, scaling.two_lanes
        yield f"two cores ran it {shared:.1f} times as fast as one when sharing an item, and {apart:.1f} with one each"
    if timing.best_batch:
        yield f"it runs in batches of {timing.best_batch}, since larger ones were no faster"


def _dominant(plan: Plan, whole: RuntimePlan) -> str:
    """Say what takes the largest part of the peak on the host, and what would lower it."""
    fixed = whole.fixed[HOST]
    busiest = max(plan.needs, key=lambda need: need.values.get(HOST, 0))
    values = whole.lanes * busiest.values.get(HOST, 0)
    work = fixed.get(WORK, 0)
    weights = whole.peak(HOST) - sum(fixed.values()) - values
    hungriest = max(plan.needs, key=lambda need: need.work_bytes).model
    lower_values = (
        "`max_side` on decode, or a smaller `max_pixels`," if isinstance(busiest.step, Call) else "smaller inputs"
    )
    nbytes, what, cure = max(
        (weights, "weights", "a smaller `memory` lowers it, by keeping fewer of them loaded"),
        (work, f"the work memory of {hungriest}", "a smaller input, `shapes`, `batch` or `threads` lowers it"),
        (values, f"the values at {busiest.step.name}", f"{lower_values} or fewer `threads` lower it"),
        (fixed[QUEUE], "room for waiting items and results", "a smaller `memory` lowers it"),
        (fixed[FLOOR], "the interpreter and libraries", "no setting lowers it"),
    )
    return f"the largest part of the peak is {what} ({format_size(nbytes)}); {cure}"


def _largest_image(plan: Plan, whole: RuntimePlan) -> int | None:
    """Give the pixels of the largest baseline JPEG that fits, found by bisection, or None without an image input."""
    images = {name: kind for name, kind in plan.graph.input_kinds.items() if isinstance(kind, ImageInput)}
    if not images:
        return None
    room = whole.budgets[HOST].capacity - whole.firm_bytes(HOST)
    low, high = 0, min(kind.max_pixels or MAX_PIXELS for kind in images.values())

    def fits(pixels: int) -> bool:
        photo = PhotoType(max(1, math.isqrt(pixels * 3 // 4)), max(1, math.isqrt(pixels * 4 // 3)))
        return item_need(plan, dict.fromkeys(images, photo), whole.budgets, HOST) <= room

    if fits(high):
        return high
    while high - low > max(1000, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
