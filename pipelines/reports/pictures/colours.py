"""One colour for each device, the same in every picture of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle

from tightrope.reports.flow import NodeReport
from tightrope.schemas.facts import HOST

_FIXED = {HOST: "#e8eaed", "cpu": "#b5d7f5"}
_OTHERS = ("#ffd08a", "#a8e0c5", "#e5bfe0", "#f3ec9b", "#f6b5a3")


def device_colours(nodes: Sequence[NodeReport]) -> dict[str, str]:
    others = cycle(_OTHERS)
    return {device: _FIXED.get(device) or next(others) for device in dict.fromkeys(node.device for node in nodes)}
