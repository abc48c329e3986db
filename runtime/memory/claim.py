"""One window's share of a pool.

A window claims the most that it will need before it starts, and is admitted only if all claims fit together. So it
never waits for memory while it holds some, whatever the other lanes do.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tightrope.runtime.memory.pages import Pages
from tightrope.runtime.memory.pool import NEAR_BYTES, Pool, Weights, bytes_of
from tightrope.runtime.planning.eviction import Cycle
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, trim_heap
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import KiB

_CRUMB_BYTES = 512 * KiB  # Freed heap under this is within each lane's fixed allowance.


class Shortage(Exception):
    """A claim cannot grow. `needed` is what it asked to be; `is_alone` if no other window stands in the way."""

    def __init__(self, place: str, needed: int, *, is_alone: bool) -> None:
        super().__init__(place, needed)
        self.place = place
        self.needed = needed
        self.is_alone = is_alone


def admit(pool: Pool, limit: int, staying: frozenset[Weights], cycle: Cycle[Weights]) -> Claim:
    """Call it under the ledger's lock, when there is room or no other claim."""
    if (room := pool.room(staying)) < limit:
        staying = staying if room >= 0 else frozenset()
        limit = max(0, min(limit, pool.room(staying)))
    pool.claims.append(Claim(pool, limit, staying, cycle))
    return pool.claims[-1]


class Claim:
    """Used only by its window's own thread.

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
            trim_heap(freed + surely * NEAR_BYTES)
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
            if not wait or ledger.a_claim_is_waiting:
                raise Shortage(pool.place, limit, is_alone=False)
            ledger.a_claim_is_waiting = True
        try:
            with ledger.changed:
                ledger.changed.wait_for(lambda: self._took(limit) or len(pool.claims) == 1)
                if self.limit < limit:  # From here on its weights are swapped, and it pays for those in hand.
                    in_hand = bytes_of(each for each in self.staying if each.holders)
                    self.staying, self._borrowed, limit = frozenset(), self._borrowed + in_hand, limit + in_hand
                if self._took(limit):
                    return
            for relief in pool.shrink_callbacks if relieve else ():
                relief()
            with ledger.changed:
                if not self._took(limit):
                    raise Shortage(pool.place, limit, is_alone=True)
        finally:
            with ledger.changed:
                ledger.a_claim_is_waiting = False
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
