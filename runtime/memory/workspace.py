"""The block of work memory that one backend's runs share: a fixed cost, until an item needs it larger."""

from __future__ import annotations

import threading

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.graph.plan import with_bookkeeping
from tightrope.runtime.memory.claim import Claim
from tightrope.runtime.memory.pool import Pool
from tightrope.schemas.units import KiB, MiB

_LEAST_BYTES = 64 * KiB
_WORTH_RELEASING = 12 * MiB


def _growth(before: int, after: int) -> int:
    return with_bookkeeping(after) - with_bookkeeping(before)


class Workspace:
    def __init__(self, backend: Backend, pool: Pool) -> None:
        self.backend = backend
        self.size = 0
        self._pool = pool
        self._planned = 0
        self._in_use = 0
        self._largest = 0  # The largest run since the pages were last released.
        self._turnstile = threading.Lock()  # First come, first served, so that small runs cannot starve a large one.
        self._changed = threading.Condition(threading.Lock())

    def plan(self, nbytes: int) -> None:
        """Nothing is running, and the pool's fixed bytes already include this."""
        self._planned = nbytes
        if nbytes != self.size:
            self.size = nbytes
            self.backend.resize_work(nbytes)

    def enter(self, claim: Claim, nbytes: int, *, alone: bool = False) -> int:
        """Wait for `nbytes` of the block, or for all of it. Gives what to pass to `leave`."""
        while True:
            if nbytes * self._pool.lanes > self.size:
                self._grow(claim, nbytes)
            with self._turnstile, self._changed:
                if nbytes <= self.size:
                    share = self.size if alone else nbytes
                    while self._in_use + share > self.size:
                        self._changed.wait()
                    self._in_use += share
                    self._largest = max(self._largest, share)
                    return share

    def leave(self, share: int) -> None:
        with self._changed:
            self._in_use -= share
            self._changed.notify_all()

    def _grow(self, claim: Claim, nbytes: int) -> None:
        size, for_all_lanes = self.size, nbytes * self._pool.lanes
        # Resizing reopens every session, so take a quarter more where it is free.
        for wanted in (self._planned if for_all_lanes <= self._planned else for_all_lanes * 5 // 4, nbytes * 5 // 4):
            helps = wanted > size and (nbytes > size or wanted >= for_all_lanes)
            if helps and claim.annex(_growth(size, wanted), only_spare=True):
                self._resize(wanted - size, paid=_growth(size, wanted))
                return
        if nbytes > size:
            claim.annex(_growth(size, nbytes), only_spare=False)
            self._resize(nbytes - size, paid=_growth(size, nbytes))

    def _resize(self, change: int = 0, *, paid: int = 0, down_to: int | None = None) -> None:
        with self._turnstile:
            with self._changed:
                self._changed.wait_for(lambda: not self._in_use)
            before = self.size
            self.size = before + change if down_to is None else min(before, down_to)
            if self.size != before:
                self._largest = 0
                self.backend.resize_work(self.size)
            self._pool.add_fixed(_growth(before, self.size) - paid)

    def give_way(self) -> None:
        """Make room for a large value. The block grows back when a run needs it."""
        self._resize(down_to=_LEAST_BYTES)

    def window_ended(self, largest_run: int) -> None:
        """Let memory fall again after a large item."""
        if self.size > self._planned and self._pool.spare < 0 and largest_run * self._pool.lanes <= self._planned:
            self._resize(down_to=self._planned)
        elif self._largest > max(4 * largest_run, largest_run + _WORTH_RELEASING) and not self._in_use:
            self._largest = largest_run
            self.backend.release_work()
