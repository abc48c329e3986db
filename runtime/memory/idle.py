"""Noticing that a runtime has had no work for a while, at no cost to the items that it runs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_LOOKS = 8  # In one idle time. Memory goes back at most two looks late.
_LOOK_SECONDS = (0.05, 60.0)  # The least and the most time between two.


class IdleWatch:
    """Calls `on_idle` once each time that `progress` has given the same number for `seconds`. None means busy."""

    def __init__(self, seconds: float, progress: Callable[[], int | None], on_idle: Callable[[], None]) -> None:
        self._seconds, self._progress, self._on_idle = seconds, progress, on_idle
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="tightrope-idle", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        shortest, longest = _LOOK_SECONDS
        last, since, has_acted = None, time.monotonic(), False
        while not self._stopped.wait(min(max(self._seconds / _LOOKS, shortest), longest)):
            now = self._progress()
            if now is None or now != last:
                last, since, has_acted = now, time.monotonic(), False
            elif not has_acted and time.monotonic() - since >= self._seconds:
                self._on_idle()
                has_acted = True
