"""One place's bytes. Whatever the windows' claims do not use at the moment is a cache for weights."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tightrope.runtime.backends.base import Model
from tightrope.runtime.memory.pages import Pages
from tightrope.runtime.planning.eviction import victim
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, resident_bytes
from tightrope.schemas.units import MiB

if TYPE_CHECKING:
    from tightrope.runtime.memory.claim import Claim


NEAR_BYTES = 3 * MiB


@dataclass(eq=False, slots=True)
class Weights:
    """One segment's weights, as a pool sees them."""

    model: Model
    nbytes: int
    on_unload: Callable[[], None]
    is_mapped: bool = False
    holders: int = 0
    is_ready: bool = False
    loading: threading.Lock = field(default_factory=threading.Lock)


class PoolLock:
    """What the pools and the scheduler of one runtime share."""

    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.a_claim_is_waiting = False  # A window is waiting to grow, so none may start and no other may wait.


class Pool:
    def __init__(self, place: str, ledger: PoolLock) -> None:
        self.place = place
        self.ledger = ledger
        self.capacity = 0
        self.fixed = 0
        self.lent = 0  # The part of `fixed` that is outside the layout: queued inputs, and the state of streams.
        self.planned = 0  # What the layout needs besides `fixed`.
        self.work = 0  # The part of `fixed` that may not have been touched yet.
        self.keeps_weights = False
        self.lanes = 1
        self.baseline: int | None = None  # The real use that is not ours.
        self.is_all_ours = False  # No host program adds to real use.
        self.shrink_callbacks: list[Callable[[], None]] = []  # Ways to lower `fixed` for a window that is alone.
        self.claims: list[Claim] = []
        self.loaded: dict[Weights, None] = {}
        self.idle_pages: deque[Pages] = deque()
        self.most_idle_bytes = 0
        self.used = 0  # Loaded weights, idle pages, and what claims hold.
        self.peak = 0

    @property
    def spare(self) -> int:
        return self.capacity - self.fixed - self.planned

    @property
    def is_tight(self) -> bool:
        """Where weights are swapped, they fill whatever is spare."""
        return not self.keeps_weights or self.spare < self.lanes * THREAD_HEAP_BYTES

    def can_spare_freed_heap(self) -> bool:
        """Heap that is given back must be faulted in again, which costs a small model a fifth of its speed."""
        if not self.is_tight:
            return True
        still_to_come = self.planned + self.work - bytes_of(list(self.loaded))
        return self.keeps_weights and self.baseline is not None and not self.is_really_near(still_to_come)

    def is_really_near(self, nbytes: int) -> bool:
        """Whether taking this much could bring real use close to the budget. A host program's own growth looks the
        same, so all that follows from it is tidying the heap."""
        if self.baseline is None or not self.is_tight:
            return False
        return resident_bytes() - self.baseline + nbytes + self.lanes * NEAR_BYTES > self.capacity

    def room(self, staying: frozenset[Weights] = frozenset()) -> int:
        """What nobody has claimed, if these weights are to stay as well. Call it under the ledger's lock."""
        for claim in self.claims:
            staying = staying if claim.staying is staying else staying | claim.staying
        return self.capacity - self.fixed - sum(claim.limit for claim in self.claims) - bytes_of(staying)

    def make_room(self, nbytes: int, *, check_real_use: bool = False) -> None:
        """Evict until `nbytes` more fit. Call it under the ledger's lock."""
        # Estimates are upper bounds, but a library can surprise us. While idle weights remain, they absorb that.
        unexplained = resident_bytes() - self.fixed - self.used if check_real_use and self.is_all_ours else 0
        while self.fixed + self.used + max(0, unexplained) + nbytes > self.capacity:
            idle = [weights for weights in self.loaded if not weights.holders]
            idle = [weights for weights in idle if weights.is_mapped] or idle  # The others would have to reopen.
            chosen = victim(idle, [(claim.cycle, claim.position) for claim in self.claims])
            # Mapping weights again costs a tenth of what fresh pages do, but weights that were planned to stay do.
            if self.idle_pages and (chosen is None or any(chosen in claim.staying for claim in self.claims)):
                self.drop_idle_pages()
            elif chosen:
                self._evict(chosen)
            else:
                break
        self.peak = max(self.peak, self.fixed + self.used + nbytes)

    def drop_idle_pages(self) -> None:
        self.used -= len(self.idle_pages.popleft())

    def _evict(self, weights: Weights) -> None:
        del self.loaded[weights]
        self.used -= weights.nbytes
        if weights.is_ready:
            weights.is_ready = False
            weights.model.unload()
            weights.on_unload()

    def evict(self, unwanted: Iterable[Weights] | None = None) -> None:
        """Unload these, or all, as far as they are idle."""
        with self.ledger.changed:
            for weights in list(self.loaded if unwanted is None else unwanted):
                if weights in self.loaded and not weights.holders:
                    self._evict(weights)
            while unwanted is None and self.idle_pages:
                self.drop_idle_pages()

    def add_fixed(self, nbytes: int) -> None:
        with self.ledger.changed:
            self.make_room(nbytes)
            self.fixed += nbytes
            self.ledger.changed.notify_all()

    def lend(self, nbytes: int, *, insist: bool = False) -> bool:
        """Take bytes that no lane needs, or give them back if negative."""
        with self.ledger.changed:
            if nbytes > 0 and not insist and nbytes > min(self.spare, self.room()):
                return False
            self.make_room(nbytes)
            self.fixed += nbytes
            self.lent += nbytes
            self.ledger.changed.notify_all()
        return True


def bytes_of(weights: Iterable[Weights]) -> int:
    return sum(each.nbytes for each in weights)
