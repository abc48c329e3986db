"""The graph as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tightrope.reports.flow import NodeReport
from tightrope.reports.pictures.colours import device_colours

_ROUNDED, _SLANTED, _SQUARE = ("([", "])"), ("[/", "/]"), ("[", "]")
_SHAPES = {"input": _ROUNDED, "output": _ROUNDED, "state": _ROUNDED, "copy": _SLANTED}


def flowchart(nodes: Sequence[NodeReport]) -> str:
    colours = device_colours(nodes)
    styles = {device: f"device{index}" for index, device in enumerate(colours)}
    lines, depth = ["flowchart TD"], 1
    for index, node in enumerate(nodes):
        if node.kind == "gather":
            depth -= 1
            lines.append("  " * depth + "end")
        start, end = _SHAPES.get(node.kind, _SQUARE)
        label = f"{_text(node.name)}<br>{_text(node.detail)}"
        lines.append("  " * depth + f'n{index}{start}"{label}"{end}:::{styles[node.device]}')
        if node.kind == "loop":
            lines.append("  " * depth + f'subgraph body{index} ["{_text(node.name)}"]')
            depth += 1
    for index, node in enumerate(nodes):
        lines += (f"  n{source} --> n{index}" for source in node.reads)
        lines += (f"  n{source} -.-> n{index}" for source in node.conditions if source not in node.reads)
    lines += (
        f"  classDef {styles[device]} fill:{fill},stroke:#5f6368,color:#202124" for device, fill in colours.items()
    )
    return "\n".join(lines)


def _text(words: str) -> str:
    """Escape a label. It is read as HTML and Markdown, so all but harmless characters become numbered entities."""
    return re.sub(r"[^\w ,./?:\[\]+-]|:(?! )|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", words)
