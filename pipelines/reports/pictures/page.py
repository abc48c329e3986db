"""A plan as HTML that needs no network and no script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING

from tightrope.reports.pictures.chart import LAYERS, chart
from tightrope.reports.pictures.colours import device_colours
from tightrope.reports.pictures.diagram import diagram
from tightrope.schemas.units import format_size

if TYPE_CHECKING:
    from tightrope.reports.plan import PlanReport

# Every rule is under one class, since a notebook shares its page with us.
_STYLE = """
.tightrope { font: 14px/1.45 system-ui, sans-serif; color: #202124; background: #fff; padding: 16px; }
.tightrope h1 { font-size: 22px; margin: 0 0 4px; overflow-wrap: anywhere; }
.tightrope h2 { font-size: 16px; margin: 16px 0 4px; }
.tightrope p { margin: 2px 0; overflow-wrap: anywhere; }
.tightrope .halves { display: flex; flex-wrap: wrap; gap: 0 32px; }
.tightrope .halves > * { min-width: 0; overflow-x: auto; }
.tightrope .memory { flex: 1 1 480px; max-width: 860px; }
.tightrope .key { color: #5f6368; font-size: 12px; }
.tightrope .key i { display: inline-block; width: 11px; height: 11px; margin-right: 4px; border: 1px solid #5f6368; }
.tightrope .key span { margin-right: 12px; white-space: nowrap; }
.tightrope svg text { font-size: 11px; fill: #202124; text-anchor: end; }
.tightrope svg.graph { max-width: none; }
.tightrope .node text { text-anchor: middle; }
.tightrope .node .name { font-size: 13px; font-weight: 600; }
.tightrope .node rect { stroke: #5f6368; }
.tightrope .copy rect { stroke: #b3261e; stroke-width: 2; stroke-dasharray: 6 3; }
.tightrope .edge { fill: none; stroke: #5f6368; stroke-width: 1.3; }
.tightrope .condition { stroke-dasharray: 3 3; }
.tightrope .arrow { fill: #5f6368; }
.tightrope .grid { stroke: #e0e0e0; }
.tightrope path.budget { stroke: #b3261e; stroke-width: 2; }
.tightrope text.budget { fill: #b3261e; font-weight: 600; }
.tightrope .chart g:hover { opacity: .7; }
.tightrope table { border-collapse: collapse; font-size: 12px; }
.tightrope th, .tightrope td { text-align: left; padding: 2px 12px 2px 0; border-bottom: 1px solid #e0e0e0; }
.tightrope summary { cursor: pointer; margin-top: 12px; }
"""
_HOW_TO_READ = "Red dashes: a copy. Stacked: runs for each element. Dotted edge: a condition."


def fragment(plan: PlanReport) -> str:
    """Give the plan as one `div`, for a notebook or for the body of a page."""
    colours = device_colours(plan.nodes)
    parts = [
        f'<div class="tightrope"><style>{_STYLE}</style><h1>{escape(plan.name)}</h1>',
        *(f"<p>{escape(line)}</p>" for line in plan.summary()),
        f'<div class="halves"><section><h2>Graph</h2>{_key(colours)}<p class="key">{_HOW_TO_READ}</p>',
        diagram(plan.nodes, colours),
        '</section><section class="memory">',
    ]
    for place in plan.peak_bytes:
        parts += [f"<h2>Memory on {escape(place)}, step by step</h2>", _key(LAYERS), chart(plan, place)]
    parts += ["<details><summary>Every step</summary><table>", _row("th", ("step", "on", "needs", "resident", ""))]
    for step in plan.steps:
        sizes = (format_size(by_place.get(step.place, 0)) for by_place in (step.need_bytes, step.resident_bytes))
        parts.append(_row("td", (step.name, step.place, *sizes, step.summary)))
    return "\n".join([*parts, "</table></details></section></div></div>"])


def page(plan: PlanReport) -> str:
    """Give the plan as a whole HTML document."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(plan.name)}: plan</title></head>\n<body>{fragment(plan)}</body></html>\n"
    )


def _key(colours: Mapping[str, str]) -> str:
    """Give the legend for some colours."""
    entries = (f'<span><i style="background:{fill}"></i>{escape(name)}</span>' for name, fill in colours.items())
    return f'<p class="key">{"".join(entries)}</p>'


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
