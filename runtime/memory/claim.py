"""One window's share of a pool.

A window claims the most that it is planned to need before it starts, and is admitted only if all claims fit together.
So a window of ordinary items never waits for memory, whatever the other lanes do. A larger item makes its claim grow:
into unclaimed room, or else by waiting until its window is the only one. Only one claim may wait, and any other that
would have to raises Shortage, so nothing deadlocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tightrope.runtime.memory.pages import Pages
from tightrope.runtime.memory.pool import NEAR_BYTES, Pool, Share
from tightrope.runtime.memory.reservation import Reservation
from tightrope.runtime.memory.weights import Weights, bytes_of
from tightrope.runtime.planning.eviction import Cycle
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, map_large_blocks, trim_heap
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import KiB

_SMALL_BYTES = 512 * KiB  # Freed heap under this is within each lane's fixed allowance.


class Shortage(Exception):
    """A claim cannot grow to `needed` bytes, and lacks `missing`. `is_alone` if no other window is in the way."""

    def __init__(self, place: str, needed: int, missing: int, *, is_alone: bool) -> None:
        super().__init__(place, needed)
        self.place = place
        self.needed = needed
        self.missing = missing
        self.is_alone = is_alone


class Claim:
    """The bytes that one window holds in one place. It is made under the lock, and then used by that window's thread.

    The heap keeps what is freed, so a claim goes on holding its high-water mark until it has trimmed the heap.
    """

    __slots__ = ("_held", "_pinned", "_planned", "_share", "_used", "pool")

    def __init__(self, pool: Pool, limit: int, staying: frozenset[Weights], cycle: Cycle[Weights]) -> None:
        self.pool = pool
        self._planned = limit, staying
        self._used = 0  # What its values take now.
        self._held = 0  # What the pool counts for them: the most since the heap was last trimmed.
        self._pinned = 0  # The weights in use that are not among those that stay.
        self._share = Share(0, frozenset(), cycle)
        self.widen()
        pool.shares.append(self._share)

    def widen(self) -> None:
        """Raise the limit to the planned one, or as near as there is room for. The caller holds the lock."""
        limit, staying = self._planned
        share = self._share
        room = self.pool.room(staying)
        if room >= 0:
            share.staying = staying
        else:
            room = self.pool.room()
        share.limit += max(0, min(limit - share.limit, room))

    def narrow(self) -> None:
        """Give up all that it does not hold now, for a window that has stalled. The caller holds the lock."""
        self._share.limit = self._held + self._pinned
        self._share.staying = frozenset()

    def move_to(self, position: int) -> None:
        """Tell the pool where the window is in its cycle of segments, which decides what is evicted."""
        self._share.position = position

    def reserve(self, nbytes: int, *, wait: bool = True) -> None:
        """Make room for `nbytes` that are about to be allocated, or raise Shortage."""
        if nbytes >= _SMALL_BYTES and self.pool.is_really_near(nbytes):
            self.trim(is_urgent=True)  # Freed heap may be in pieces too small for this.
        more = self._used + nbytes - self._held
        if more > 0:
            self._extend(self._used + nbytes + self._pinned, wait=wait)
            with self.pool.lock.mutex:
                self.pool.take(more, check_real_use=more >= _SMALL_BYTES)
            self._held += more
        self._used += nbytes

    def release(self, nbytes: int) -> None:
        self._used -= nbytes

    @contextmanager
    def reserving(self, nbytes: int) -> Iterator[None]:
        """Reserve for a rare need. Afterwards the limit is as it was, so that other windows can start."""
        limit = self._share.limit
        self.trim()
        self.reserve(nbytes)
        try:
            yield
        finally:
            self.release(nbytes)
            self.trim()
            with self.pool.lock.mutex:
                self._share.limit = min(self._share.limit, max(limit, self._held + self._pinned))
                self.pool.lock.changed.notify_all()

    def reserve_pages(self, nbytes: int) -> Pages | None:
        """Reserve, without waiting, for a tensor outside the heap. Give idle pages if the pool has that size."""
        if self._held + self._pinned + nbytes > self._share.limit:
            self.trim()
            self._extend(self._held + self._pinned + nbytes, wait=False)
        pool = self.pool
        with pool.lock.mutex:
            pages = next((idle for idle in reversed(pool.idle_pages) if len(idle) == nbytes), None)
            if pages:
                pool.idle_pages.remove(pages)
            else:
                pool.take(nbytes)
        self._held += nbytes
        self._used += nbytes
        return pages

    def release_pages(self, pages: Pages) -> None:
        """Keep these pages for the next tensor of their size. Nothing may refer to them any more."""
        self._held -= len(pages)
        self._used -= len(pages)
        pool = self.pool
        with pool.lock.mutex:
            pool.idle_pages.append(pages)
            while sum(map(len, pool.idle_pages)) > pool.limits.most_idle_page_bytes:
                pool.drop_idle_pages()

    def transfer(self, nbytes: int, reservation: Reservation) -> None:
        """Hand `nbytes` of this claim's values over to a reservation, so that they stay counted after the window."""
        if nbytes > self._used:
            self.reserve(nbytes - self._used)
        self._used -= nbytes
        self._held -= nbytes
        with self.pool.lock.mutex:
            self._share.limit -= nbytes
            self.pool.used -= nbytes
            reservation.change_by(nbytes)

    @property
    def used(self) -> int:
        """The window's values take this many bytes now."""
        return self._used

    def take_over(self, reservation: Reservation) -> None:
        """Count a reservation's bytes as values of this claim, which undoes `transfer`. The caller holds the lock."""
        nbytes = reservation.nbytes
        reservation.change_by(-nbytes)
        self.pool.used += nbytes
        self._used += nbytes
        self._held += nbytes
        self._share.limit = max(self._share.limit, self._held)
        self.widen()

    def trim(self, *, is_urgent: bool = False) -> None:
        """Return what has been released to the pool, and to the system too if the budget is close."""
        freed = self._held - self._used
        if self.pool.place == HOST:
            if is_urgent:
                trim_heap(freed + NEAR_BYTES)
            elif freed > THREAD_HEAP_BYTES or (freed > _SMALL_BYTES and not self.pool.can_spare_freed_heap()):
                trim_heap(freed)
        if freed:
            with self.pool.lock.mutex:
                self.pool.used -= freed
            self._held = self._used

    def pin(self, weights: Weights) -> bool:
        """Make a segment's weights resident, and keep them so until `unpin`. Returns False if they already were."""
        pool = self.pool
        if weights not in self._share.staying:
            if self._held + weights.nbytes > self._share.limit:
                self.trim()
                self._extend(self._held + weights.nbytes)
            self._pinned = weights.nbytes
        with pool.lock.mutex:
            weights.pins += 1
            if weights not in pool.loaded:
                pool.take(weights.nbytes, check_real_use=True)
                pool.loaded[weights] = None
        if weights.is_loaded:
            return False
        try:
            with weights.loading:
                if weights.is_loaded:  # Another lane has just loaded them.
                    return False
                weights.model.load()
                weights.is_loaded = weights.has_opened = True
                return True
        except BaseException:
            self.unpin(weights)
            raise

    def unpin(self, weights: Weights) -> None:
        self._pinned = 0
        with self.pool.lock.mutex:
            weights.pins -= 1

    def add_fixed_if_spare(self, nbytes: int) -> bool:
        """Add to the pool's fixed bytes if no window would get less for it. Say whether it did."""
        pool = self.pool
        with pool.lock.mutex:
            if nbytes > min(pool.spare, pool.room()):
                return False
            pool.add_fixed(nbytes)
        return True

    def add_fixed(self, nbytes: int) -> None:
        """Add to the pool's fixed bytes as if this claim grew by that much, or raise Shortage."""
        self.trim()
        self._extend(self._held + self._pinned + nbytes, may_shrink_others=False)
        with self.pool.lock.mutex:
            self._share.limit -= min(nbytes, max(0, nbytes - self.pool.room()))
            self.pool.add_fixed(nbytes)

    def close(self) -> None:
        self._used = 0
        self.trim()
        with self.pool.lock.mutex:
            self.pool.shares.remove(self._share)

    def _extend(self, limit: int, *, wait: bool = True, may_shrink_others: bool = True) -> None:
        """Raise the limit for an item that is larger than planned. It may have to wait until its window is alone."""
        if limit <= self._share.limit:
            return
        pool, lock = self.pool, self.pool.lock
        if pool.place == HOST and pool.is_tight:
            map_large_blocks()
        with lock.mutex:
            if self._try_limit(limit):
                return
            if not wait or lock.a_claim_is_waiting:
                raise self._shortage(limit, is_alone=False)
            lock.a_claim_is_waiting = True
        try:
            with lock.mutex:
                lock.changed.wait_for(lambda: self._try_limit(limit) or len(pool.shares) == 1)
                if self._share.limit < limit:
                    limit += self._stop_keeping_weights()
                if self._try_limit(limit):
                    return
            if may_shrink_others:
                self._shrink_others(limit)
            with lock.mutex:
                if not self._try_limit(limit):
                    raise self._shortage(limit, is_alone=True)
        finally:
            with lock.mutex:
                lock.a_claim_is_waiting = False
                lock.changed.notify_all()

    def _shrink_others(self, limit: int) -> None:
        """Call the pool's callbacks in turn, only until this claim has the limit, since shrinking costs time."""
        for shrink in self.pool.shrink_callbacks:
            shrink()
            with self.pool.lock.mutex:
                if self._try_limit(limit):
                    return

    def _stop_keeping_weights(self) -> int:
        """Let the weights that were to stay be swapped. Give the size of those in use, which now count in the limit."""
        in_use = bytes_of(weights for weights in self._share.staying if weights.pins)
        self._share.staying = frozenset()
        self._pinned += in_use
        return in_use

    def _try_limit(self, limit: int) -> bool:
        share = self._share
        if limit - share.limit <= self.pool.room():
            share.limit = max(share.limit, limit)
        return share.limit >= limit

    def _shortage(self, limit: int, *, is_alone: bool) -> Shortage:
        return Shortage(self.pool.place, limit, limit - self._share.limit - self.pool.room(), is_alone=is_alone)
