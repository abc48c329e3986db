"""Which models are cut, and what an engine is asked to prepare."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum

from tightrope.runtime.graph.steps import ModelUse
from tightrope.runtime.preparing.timing import Batching
from tightrope.schemas.facts import Job, Probe, Settings
from tightrope.schemas.units import MiB

SEGMENT_BYTES = 10 * MiB


class Cut(Enum):
    """Which models are cut: those with more bytes of weights than this."""

    NONE = math.inf
    LARGE = 32 * MiB
    ALL = SEGMENT_BYTES * 5 // 4  # Any budget allows it, and it shows the least that a model needs.

    def takes(self, use: ModelUse) -> bool:
        return use.spec.variant == "auto" and use.source.signature.weight_bytes > self.value


def job_for(use: ModelUse, settings: Settings, probes: Mapping[str, Probe], cut: Cut) -> Job:
    if use.spec.variant == "cut":
        segment_bytes: int | None = max(1, min(SEGMENT_BYTES, use.source.signature.weight_bytes // 4))
    else:
        segment_bytes = SEGMENT_BYTES if cut.takes(use) else None
    return Job(use.source.file, settings, probes, segment_bytes)


def batching_of(use: ModelUse) -> Batching:
    """A model that takes only some sizes of batch leaves nothing to choose."""
    if not use.spec.batch or any(port.batches for port in use.ports.values()):
        return Batching()
    return Batching(use.spec.batch, tuple(name for name, port in use.ports.items() if port.joined))
