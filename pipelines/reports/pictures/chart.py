"""One place's memory at each step, against its budget, as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from tightrope.schemas.units import format_size

if TYPE_CHECKING:
    from tightrope.reports.plan import PlanReport

LAYERS = {"fixed": "#9aa0a6", "loaded weights": "#3b82c4", "values": "#f0a030"}
_LEFT, _TOP, _WIDTH, _HEIGHT, _BELOW = 84, 22, 620, 240, 110
_LABEL_GAP, _LABEL_CHARACTERS = 12, 20
_MOST_TICKS = 6


def chart(plan: PlanReport, place: str) -> str:
    """Draw a stacked bar for each step, with the budget as a line above them."""
    budget, peak = plan.budget_bytes.get(place), plan.peak_bytes[place]
    top = max(1, budget or 0, peak, *(step.resident_bytes[place] for step in plan.steps))

    def level(nbytes: int) -> float:
        return round(_TOP + _HEIGHT * (1 - nbytes / top), 1)

    size = f"0 0 {_LEFT + _WIDTH + 8} {_TOP + _HEIGHT + _BELOW}"
    parts = [f'<svg class="chart" viewBox="{size}" role="img" aria-label="Memory on {escape(place)}">']
    tick_bytes = 1 << math.ceil(math.log2(max(1, top / _MOST_TICKS)))
    for tick in range(0, top + 1, tick_bytes):
        parts.append(f'<path class="grid" d="M{_LEFT} {level(tick)}h{_WIDTH}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{level(tick) + 4}">{format_size(tick) if tick else 0}</text>')
    pitch, fixed = _WIDTH / len(plan.steps), sum(plan.fixed_bytes[place].values())
    for index, step in enumerate(plan.steps):
        total, weights = step.resident_bytes[place], step.weight_bytes[place]
        sizes = dict(zip(LAYERS, (fixed, weights, total - fixed - weights), strict=True))
        layers = [f"{layer} {format_size(nbytes)}" for layer, nbytes in sizes.items()]
        tooltip = "\n".join([f"{step.name}: {format_size(total)}", *layers, step.summary])
        parts.append(f"<g><title>{escape(tooltip)}</title>")
        below = 0
        for layer, nbytes in sizes.items():
            across = f'x="{_LEFT + index * pitch:.2f}" width="{pitch * 0.88:.2f}"'
            height = _HEIGHT * nbytes / top
            parts.append(f'<rect {across} y="{level(below + nbytes)}" height="{height:.1f}" fill="{LAYERS[layer]}"/>')
            below += nbytes
        parts.append("</g>")
    limit = f"budget {format_size(budget)}" if budget else f"no budget; planned peak {format_size(peak)}"
    parts.append(f'<path class="budget" d="M{_LEFT} {level(budget or peak)}h{_WIDTH}"/>')
    parts.append(f'<text class="budget" x="{_LEFT + _WIDTH}" y="{level(budget or peak) - 6}">{limit}</text>')
    return "\n".join([*parts, *_step_names(plan, pitch), "</svg>"])


def _step_names(plan: PlanReport, pitch: float) -> Iterator[str]:
    """Label the bars, with one name for all the segments of a model. Where names would overlap, a model's is kept."""
    kept: list[tuple[float, str]] = []
    position = 0
    for (name, kind), steps in groupby(plan.steps, lambda step: (step.name, step.kind)):
        count = len(list(steps))
        left, middle = _LEFT + position * pitch, _LEFT + (position + count / 2) * pitch
        position += count
        if count > 1:
            yield f'<path class="edge" d="M{left:.1f} {_TOP + _HEIGHT + 3}h{(count - 0.12) * pitch:.1f}"/>'
        if not kept or middle - kept[-1][0] >= _LABEL_GAP:
            kept.append((middle, name))
        elif kind == "infer":
            kept[-1] = middle, name
    for middle, name in kept:
        shown = name if len(name) <= _LABEL_CHARACTERS else f"…{name[1 - _LABEL_CHARACTERS :]}"
        yield f'<text transform="translate({middle + 3:.1f} {_TOP + _HEIGHT + 12}) rotate(-55)">{escape(shown)}</text>'
