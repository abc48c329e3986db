"""Keeping lanes on chosen cores. An engine's threads start in a lane, and so keep to the same."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tightrope.schemas.errors import PipelineError


def checked_cores(cores: Sequence[int] | None) -> frozenset[int]:
    """Give the cores that a pipeline asks for, or raise PipelineError if this process cannot keep to them."""
    if not cores:
        return frozenset()
    if not hasattr(os, "sched_setaffinity"):
        raise PipelineError("devices.cpu.cores: this system cannot keep threads on chosen cores; use `threads`")
    if not set(cores) <= (allowed := os.sched_getaffinity(os.getpid())):
        raise PipelineError(f"devices.cpu.cores: this process may use the cores {sorted(allowed)}, not {list(cores)}")
    return frozenset(cores)


def keep_to(cores: frozenset[int]) -> None:
    """Keep the calling thread on these cores. With none, it may use all of the process's again."""
    allowed = os.sched_getaffinity(os.getpid())
    os.sched_setaffinity(0, (cores & allowed) or allowed)
