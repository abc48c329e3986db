"""The one block of work memory that all our CPU sessions share.

onnxruntime keeps one registered allocator for the process, and a session holds the one that it was opened under. So
the arena is process-wide too: its size is the sum of what every runtime has granted, and resizing it closes all
sessions, which reopen when next run.

It has two chunks, since an arena that grows by parts can take many times its need. The first can never be freed, and
holds what sessions keep for as long as they are open: a few crumbs, and the weights that some kernels pack there.
The second is the work block itself. A part of it can be lent out with no session closed: a placeholder tensor, whose
pages are never touched, then keeps runs out of that part.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.ort.engine import can_choose_allocator, cpu_session, ort, run_options, session_options
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.units import GiB, KiB

USE_ARENA = {"session.use_env_allocators": 1}
_GRAIN = 256
_MOST_CRUMB_BYTES = 256 * KiB
_MOST_CHUNK_BYTES = 2 * GiB - _GRAIN  # onnxruntime takes the size of a chunk as a 32-bit integer.
_ROW_BYTES = 256 * KiB
# y = Gather(table, rows) on bytes, as ONNX. Running some model is the only way to make an arena grow or shrink.
_GATHER_MODEL = bytes.fromhex(
    "08083a450a180a057461626c650a04726f777312017922064761746865721201675a0d0a057461626c6512040a"
    "0208025a0c0a04726f777312040a02080662090a017912040a02080242040a00100d"
)


def raise_if_full(error: Exception) -> None:
    """Raise WorkExceeded if onnxruntime's error says that the arena refused a request."""
    found = re.search(r"(?:smaller than requested bytes of|for requested buffer of size) (\d+)", str(error))
    if found:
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
        self._inherited += [self._placeholder, self._session, self.closers]
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._users = 0
        self._waiting_for_all = 0
        self._work_grants: dict[object, int] = {}
        self._weight_grants: dict[object, int] = {}
        self._loans: dict[object, int] = {}
        self._work_bytes = 0
        self._placeholder: Any = None
        self._session: Any = None
        self.closers: set[Callable[[], None]] = set()  # Each closes one open session.

    def __enter__(self) -> None:
        with self._changed:
            while self._waiting_for_all:
                self._changed.wait()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._users -= 1
            if self._waiting_for_all:
                self._changed.notify_all()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._changed:
            self._waiting_for_all += 1
            try:
                self._changed.wait_for(lambda: not self._users)
                yield
            finally:
                self._waiting_for_all -= 1
                self._changed.notify_all()

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Hold the arena with no run in it and no work block, so that what is allocated lands in the first chunk."""
        with self._alone():
            self._shrink()
            try:
                yield
            finally:
                self._take_block()

    def grant(self, owner: object, nbytes: int) -> None:
        """Set the owner's share of the work block, with none of it lent. If that fails, the arena is as it was."""
        self._change(self._work_grants, owner, nbytes)

    def lend(self, owner: object, nbytes: int) -> bool:
        """Keep runs out of this much of the owner's share, and free its pages. Return False if that cannot be done."""
        if not can_choose_allocator():
            return False
        with self._alone():
            if owner not in self._work_grants or self._work_bytes > _MOST_CHUNK_BYTES:
                return False
            self._shrink()
            can_lend = self._has_freed_block()
            if can_lend:
                self._loans[owner] = nbytes
                trim_heap(self._work_bytes)
            self._take_block()
            return can_lend

    def _has_freed_block(self) -> bool:
        """Say whether shrinking freed the work block, which it cannot while a session keeps something in it.

        The arena tells what it has left only when it refuses a tensor. That also shows that tensors come from it.
        """
        try:
            _untouched_tensor(2 * _MOST_CHUNK_BYTES)
        except RuntimeError as error:
            found = re.search(r"Available memory of (\d+)", str(error))
            return bool(found and int(found[1]) > self._work_bytes // 2)
        return False

    def grant_for_weights(self, owner: object, nbytes: int) -> None:
        """Set the room for the weights that the owner's session packs into the arena."""
        if nbytes != self._weight_grants.get(owner, 0):
            self._change(self._weight_grants, owner, nbytes)

    def _change(self, grants: dict[object, int], owner: object, nbytes: int) -> None:
        with self._alone():
            before, loans_before = dict(grants), dict(self._loans)
            self._loans.pop(owner, None)
            grants[owner] = nbytes
            if not nbytes:
                del grants[owner]
            try:
                self._rebuild()
            except BaseException:
                grants.clear()
                grants.update(before)
                self._loans = loans_before
                self._rebuild()
                raise

    def withdraw(self, owner: object) -> None:
        """Forget the owner's share. The block keeps its size until the next grant, so that no session is closed."""
        with self._changed:
            self._work_grants.pop(owner, None)
            self._loans.pop(owner, None)
        self.release()

    def _rebuild(self) -> None:
        for close in list(self.closers):
            close()
        self._placeholder = None
        self._session = None
        trim_heap(self._work_bytes)
        work_bytes = _rounded(max(1, sum(self._work_grants.values())))
        crumb_bytes = min(_MOST_CRUMB_BYTES, _rounded(1 + work_bytes // 16))
        first_bytes = crumb_bytes + sum(map(_rounded, self._weight_grants.values()))
        sizes = {
            "arena_extend_strategy": 0,
            "initial_chunk_size_bytes": min(first_bytes, _MOST_CHUNK_BYTES),
            "initial_growth_chunk_size_bytes": min(work_bytes, _MOST_CHUNK_BYTES),  # Its size after a shrink.
            "max_mem": first_bytes + work_bytes,
            "max_dead_bytes_per_chunk": _GRAIN,
        }
        ort().create_and_register_allocator(_arena_memory(), ort().OrtArenaCfg(sizes))
        self._session = cpu_session(_GATHER_MODEL, session_options("none", 1, USE_ARENA))
        self._work_bytes = work_bytes
        self._shrink()
        self._take_block()

    def _shrink(self) -> None:
        self._placeholder = None
        options = run_options()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, {"table": np.zeros((1, 1), np.uint8), "rows": np.zeros(1, np.int32)}, options)

    def _take_block(self) -> None:
        """Allocate the work block now, if a run could not, or if a part of it is lent."""
        self._take_large_block()
        lent_bytes = sum(self._loans.values())
        if not lent_bytes:
            return
        try:
            self._placeholder = _untouched_tensor(lent_bytes)
        except RuntimeError:
            if not self.closers:
                raise
            self._rebuild()  # What the sessions keep is in the way.

    def _take_large_block(self) -> None:
        """A chunk of 2 GiB or more can be had only by asking for a tensor of that size.

        Gather allocates its output and then refuses a row that does not exist, so no page of the chunk is touched.
        """
        if self._work_bytes > _MOST_CHUNK_BYTES:
            rows = np.ones(self._work_bytes // _ROW_BYTES, np.int32)
            with suppress(Exception):
                self._session.run(None, {"table": np.zeros((1, _ROW_BYTES), np.uint8), "rows": rows}, run_options())

    def release(self) -> None:
        """Free the work block's pages if no run is in it. The next run gets a new block of the same size."""
        with self._changed:
            if self._session is not None and not self._users:
                self._shrink()
                if self._work_grants:
                    self._take_block()
        trim_heap(self._work_bytes)


def _arena_memory() -> Any:
    engine = ort()
    return engine.OrtMemoryInfo("Cpu", engine.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, engine.OrtMemType.DEFAULT)


def _untouched_tensor(nbytes: int) -> Any:
    return ort().OrtValue.ortvalue_from_shape_and_type([nbytes], np.uint8, memory_info=_arena_memory())


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % _GRAIN


ARENA = Arena()
