"""Says what an engine is asked to prepare."""

from __future__ import annotations

from collections.abc import Mapping

from tightrope.runtime.graph.steps import SEGMENT_BYTES, Cut, ModelUse
from tightrope.runtime.preparing.timing import Batching
from tightrope.schemas.facts import Job, Probe, Settings


def job_for(use: ModelUse, settings: Settings, probes: Mapping[str, Probe], cut: Cut) -> Job:
    """Give the job for a model, in segments if its `variant` or `cut` calls for them."""
    if use.spec.variant == "cut":
        segment_bytes: int | None = max(1, min(SEGMENT_BYTES, use.source.signature.weight_bytes // 4))
    else:
        segment_bytes = SEGMENT_BYTES if cut.applies_to(use) else None
    return Job(use.source.file, settings, probes, segment_bytes)


def batching_of(use: ModelUse) -> Batching:
    """Give the batches that are worth timing. A model that takes only some sizes leaves nothing to choose."""
    if not use.spec.batch or any(port.batches for port in use.ports.values()):
        return Batching()
    return Batching(use.spec.batch, tuple(name for name, port in use.ports.items() if port.joined))
