"""What a pipeline has done so far."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    """Counts and times of a pipeline's work since it was loaded."""

    items: int = 0
    """Finished, whether or not they failed."""
    failed: int = 0
    loads: Counter[str] = field(default_factory=Counter)
    """By model: the passes through it in which any of its weights had to be loaded."""
    unloads: Counter[str] = field(default_factory=Counter)
    """By model: the segments evicted."""
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    copies: int = 0
    load_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    """By step, summed over the lanes."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """By place: the most that the runtime has had on its books."""
    dropped: int = 0
    """Frames of live sources that a newer one replaced before they could run."""
