"""The one block of work memory that all our CPU sessions share.

onnxruntime keeps one registered allocator for the process, and a session holds the one that it was opened under. So
the arena is process-wide too: its size is the sum of what every runtime has granted, and resizing it closes all
sessions, which reopen when next run.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.ort.engine import TRIVIAL_MODEL, cpu_session, ort, run_options, session_options
from tightrope.runtime.system.memory import trim_heap

USE_ARENA = {"session.use_env_allocators": 1}
_GRAIN = 256
_MOST_FIRST_GRAINS = 1024


def raise_if_full(error: Exception) -> None:
    if found := re.search(r"(?:smaller than requested bytes of|for requested buffer of size) (\d+)", str(error)):
        raise WorkExceeded(int(found[1])) from None


class Arena:
    """Enter it for as long as a session is being opened or run."""

    def __init__(self) -> None:
        self._inherited: list[object] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """Closing the parent's sessions would wait for threads that a fork does not have, so they are kept for good."""
        self._inherited += [self._session, self.closers]
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._users = 0
        self._resizing = 0
        self._grants: dict[object, int] = {}
        self._session: Any = None
        self.closers: set[Callable[[], None]] = set()

    def __enter__(self) -> None:
        with self._changed:
            while self._resizing:
                self._changed.wait()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._users -= 1
            if self._resizing:
                self._changed.notify_all()

    def grant(self, owner: object, nbytes: int) -> None:
        with self._changed:
            self._resizing += 1
            try:
                self._changed.wait_for(lambda: not self._users)
                self._grants[owner] = nbytes
                self._rebuild(sum(self._grants.values()))
            finally:
                self._resizing -= 1
                self._changed.notify_all()

    def withdraw(self, owner: object) -> None:
        with self._changed:
            self._grants.pop(owner, None)
        self.release()

    def _rebuild(self, nbytes: int) -> None:
        for close in list(self.closers):
            close()
        self._session = None
        trim_heap(nbytes)
        nbytes += -nbytes % _GRAIN
        first = _GRAIN * min(_MOST_FIRST_GRAINS, 1 + nbytes // 16 // _GRAIN)
        engine = ort()
        # One chunk, since an arena that grows by parts can take many times its need. The first chunk can never be
        # freed, so it is just large enough for the crumbs that sessions keep, which would pin the real one. That is the
        # chunk by which the arena grows after a shrink.
        sizes = {
            "arena_extend_strategy": 0,
            "initial_chunk_size_bytes": first,
            "initial_growth_chunk_size_bytes": nbytes,
            "max_mem": first + nbytes,
            "max_dead_bytes_per_chunk": _GRAIN,
        }
        memory = engine.OrtMemoryInfo("Cpu", engine.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, engine.OrtMemType.DEFAULT)
        engine.create_and_register_allocator(memory, engine.OrtArenaCfg(sizes))
        # Running some model is the only way to ask an arena to shrink.
        self._session = cpu_session(TRIVIAL_MODEL, session_options("none", 1, USE_ARENA))
        self._shrink()

    def _shrink(self) -> None:
        options = run_options()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, {"x": np.zeros((), np.float32)}, options)

    def release(self) -> None:
        """Free the chunk if no run is in it. The next run gets a new one of the same size."""
        with self._changed:
            if self._session is not None and not self._users:
                self._shrink()
        trim_heap(sum(self._grants.values()))


ARENA = Arena()
