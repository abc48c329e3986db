"""One place's bytes. This is the only code that loads and evicts.

A window claims the most that it will need before it starts, and is admitted only if all claims fit together. So it
never waits for memory while it holds some, whatever the other lanes do. Whatever the claims do not use at the moment
is a cache for weights.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tightrope.runtime.backends.base import Model
from tightrope.runtime.memory.host import THREAD_HEAP_BYTES, give_back, resident_bytes
from tightrope.runtime.memory.pages import Pages
from tightrope.runtime.planning.eviction import Cycle, victim
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import KiB, MiB

_CRUMB_BYTES = 512 * KiB  # Freed heap under this is within each lane's fixed allowance.
_NEAR_BYTES = 3 * MiB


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


class Shortage(Exception):
    """A claim cannot grow. `needed` is what it asked to be; `is_alone` if no other window stands in the way."""

    def __init__(self, place: str, needed: int, *, is_alone: bool) -> None:
        super().__init__(place, needed)
        self.place = place
        self.needed = needed
        self.is_alone = is_alone


class Ledger:
    """What the pools and the scheduler of one runtime share."""

    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.is_squeezed = False  # A window is waiting to grow, so none may start and no other may wait.


class Pool:
    def __init__(self, place: str, ledger: Ledger) -> None:
        self.place = place
        self.ledger = ledger
        self.capacity = 0
        self.fixed = 0
        self.lent = 0  # The part of `fixed` that is outside the layout: queued inputs, and the state of streams.
        self.planned = 0  # What the layout needs besides `fixed`.
        self.work = 0  # The part of `fixed` that may not have been touched yet.
        self.keeps_weights = False
        self.lanes = 1
        self.measure: Callable[[], int] | None = None  # Real use, where all of it is ours.
        self.baseline: int | None = None  # The real use that is not ours.
        self.reliefs: list[Callable[[], None]] = []  # Ways to lower `fixed` for a window that is alone.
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
        still_to_come = self.planned + self.work - _bytes_of(list(self.loaded))
        return self.keeps_weights and self.baseline is not None and not self.is_really_near(still_to_come)

    def is_really_near(self, nbytes: int) -> bool:
        """Whether taking this much could bring real use close to the budget. A host program's own growth looks the
        same, so all that follows from it is tidying the heap."""
        if self.baseline is None or not self.is_tight:
            return False
        return resident_bytes() - self.baseline + nbytes + self.lanes * _NEAR_BYTES > self.capacity

    def room(self, staying: frozenset[Weights] = frozenset()) -> int:
        """What nobody has claimed, if these weights are to stay as well. Call it under the ledger's lock."""
        for claim in self.claims:
            staying = staying if claim.staying is staying else staying | claim.staying
        return self.capacity - self.fixed - sum(claim.limit for claim in self.claims) - _bytes_of(staying)

    def admit(self, limit: int, staying: frozenset[Weights], cycle: Cycle[Weights]) -> Claim:
        """Call it under the ledger's lock, when there is room or no other claim."""
        if (room := self.room(staying)) < limit:
            staying = staying if room >= 0 else frozenset()
            limit = max(0, min(limit, self.room(staying)))
        self.claims.append(Claim(self, limit, staying, cycle))
        return self.claims[-1]

    def make_room(self, nbytes: int, *, check_real_use: bool = False) -> None:
        """Evict until `nbytes` more fit. Call it under the ledger's lock."""
        # Estimates are upper bounds, but a library can surprise us. While idle weights remain, they absorb that.
        unexplained = self.measure() - self.fixed - self.used if check_real_use and self.measure else 0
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


def _bytes_of(weights: Iterable[Weights]) -> int:
    return sum(each.nbytes for each in weights)


