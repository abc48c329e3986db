"""A timeline in Chrome's trace event format, written as things happen, so that a long run needs no more memory."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from tightrope.runtime.system.memory import resident_bytes
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import MiB
from tightrope.view import PipelineView

_SAMPLE_SECONDS = 0.005


@contextmanager
def tracing(view: PipelineView, path: Path, on_fault: Callable[[str], object]) -> Iterator[None]:
    """Write a trace of a pipeline during the block. A full disk does not stop it; `on_fault` is told at the end."""
    trace, stopped = _Trace(view, path), threading.Event()

    def keep_sampling() -> None:
        while not stopped.wait(_SAMPLE_SECONDS):
            trace.sample()

    trace.sample()
    threading.Thread(target=keep_sampling, name="tightrope-trace", daemon=True).start()
    view.observe(trace.observe)
    try:
        yield
    finally:
        stopped.set()
        view.observe(None)
        trace.close()
        if trace.error:
            on_fault(f"the trace {path} is incomplete: {trace.error.strerror}")


class _Trace:
    """The open file, which any thread may add events to."""

    def __init__(self, view: PipelineView, path: Path) -> None:
        self._view = view
        self._lock = threading.Lock()
        self._start = perf_counter()
        self._lanes: dict[int, int] = {}
        self._levels: dict[str, int] = {}
        self._file = path.open("w", encoding="ascii")
        self.error: OSError | None = None
        name = {"name": f"tightrope {self._view.name}"}
        self._file.write('{"traceEvents": [\n' + _event("M", "process_name", args=name))

    def observe(self, kind: str, name: str, started: float, ended: float) -> None:
        """Add a step, copy, load or unload that the calling thread has just finished."""
        title = name if kind == "step" else f"{kind} {name}"
        start, end = self._microseconds(started), self._microseconds(ended)
        with self._lock:
            lane = self._lanes.get(threading.get_ident())
            if lane is None:
                lane = self._lanes[threading.get_ident()] = len(self._lanes) + 1
                is_lane = threading.current_thread().name == "tightrope-lane"
                self._add(_event("M", "thread_name", tid=lane, args={"name": "lane" if is_lane else "caller"}))
            self._add(_event("X", title, cat=kind, tid=lane, ts=start, dur=end - start))
        if kind in ("load", "unload"):
            self.sample()

    def sample(self) -> None:
        """Add the levels of memory that have changed. A device's is what its pool has reserved."""
        levels = {f"{place} memory": nbytes for place, nbytes in self._view.counted_bytes().items() if place != HOST}
        with self._lock:
            for name, nbytes in {"resident memory": resident_bytes(), **levels}.items():
                if self._levels.get(name) != nbytes:
                    self._levels[name] = nbytes
                    now = self._microseconds(perf_counter())
                    self._add(_event("C", name, ts=now, args={"MiB": round(nbytes / MiB, 3)}))

    def close(self) -> None:
        with self._lock:
            try:
                with self._file:
                    self._file.write("\n]}\n")
            except OSError as error:
                self.error = error

    def _microseconds(self, moment: float) -> int:
        return int((moment - self._start) * 1e6)  # Whole ones, so that rounding never makes neighbours overlap.

    def _add(self, event: str) -> None:
        try:
            if not (self._file.closed or self.error):
                self._file.write(",\n" + event)
        except OSError as error:
            self.error = error


def _event(phase: str, name: str, **fields: Any) -> str:
    return json.dumps({"ph": phase, "name": name, "pid": os.getpid(), "tid": 0, "ts": 0, **fields})
