"""The graph as SVG, top to bottom.

A node keeps its column until its last reader's row, so an edge can run straight down without passing behind a box.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from tightrope.reports.flow import NodeReport

_WIDTH, _HEIGHT = 224, 40
_COLUMN, _ROW = _WIDTH + 22, _HEIGHT + 24
_MARGIN = 12
_NAME_CHARACTERS, _DETAIL_CHARACTERS = 25, 36
_SHEET = 4  # A node in a loop is drawn as a stack of sheets, this far apart.


def cells_of(nodes: Sequence[NodeReport]) -> list[tuple[int, int]]:
    """Give each node a row below all that it depends on, and the free column nearest to its first source."""
    rows: list[int] = []
    for node in nodes:
        above = [*node.reads, *node.conditions]
        if node.loop is not None:
            above.append(node.loop)
        rows.append(1 + max((rows[source] for source in above), default=-1))
    held_until = [row + 1 for row in rows]
    for node, row in zip(nodes, rows, strict=True):
        for source in (*node.reads, *node.conditions):
            held_until[source] = max(held_until[source], row)
    columns: dict[int, int] = {}
    free_from: list[int] = []  # For each column, the first row at which it is free.
    for index in sorted(range(len(nodes)), key=rows.__getitem__):
        wanted = columns[nodes[index].reads[0]] if nodes[index].reads else 0
        free = (column for column, row in enumerate(free_from) if row <= rows[index])
        columns[index] = min(free, key=lambda column: abs(column - wanted), default=len(free_from))
        if columns[index] == len(free_from):
            free_from.append(0)
        free_from[columns[index]] = held_until[index]
    return [(row, columns[index]) for index, row in enumerate(rows)]


def diagram(nodes: Sequence[NodeReport], colours: Mapping[str, str]) -> str:
    """Draw the nodes and their edges. `colours` gives the fill for each device."""
    corners = [(_MARGIN + column * _COLUMN, _MARGIN + row * _ROW) for row, column in cells_of(nodes)]
    width = max(x for x, _ in corners) + _WIDTH + _MARGIN
    height = max(y for _, y in corners) + _HEIGHT + _MARGIN
    parts = [f'<svg class="graph" width="{width}" height="{height}" role="img" aria-label="The graph">']
    for node, corner in zip(nodes, corners, strict=True):
        for source in dict.fromkeys((*node.reads, *node.conditions)):
            parts.append(_edge(corners[source], corner, "edge" if source in node.reads else "edge condition"))
    for node, corner in zip(nodes, corners, strict=True):
        parts += _box(node, corner, colours[node.device])
    return "\n".join([*parts, "</svg>"])


def _edge(source: tuple[int, int], reader: tuple[int, int], style: str) -> str:
    start_x, end_x, end_y = source[0] + _WIDTH // 2, reader[0] + _WIDTH // 2, reader[1]
    bend = end_y - (_ROW - _HEIGHT) + _SHEET
    curve = f"C{start_x} {end_y - 6} {end_x} {bend} {end_x} {end_y - 5}"
    return (
        f'<path class="{style}" d="M{start_x} {source[1] + _HEIGHT}V{bend}{curve}"/>'
        f'<path class="arrow" d="M{end_x} {end_y}l-4 -6h8z"/>'
    )


def _box(node: NodeReport, corner: tuple[int, int], fill: str) -> Iterator[str]:
    radius = _HEIGHT // 2 if node.kind in ("input", "output", "state") else 4
    shape = f'width="{_WIDTH}" height="{_HEIGHT}" rx="{radius}" fill="{fill}"'
    yield f'<g class="node {node.kind}" transform="translate({corner[0]} {corner[1]})">'
    yield f"<title>{escape(node.name)}\n{escape(node.detail)}</title>"
    if node.loop is not None:
        yield f'<rect x="{_SHEET}" y="{_SHEET}" {shape}/>'
    yield f"<rect {shape}/>"
    # An include's nodes share a prefix, so it is a name's end that tells them apart.
    name = node.name if len(node.name) <= _NAME_CHARACTERS else f"…{node.name[1 - _NAME_CHARACTERS :]}"
    detail = node.detail if len(node.detail) <= _DETAIL_CHARACTERS else f"{node.detail[: _DETAIL_CHARACTERS - 1]}…"
    yield f'<text class="name" x="{_WIDTH // 2}" y="17">{escape(name)}</text>'
    yield f'<text x="{_WIDTH // 2}" y="32">{escape(detail)}</text></g>'
