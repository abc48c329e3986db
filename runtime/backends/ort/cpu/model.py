"""A segment on the CPU: the session stays, and only the pages of its weights come and go."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import Caller, Model
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.arena import ARENA, USE_ARENA, raise_if_full
from tightrope.runtime.backends.ort.engine import cpu_session, run_options, session_options
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.values import Array, size_of

# Keeps the mappings still while we look for ours.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True, slots=True)
class Recipe:
    """How a prepared segment is opened."""

    optimize: str = "none"  # What remains to be done on opening.
    in_arena: bool = True  # Not if it would keep weights there.
    drops_pages: bool = True  # Otherwise unloading closes the session.
    note: str = ""
    blocked_outputs: Sequence[int] = ()  # Those that it leaves in the blocked layout, for later segments.


class CpuModel(Model):
    """One object owns the session and its ranges, since a range that outlived its session would be someone's data."""

    def __init__(
        self, source: Path | bytes, recipe: Recipe, threads: int, entries: Mapping[str, Any], heap_bytes: int = 0
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._threads = threads
        self._entries = dict(entries) | (USE_ARENA if recipe.in_arena else {})
        self._heap_bytes = heap_bytes
        self._lock = threading.Lock()
        self.session: Any = None
        self.must_open = True
        self.ranges: mapping.Ranges = []
        self._names: tuple[list[str], list[str]] = ([], [])

    def _open(self) -> None:
        source = self._source
        weights = source / WEIGHTS_FILE if isinstance(source, Path) and mapping.can_drop_pages() else None
        with _ONE_AT_A_TIME:
            if self.session is not None:
                return
            others = mapping.mapped_ranges(weights) if weights else []
            options = session_options(self._recipe.optimize, self._threads, self._entries)
            try:
                model = str(source / MODEL_FILE) if isinstance(source, Path) else source
                session = cpu_session(model, options)
            except Exception as error:
                raise_if_full(error)
                raise EngineError(f"onnxruntime cannot open it: {error}") from None
            with self._lock:
                self.ranges = list(mapping.without(mapping.mapped_ranges(weights), others)) if weights else []
                self._names = [each.name for each in session.get_inputs()], [e.name for e in session.get_outputs()]
                self.session, self.must_open = session, False
            ARENA.closers.add(self.close)
            trim_heap(self._heap_bytes)

    def load(self) -> None:
        with ARENA:
            if self.session is None:
                self._open()
            mapping.populate(self.ranges)

    def run(self, inputs: Sequence[Array], caller: Caller) -> list[Array]:
        options = run_options()
        caller.on_cancel(partial(setattr, options, "terminate", True))
        with ARENA:
            if self.session is None:
                self._open()
            try:
                outputs = self.session.run(self._names[1], dict(zip(self._names[0], inputs, strict=True)), options)
            except Exception as error:
                raise_if_full(error)
                raise EngineError(f"onnxruntime failed: {error}") from None
            try:
                if not all(isinstance(each, np.ndarray) for each in outputs):
                    raise EngineError("it gave an output that is not a tensor")
                if any(output.dtype.hasobject for output in outputs):  # Strings are objects, which no page can hold.
                    caller.allow(sum(map(size_of, outputs)))
                    return [output.copy() for output in outputs]
                return caller.copy_out(outputs)
            finally:
                del outputs  # They pin the arena, and a traceback would keep them.

    def unload(self) -> None:
        if not (self._recipe.drops_pages and mapping.can_drop_pages()):
            self.close()
        with self._lock:
            mapping.drop(self.ranges)

    def read_ahead(self) -> None:
        with self._lock:
            mapping.read_ahead(self.ranges)

    def close(self) -> None:
        with _ONE_AT_A_TIME, self._lock:
            if self.session is not None:
                self.ranges = []
                self.session, self.must_open = None, True
                ARENA.closers.discard(self.close)
                trim_heap(self._heap_bytes)
