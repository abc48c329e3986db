"""Bytes that outlive any window: a stream's state, waiting items and results, or the room of a child process."""

from __future__ import annotations

from tightrope.runtime.memory.pool import Pool


class Reservation:
    """A number of a pool's bytes that nothing else may use until they are released.

    It takes from the room of windows, which then get narrower, but never from what one item needs to run. One that
    `is_queued` first uses the room that the plan keeps for inputs read ahead and for results that wait.
    """

    __slots__ = ("_is_queued", "nbytes", "pool")

    def __init__(self, pool: Pool, *, is_queued: bool = False) -> None:
        self.pool = pool
        self.nbytes = 0
        self._is_queued = is_queued

    def grow_if_spare(self, nbytes: int) -> bool:
        """Grow only if no window, running or planned, would get less for it. Say whether it grew."""
        pool = self.pool
        with pool.lock.mutex:
            cost = self._cost_of(nbytes)
            if cost > 0 and cost > min(pool.spare, pool.room()):
                return False
            self.change_by(nbytes)
        return True

    def grow(self, nbytes: int, *, seconds: float) -> bool:
        """Grow if one item can still run, waiting up to `seconds` for windows to make way. Say whether it did."""
        pool, lock = self.pool, self.pool.lock
        with lock.mutex:
            cost = self._cost_of(nbytes)
            if cost > 0 and cost > pool.reservable:
                return False
            self.change_by(nbytes)  # From now on, new windows are admitted only to what is left.
            lock.waiting_reservations += 1
            has_room = False
            try:
                has_room = lock.changed.wait_for(lambda: cost <= 0 or not pool.shares or pool.room() >= 0, seconds)
            finally:
                lock.waiting_reservations -= 1
                if not has_room:
                    self.change_by(-nbytes)
        return has_room

    def shrink_to(self, nbytes: int) -> None:
        if nbytes < self.nbytes:
            with self.pool.lock.mutex:
                self.change_by(min(0, nbytes - self.nbytes))

    def release(self) -> None:
        self.shrink_to(0)

    def change_by(self, nbytes: int) -> None:
        """Change its size with no check. The caller is in memory/, holds the lock, and knows that there is room."""
        cost = self._cost_of(nbytes)
        self.nbytes += nbytes
        if self._is_queued:
            self.pool.queued += nbytes
        if cost:
            self.pool.reserved += cost
            self.pool.add_fixed(cost)

    def _cost_of(self, nbytes: int) -> int:
        """Give how much a change of `nbytes` would add to the pool's fixed bytes."""
        if not self._is_queued:
            return nbytes
        pool = self.pool
        return max(0, pool.queued + nbytes - pool.limits.queue) - pool.queue_overflow
