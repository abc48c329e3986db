"""What a run was planned to do, beside what it did. It reads the plan as it is, and so prepares nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tightrope.pipeline import view_of
from tightrope.runtime.graph.steps import Copy, Infer
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.system.memory import LINUX, status_bytes
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import format_size

if TYPE_CHECKING:
    from tightrope import Pipeline

_Row = tuple[str, str, str]


def planned_and_measured(pipeline: Pipeline) -> str:
    """For a pipeline that has the process to itself."""
    return "\n\n".join(_table(list(rows)) for rows in (_totals(pipeline), _steps(pipeline)))


def _totals(pipeline: Pipeline) -> Iterator[_Row]:
    stats, layout, graph = pipeline.stats(), view_of(pipeline).runtime_plan, view_of(pipeline).plan.graph
    yield "", "planned", "measured"
    yield "items", "", f"{stats.items:,}"
    for place, budget in layout.budgets.items():
        planned = format_size(layout.peak(place)) + (f" of {format_size(budget.capacity)}" if budget.is_stated else "")
        if place == HOST and LINUX:
            yield f"peak on {place}", planned, f"{format_size(status_bytes('VmHWM'))} resident"
        else:
            yield f"peak on {place}", planned, f"{format_size(stats.peak_bytes[place])} on the books"
    for model, placement in graph.placements.items():
        planned = "once" if placement.place in layout.resident else "up to once a window"
        yield f"loads of {model}", planned, f"{stats.loads[model]:,}, with {stats.unloads[model]:,} segments unloaded"
    yield "time loading", "", f"{stats.load_seconds:.3f} s"
    copies = sum(isinstance(step, Copy) for step in walk(graph.steps))
    moved = f", {format_size(stats.bytes_to_device)} to devices and {format_size(stats.bytes_to_host)} back"
    yield "copies", f"{copies} a row" if copies else "0", f"{stats.copies:,}{moved if stats.copies else ''}"


def _steps(pipeline: Pipeline) -> Iterator[_Row]:
    stats, needs = pipeline.stats(), dict[str, int]()
    for need in view_of(pipeline).plan.needs:
        weights = need.segment.weight_bytes if isinstance(need.step, Infer) and need.segment else 0
        nbytes = sum(need.values.values()) + need.work_bytes + weights
        needs[need.step.name] = max(needs.get(need.step.name, 0), nbytes)
    yield "step", "planned need", "measured time, over all lanes"
    for name, nbytes in needs.items():
        seconds = stats.seconds.get(name)
        spent = "never ran" if seconds is None else f"{seconds:.3f} s, {1000 * seconds / stats.items:.2f} ms an item"
        yield name, format_size(nbytes), spent


def _table(rows: Sequence[_Row]) -> str:
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{name:{first}}  {planned:{second}}  {measured}" for name, planned, measured in rows)
