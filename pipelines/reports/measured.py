"""What a run was planned to do, beside what it did. It reads the plan as it is, and so prepares nothing."""

from __future__ import annotations

from collections.abc import Iterator

from tightrope.reports.text import table_lines
from tightrope.runtime.execution.stats import Stats
from tightrope.runtime.graph.plan import Plan
from tightrope.runtime.graph.steps import Copy
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.system.memory import status_bytes
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import format_size
from tightrope.view import PipelineView

_Row = tuple[str, str, str]


def planned_and_measured(view: PipelineView, stats: Stats) -> str:
    """Give a table of totals and a table of steps, for a pipeline that has the process to itself."""
    return "\n".join([*table_lines(_totals(view, stats)), "", *table_lines(_steps(view.plan, stats))])


def _totals(view: PipelineView, stats: Stats) -> Iterator[_Row]:
    whole, graph = view.runtime_plan, view.plan.graph
    yield "", "planned", "measured"
    yield "items", "", f"{stats.items:,}"
    if stats.dropped:
        yield "frames dropped", "", f"{stats.dropped:,}"
    for place, budget in whole.budgets.items():
        planned = format_size(whole.peak(place))
        if budget.is_stated:
            planned += f" of {format_size(budget.capacity)}"
        if place == HOST:
            yield f"peak on {place}", planned, f"{format_size(status_bytes('VmHWM'))} resident"
        else:
            yield f"peak on {place}", planned, f"{format_size(stats.peak_bytes[place])} reserved"
    for model, placement in graph.placements.items():
        planned = "once" if placement.place in whole.resident else "up to once a window"
        yield f"loads of {model}", planned, f"{stats.loads[model]:,}, with {stats.unloads[model]:,} segments unloaded"
    yield "time loading", "", f"{stats.load_seconds:.3f} s"
    copies = sum(isinstance(step, Copy) for step in walk(graph.steps))
    measured = f"{stats.copies:,}"
    if stats.copies:
        measured += f", {format_size(stats.bytes_to_device)} to devices and {format_size(stats.bytes_to_host)} back"
    yield "copies", f"{copies} a row" if copies else "0", measured


def _steps(plan: Plan, stats: Stats) -> Iterator[_Row]:
    largest_needs: dict[str, int] = {}  # A model's step has a need for each of its segments.
    for need in plan.needs:
        weights = need.segment.weight_bytes if need.segment else 0
        nbytes = sum(need.values.values()) + need.work_bytes + weights
        largest_needs[need.step.name] = max(largest_needs.get(need.step.name, 0), nbytes)
    yield "step", "planned need", "measured time, over all lanes"
    for name, nbytes in largest_needs.items():
        seconds = stats.seconds.get(name)
        spent = "never ran" if seconds is None else f"{seconds:.3f} s, {1000 * seconds / stats.items:.2f} ms an item"
        yield name, format_size(nbytes), spent
