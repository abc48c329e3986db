"""The capped block of memory in which one backend's runs keep the tensors inside a model.

Its size is a fixed cost, with a share for each lane, until an item needs it larger. An engine that meets the cap fails
the run and takes nothing more, which is what keeps the budget when an estimate is too low.

Resizing can make an engine reopen every session. So when values or weights need the block's room, the engine is first
asked to lend that room and to keep its extent. Only the allocator's tables then stay counted for the lent part.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.graph.plan import with_tables
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.pool import Pool
from tightrope.schemas.units import KiB, MiB

_LEAST_BYTES = 64 * KiB
_NEVER_LENT_BYTES = MiB  # Open sessions keep a little of the block.
_WORTH_RELEASING = 12 * MiB


class WorkBlock:
    """Shares one backend's work memory between the runs of all lanes, and resizes it within the pool's room."""

    def __init__(self, backend: Backend, pool: Pool) -> None:
        self.backend = backend
        self.size = 0  # What runs may use.
        self._extent = 0  # That, and what is lent.
        self._pool = pool
        self._planned = 0
        self._in_use = 0
        self._largest = 0  # The largest run since the pages were last released.
        self._turnstile = threading.Lock()  # First come, first served, so that small runs cannot starve a large one.
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        pool.shrink_callbacks += [self._lend_all, self._shrink_to_least]

    @property
    def nbytes(self) -> int:
        """The pool counts this much for the block."""
        return self._nbytes_at(self.size)

    def set_planned_size(self, nbytes: int) -> None:
        """Take the size that a new plan gives it. No run is in it, and the plan's fixed bytes include it."""
        if nbytes != self.size or nbytes != self._extent:
            self.backend.resize_work(nbytes)
        self._planned = self.size = self._extent = nbytes

    def enter(self, claim: Claim, nbytes: int, *, takes_all: bool = False) -> int:
        """Wait for `nbytes` of the block, or for all of it, growing it if need be. Give the share for `leave`."""
        while True:
            if nbytes * self._pool.limits.lanes > self.size:
                self._grow(claim, nbytes)
            with self._turnstile, self._mutex:
                if nbytes <= self.size:
                    share = self.size if takes_all else nbytes
                    while self._in_use + share > self.size:
                        self._changed.wait()
                    self._in_use += share
                    self._largest = max(self._largest, share)
                    return share

    def share_up_to(self, claim: Claim, wanted: int) -> int:
        """Give each lane's share of the block, after raising it towards `wanted` with memory that is spare."""
        lanes = self._pool.limits.lanes
        size = self.size
        with self._pool.lock.mutex:
            spare = min(self._pool.spare, self._pool.room())
        growth = min(wanted * lanes - size, spare * 3 // 4)
        # Resizing reopens every session, which a small gain would not repay.
        if growth > size // 2:
            self._grow_if_spare(claim, size, size + growth)
        return self.size // lanes

    def leave(self, share: int) -> None:
        with self._mutex:
            self._in_use -= share
            if self._turnstile.locked():  # Whoever waits for room holds it.
                self._changed.notify()

    def window_ended(self, largest_run: int) -> None:
        """Let memory fall again after a large item, once a window has passed that needed much less."""
        fits_the_plan = largest_run * self._pool.limits.lanes <= self._planned
        if self.size > self._planned and self._pool.spare < 0 and fits_the_plan:
            self.shrink_to_planned()
        elif self._largest > max(4 * largest_run, largest_run + _WORTH_RELEASING) and not self._in_use:
            self._largest = largest_run
            self.backend.release_work()

    def shrink_to_planned(self) -> None:
        self._shrink_to(self._planned)

    def _nbytes_at(self, size: int) -> int:
        extent = max(size, self._extent)
        return with_tables(extent) - (extent - size)

    def _lend_all(self) -> None:
        """Make room for a large value. The block grows back when a run needs it."""
        with self._resizing(counted=0):
            if self.size > _NEVER_LENT_BYTES and self._lend_beyond(_NEVER_LENT_BYTES):
                self._largest = 0

    def _shrink_to_least(self) -> None:
        """Make that room where the engine cannot lend, or where lending is not enough."""
        self._shrink_to(_LEAST_BYTES)

    def _grow(self, claim: Claim, nbytes: int) -> None:
        """Grow to a share for every lane if that is spare, and otherwise to what this one run needs."""
        size, for_all_lanes = self.size, nbytes * self._pool.limits.lanes
        # Resizing reopens every session, so it takes a quarter more where that is free.
        generous = self._planned if for_all_lanes <= self._planned else for_all_lanes * 5 // 4
        for wanted in (generous, nbytes * 5 // 4):
            helps = wanted > size and (nbytes > size or wanted >= for_all_lanes)
            if helps and self._grow_if_spare(claim, size, wanted):
                return
        if nbytes <= size:
            return
        growth = self._nbytes_at(nbytes) - self._nbytes_at(size)
        try:
            claim.add_fixed(growth)
        except Shortage as shortage:
            if not shortage.is_alone or self._extent <= nbytes:
                raise
            self._shrink_to(size)  # The tables of the lent part are in the way. The caller tries again.
        else:
            self._grow_by(nbytes - size, counted=growth)

    def _grow_if_spare(self, claim: Claim, size: int, wanted: int) -> bool:
        growth = self._nbytes_at(wanted) - self._nbytes_at(size)
        if not claim.add_fixed_if_spare(growth):
            return False
        self._grow_by(wanted - size, counted=growth)
        return True

    def _grow_by(self, nbytes: int, *, counted: int) -> None:
        with self._resizing(counted):
            size = self.size + nbytes
            if not self._lend_beyond(size):
                self._resize(size)

    def _shrink_to(self, nbytes: int) -> None:
        with self._resizing(counted=0):
            if nbytes < self._extent:
                self._resize(min(nbytes, self.size))

    def _lend_beyond(self, size: int) -> bool:
        """Take this size by lending the rest of the extent. Return False if the engine must resize instead."""
        if size > self._extent or not self.backend.lend_work(self._extent - size):
            return False
        self.size = size
        return True

    def _resize(self, nbytes: int) -> None:
        self.backend.resize_work(nbytes)
        self.size = self._extent = nbytes
        self._largest = 0

    @contextmanager
    def _resizing(self, counted: int) -> Iterator[None]:
        """Keep runs out, and afterwards bring the pool in line with the size, even if the engine refused a new one."""
        with self._turnstile:
            with self._mutex:
                self._changed.wait_for(lambda: not self._in_use)
            before = self.nbytes
            try:
                yield
            finally:
                with self._pool.lock.mutex:
                    self._pool.add_fixed(self.nbytes - before - counted)