class Claim:
    """One window's share of a pool, used only by its own thread.

    The heap keeps what is freed, so a claim holds its high-water mark until it has given the heap back.
    """

    __slots__ = ("_borrowed", "_held", "cycle", "limit", "pool", "position", "staying", "used")

    def __init__(self, pool: Pool, limit: int, staying: frozenset[Weights], cycle: Cycle[Weights]) -> None:
        self.pool = pool
        self.limit = limit
        self.staying = staying  # Weights that are paid for once, however many windows use them.
        self.cycle = cycle
        self.position = 0
        self.used = 0
        self._held = 0
        self._borrowed = 0  # Other weights in hand.

    def reserve(self, nbytes: int, *, wait: bool = True) -> None:
        if nbytes >= _CRUMB_BYTES and self.pool.is_really_near(nbytes):
            self.settle(surely=True)  # Freed heap may be in pieces too small for this.
        if self.used + nbytes > self._held:
            self._extend(self.used + nbytes + self._borrowed, wait=wait)
            with self.pool.ledger.changed:
                more = self.used + nbytes - self._held
                self.pool.make_room(more, check_real_use=more >= _CRUMB_BYTES)
                self.pool.used += more
                self._held += more
        self.used += nbytes

    def reserve_pages(self, nbytes: int) -> Pages | None:
        """Reserve, without waiting, for pages outside the heap. Gives idle ones if the pool has that size."""
        if self._held + self._borrowed + nbytes > self.limit:
            self.settle()
            self._extend(self._held + self._borrowed + nbytes, wait=False)
        pool = self.pool
        with pool.ledger.changed:
            if pages := next((each for each in reversed(pool.idle_pages) if len(each) == nbytes), None):
                pool.idle_pages.remove(pages)
            else:
                pool.make_room(nbytes)
                pool.used += nbytes
        self._held += nbytes
        self.used += nbytes
        return pages

    def release_pages(self, pages: Pages) -> None:
        """Nothing may refer to them any more."""
        self._held -= len(pages)
        self.used -= len(pages)
        pool = self.pool
        with pool.ledger.changed:
            pool.idle_pages.append(pages)
            while sum(map(len, pool.idle_pages)) > pool.most_idle_bytes:
                pool.drop_idle_pages()

    def release(self, nbytes: int) -> None:
        self.used -= nbytes

    @contextmanager
    def reserving(self, nbytes: int) -> Iterator[None]:
        """For a rare need: afterwards the claim is as it was, so that other windows can start."""
        limit = self.limit
        self.settle()
        self.reserve(nbytes)
        try:
            yield
        finally:
            self.release(nbytes)
            self.settle()
            with self.pool.ledger.changed:
                self.limit = min(self.limit, max(limit, self._held + self._borrowed))
                self.pool.ledger.changed.notify_all()

    def settle(self, *, surely: bool = False) -> None:
        """Return what has been freed to the pool, and to the system if the budget is close."""
        freed = self._held - self.used
        is_worth_it = freed > THREAD_HEAP_BYTES or (freed > _CRUMB_BYTES and not self.pool.can_spare_freed_heap())
        if (surely or is_worth_it) and self.pool.place == HOST:
            give_back(freed + surely * _NEAR_BYTES)
        with self.pool.ledger.changed:
            self.pool.used -= freed
            self._held = self.used

    def hold(self, weights: Weights) -> bool:
        """Load the weights if need be, and keep them until `let_go`. Says whether it loaded them."""
        pool = self.pool
        if weights not in self.staying:
            if self._held + weights.nbytes > self.limit:
                self.settle()
                self._extend(self._held + weights.nbytes)
            self._borrowed = weights.nbytes
        with pool.ledger.changed:
            weights.holders += 1
            if weights not in pool.loaded:
                pool.make_room(weights.nbytes, check_real_use=True)
                pool.loaded[weights] = None
                pool.used += weights.nbytes
        if weights.is_ready:
            return False
        try:
            with weights.loading:
                if was_missing := not weights.is_ready:
                    weights.model.load()
                    weights.is_ready = True
        except BaseException:
            self.let_go(weights)
            raise
        return was_missing

    def let_go(self, weights: Weights) -> None:
        self._borrowed = 0
        with self.pool.ledger.changed:
            weights.holders -= 1

    def annex(self, nbytes: int, *, only_spare: bool) -> bool:
        """Add to the pool's fixed bytes, out of what is spare or else as if this claim grew by that much."""
        pool = self.pool
        if not only_spare:
            self.settle()
            self._extend(self._held + self._borrowed + nbytes, relieve=False)
        with pool.ledger.changed:
            if not only_spare:
                self.limit -= max(0, nbytes - pool.room())
            elif nbytes > min(pool.spare, pool.room()):
                return False
            pool.make_room(nbytes)
            pool.fixed += nbytes
        return True

    def _extend(self, limit: int, *, wait: bool = True, relieve: bool = True) -> None:
        """For an item that is larger than the plan's. It may have to wait until its window is the only one."""
        if limit <= self.limit:
            return
        pool, ledger = self.pool, self.pool.ledger
        with ledger.changed:
            if self._took(limit):
                return
            if not wait or ledger.is_squeezed:
                raise Shortage(pool.place, limit, is_alone=False)
            ledger.is_squeezed = True
        try:
            with ledger.changed:
                ledger.changed.wait_for(lambda: self._took(limit) or len(pool.claims) == 1)
                if self.limit < limit:  # From here on its weights are swapped, and it pays for those in hand.
                    in_hand = _bytes_of(each for each in self.staying if each.holders)
                    self.staying, self._borrowed, limit = frozenset(), self._borrowed + in_hand, limit + in_hand
                if self._took(limit):
                    return
            for relief in pool.reliefs if relieve else ():
                relief()
            with ledger.changed:
                if not self._took(limit):
                    raise Shortage(pool.place, limit, is_alone=True)
        finally:
            with ledger.changed:
                ledger.is_squeezed = False
                ledger.changed.notify_all()

    def _took(self, limit: int) -> bool:
        if limit - self.limit <= self.pool.room():
            self.limit = max(self.limit, limit)
        return self.limit >= limit

    def close(self) -> None:
        self.used = 0
        self.settle()
        with self.pool.ledger.changed:
            self.pool.claims.remove(self)
