"""The memory that submitted items take while they wait: a task, a future and its locks for each."""

from __future__ import annotations

from tightrope.runtime.memory.pool import Pool
from tightrope.runtime.memory.reservation import Reservation
from tightrope.schemas.units import KiB

_ITEM_BYTES = 3 * KiB
_FREE_ITEMS = 256  # The floor's headroom covers this many.
_PATIENCE_SECONDS = 5.0


class PendingItems:
    """Keeps a reservation in step with the number of pending items. It doubles, since growing may have to wait."""

    def __init__(self, pool: Pool) -> None:
        self._reservation = Reservation(pool)

    def make_room_for(self, count: int, *, may_wait: bool) -> bool:
        """Reserve for this many items in all, and say whether the budget has room for them."""
        reservation = self._reservation
        missing = _bytes_for(count) - reservation.nbytes
        if missing <= 0:
            return True
        wanted = max(missing, min(reservation.nbytes + _FREE_ITEMS * _ITEM_BYTES, reservation.pool.reservable))
        return reservation.grow(wanted, seconds=_PATIENCE_SECONDS if may_wait else 0)

    def shrink_to(self, count: int) -> None:
        """Release room once far fewer items are pending than it is for."""
        if count == 0:
            self._reservation.release()
        elif count * _ITEM_BYTES < self._reservation.nbytes // 4:
            self._reservation.shrink_to(2 * count * _ITEM_BYTES)


def _bytes_for(count: int) -> int:
    return max(0, count - _FREE_ITEMS) * _ITEM_BYTES
