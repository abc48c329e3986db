"""A segment on the CPU: the session stays, and only the pages of its weights come and go."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import Caller
from tightrope.runtime.backends.in_place import InPlaceModel
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.arena import ARENA, USE_ARENA, raise_if_full
from tightrope.runtime.backends.ort.cpu.binding import run_bound
from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, ort, run_options, session_options
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.values import Array, size_of

# Keeps the mappings still while we look for ours.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True, slots=True)
class CpuRecipe:
    """How a prepared segment is opened."""

    optimize: str = "none"  # What remains to be done on opening.
    packs_weights: bool = True  # Packed weights are faster, but opening takes a copy of them.
    arena_bytes: int = 0  # The weights that its kernels pack into the arena, where they stay until it is closed.
    drops_pages: bool = True  # Otherwise unloading closes the session.
    note: str = ""
    blocked_outputs: Sequence[int] = ()  # Those that it leaves in the blocked layout, for later segments.


class CpuModel(InPlaceModel):
    """One object owns the session and its ranges, since a range that outlived its session would be someone's data.

    Runs are always in the capped arena, but for a preparing child's checks, which the child's own limit caps.
    """

    def __init__(
        self,
        source: Path | bytes,
        recipe: CpuRecipe,
        threads: int,
        entries: Mapping[str, Any],
        heap_bytes: int = 0,
        *,
        in_arena: bool = True,
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._threads = threads
        self._entries = dict(entries)
        if in_arena:
            self._entries |= USE_ARENA
        if not recipe.packs_weights:
            self._entries |= UNPACKED
        self._heap_bytes = heap_bytes
        self._lock = threading.Lock()
        self._input_names: list[str] = []
        self._output_names: list[str] = []
        self.session: Any = None
        self.must_open = True
        self.ranges: mapping.Ranges = []
        ARENA.grant_for_weights(self, recipe.arena_bytes)

    def _new_session(self) -> Any:
        options = session_options(self._recipe.optimize, self._threads, self._entries)
        # With these two, what a run allocates follows from its shapes, as allocations.py works it out.
        options.enable_mem_reuse = False
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED
        try:
            source = self._source
            return cpu_session(str(source / MODEL_FILE) if isinstance(source, Path) else source, options)
        except Exception as error:
            raise_if_full(error)
            raise EngineError(f"onnxruntime cannot open it: {error}") from None

    def _open(self) -> None:
        source = self._source
        weights = source / WEIGHTS_FILE if isinstance(source, Path) and mapping.can_drop_pages() else None
        with _ONE_AT_A_TIME:
            if self.session is not None:
                return
            others = mapping.mapped_ranges(weights) if weights else []
            session = self._new_session()
            with self._lock:
                self.ranges = list(mapping.without(mapping.mapped_ranges(weights), others)) if weights else []
                self._input_names = [value.name for value in session.get_inputs()]
                self._output_names = [value.name for value in session.get_outputs()]
                self.session, self.must_open = session, False
            ARENA.closers.add(self._close_session)
            trim_heap(self._heap_bytes)

    def load(self) -> None:
        if self.session is not None:
            return  # A run maps the pages that it touches, which is quicker than mapping them all beforehand.
        if self._recipe.arena_bytes:
            with ARENA.emptied():
                self._open()
        with ARENA:
            if self.session is None:
                self._open()
            mapping.populate(self.ranges)

    def run(self, inputs: Sequence[Array], caller: Caller) -> list[Array]:
        return self.run_in_place(inputs, caller, {})

    def run_in_place(self, inputs: Sequence[Array], caller: Caller, shared: Mapping[int, int]) -> list[Array]:
        options = run_options()
        caller.on_cancel(partial(setattr, options, "terminate", True))
        with ARENA:
            if self.session is None:
                self._open()
            feed = dict(zip(self._input_names, inputs, strict=True))
            try:
                if shared:
                    targets = {index: inputs[position] for index, position in shared.items()}
                    outputs = run_bound(self.session, feed, self._output_names, targets, options)
                else:
                    outputs = self.session.run(self._output_names, feed, options)
            except Exception as error:
                raise_if_full(error)
                raise EngineError(f"onnxruntime failed: {error}") from None
            try:
                if not all(isinstance(output, np.ndarray) for output in outputs):
                    raise EngineError("it gave an output that is not a tensor")
                if any(output.dtype.hasobject for output in outputs):  # Strings are objects, which no page can hold.
                    caller.allow(sum(map(size_of, outputs)))
                    return [output.copy() for output in outputs]
                return caller.copy_out(outputs)
            finally:
                del outputs  # They pin the arena, and a traceback would keep them.

    def unload(self) -> None:
        if not (self._recipe.drops_pages and mapping.can_drop_pages()):
            self._close_session()
        with self._lock:
            mapping.drop(self.ranges)

    def read_ahead(self) -> None:
        with self._lock:
            mapping.read_ahead(self.ranges)

    def _close_session(self) -> None:
        with _ONE_AT_A_TIME, self._lock:
            if self.session is not None:
                self.ranges = []
                self.session, self.must_open = None, True
                ARENA.closers.discard(self._close_session)
                trim_heap(self._heap_bytes)

    def close(self) -> None:
        self._close_session()
        ARENA.grant_for_weights(self, 0)
