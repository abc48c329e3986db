"""How far resident memory rises while some code runs.

Linux can start a process's peak again. Other systems keep only the peak of its whole life, which says nothing of a
rise that stays below it. There, a thread reads the resident size every millisecond as well. It cannot while a
library keeps the interpreter to itself, as older releases of onnxruntime do while they open a session.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tightrope.runtime.system.memory import reset_peak, resident_bytes, status_bytes

_SAMPLE_SECONDS = 0.001


class _Sampler:
    """Reads the resident size from a thread of its own, from now until `stop`."""

    def __init__(self) -> None:
        self._lifetime_peak = status_bytes("VmHWM")
        self._most_seen = 0
        self._is_stopped = False
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        while not self._is_stopped:
            time.sleep(_SAMPLE_SECONDS)
            self._most_seen = max(self._most_seen, resident_bytes())

    def stop(self) -> int:
        """Give the peak since it started."""
        self._is_stopped = True
        self._thread.join()
        lifetime_peak = status_bytes("VmHWM")
        return max(self._most_seen, lifetime_peak if lifetime_peak > self._lifetime_peak else 0)


@contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Give a function that tells, after the block, how far resident memory rose in it.

    It resets the process's peak, so it is only for a child.
    """
    sampler = None if reset_peak() else _Sampler()
    before = peak = resident_bytes()
    try:
        yield lambda: max(0, peak - before)
    finally:
        peak = sampler.stop() if sampler else status_bytes("VmHWM")
