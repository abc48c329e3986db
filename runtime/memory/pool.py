"""The books of one place: the host's memory, or a device's.

A pool's capacity is split in two. The *fixed* part cannot be evicted and outlives any window: the floor, sessions,
work blocks and reservations. The rest is shared between the claims of running windows, and whatever those do not use
at the moment is a cache for weights. So a claim can always be met by evicting, and `fixed + used` stays within the
capacity.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tightrope.runtime.memory.lock import PoolLock
from tightrope.runtime.memory.pages import Pages
from tightrope.runtime.memory.weights import Weights, bytes_of
from tightrope.runtime.planning.eviction import Cycle, victim
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, map_large_blocks, resident_bytes
from tightrope.schemas.units import MiB

NEAR_BYTES = 3 * MiB  # Real use within this of the budget, for each lane, calls for tidying the heap.
_UNCHECKED_BYTES = 3 * MiB  # What small allocations and the pages of libraries may add between two readings.


@dataclass(frozen=True, slots=True)
class PoolLimits:
    """What a plan tells a pool."""

    capacity: int = 0
    fixed: int = 0  # The plan's fixed bytes, without any reservations.
    planned: int = 0  # What the plan needs besides: every lane's claim, and the weights that stay.
    least: int = 0  # What one item needs to run at all. Reservations leave this much.
    queue: int = 0  # The part of `fixed` that is for inputs read ahead and results that wait.
    work: int = 0  # The part of `fixed` that is work blocks, which may not have been touched yet.
    lanes: int = 1
    keeps_weights: bool = False
    most_idle_page_bytes: int = 0
    baseline: int | None = None  # The resident memory that is not ours. None where resident memory says nothing.
    is_whole_process: bool = False  # No host program adds to resident memory.


@dataclass(eq=False, slots=True)
class Share:
    """What a pool knows of one claim."""

    limit: int  # The most that it may hold.
    staying: frozenset[Weights]  # These are counted once, however many windows use them, and not in `limit`.
    cycle: Cycle[Weights] = field(default_factory=lambda: Cycle(()))
    position: int = 0  # Where its window is in `cycle`.


class Pool:
    """Counts the bytes of one place, and evicts idle weights to make room. Only memory/ changes its fields."""

    def __init__(self, place: str, lock: PoolLock) -> None:
        self.place = place
        self.lock = lock
        self.limits = PoolLimits()
        self.fixed = 0  # The plan's fixed bytes, with reservations and any growth of the work blocks.
        self.reserved = 0  # The part of `fixed` that reservations hold.
        self.queued = 0  # Inputs read ahead and results that wait. What passes the plan's room for them is reserved.
        self.used = 0  # Loaded weights, idle pages, and what claims hold.
        self.peak = 0
        self.shares: list[Share] = []
        self.loaded: dict[Weights, None] = {}  # Oldest first.
        self.idle_pages: deque[Pages] = deque()
        self.shrink_callbacks: list[Callable[[], None]] = []  # They lower `fixed` for a window that is alone.
        self.on_unexplained: Callable[[], None] = lambda: None  # It may free memory that the books do not have.

    def set_limits(self, limits: PoolLimits) -> None:
        """Take on a new plan. Reservations are kept, and the work blocks are taken to be at their planned size."""
        with self.lock.mutex:
            self.reserved += max(0, self.queued - limits.queue) - self.queue_overflow
            self.limits = limits
            self.add_fixed(limits.fixed + self.reserved - self.fixed)

    @property
    def queue_overflow(self) -> int:
        """This many of the queued bytes are beyond the room that the plan has for them."""
        return max(0, self.queued - self.limits.queue)

    @property
    def spare(self) -> int:
        """This many bytes are left when the plan has all that it counts on. It is negative if the plan has less."""
        return self.limits.capacity - self.fixed - self.limits.planned

    @property
    def reservable(self) -> int:
        """Reservations may take this many more bytes, which leaves enough to run one item at a time."""
        return self.limits.capacity - self.limits.fixed - self.reserved - self.limits.least

    @property
    def is_tight(self) -> bool:
        """Freed heap could carry real use past the budget. Swapped weights fill whatever is spare, so it always can."""
        return not self.limits.keeps_weights or self.spare < self.limits.lanes * THREAD_HEAP_BYTES

    def can_spare_freed_heap(self) -> bool:
        """Say whether freed heap may stay. Faulting it in again costs a small model a fifth of its speed."""
        limits = self.limits
        if not self.is_tight:
            return True
        if not limits.keeps_weights or limits.baseline is None:
            return False
        still_to_come = limits.planned + limits.work - bytes_of(list(self.loaded))
        return not self.is_really_near(still_to_come)

    def is_really_near(self, nbytes: int) -> bool:
        """Say whether taking this much could bring resident memory close to the budget.

        A host program's own growth looks the same, so all that follows from it is tidying the heap.
        """
        limits = self.limits
        if limits.baseline is None or not self.is_tight:
            return False
        if resident_bytes() - limits.baseline + nbytes + limits.lanes * NEAR_BYTES <= limits.capacity:
            return False
        map_large_blocks()
        return True

    def unexplained_bytes(self, margin: int = 0) -> int:
        """Give the resident memory, plus `margin`, beyond what is on the books. It is 0 in a host program."""
        return max(0, resident_bytes() + margin - self.fixed - self.used) if self.limits.is_whole_process else 0

    def evict_idle(self, unwanted: Iterable[Weights] | None = None) -> None:
        """Unload these weights, or else all weights and idle pages, as far as no window is using them."""
        with self.lock.mutex:
            for weights in list(self.loaded if unwanted is None else unwanted):
                if weights in self.loaded and not weights.pins:
                    self._evict(weights)
            while unwanted is None and self.idle_pages:
                self.drop_idle_pages()

    # The caller holds the lock for the methods below.

    def room(self, staying: frozenset[Weights] = frozenset()) -> int:
        """Give the bytes that nobody has claimed, if these weights are to stay as well."""
        claimed = 0
        for share in self.shares:
            claimed += share.limit
            if share.staying is not staying:
                staying = staying | share.staying
        return self.limits.capacity - self.fixed - claimed - bytes_of(staying)

    def take(self, nbytes: int, *, check_real_use: bool = False) -> None:
        """Count `nbytes` more as used, evicting idle weights as far as that needs."""
        self._make_room(nbytes, check_real_use)
        self.used += nbytes

    def add_fixed(self, nbytes: int) -> None:
        """Count `nbytes` more as fixed, or fewer if it is negative."""
        self._make_room(nbytes, check_real_use=False)
        self.fixed += nbytes
        if nbytes < 0:
            self.lock.changed.notify_all()

    def drop_idle_pages(self) -> None:
        self.used -= len(self.idle_pages.popleft())

    def _make_room(self, nbytes: int, check_real_use: bool) -> None:
        # Estimates are upper bounds, but a library can surprise us. While idle weights remain, they absorb that.
        unexplained = self.unexplained_bytes(_UNCHECKED_BYTES) if check_real_use else 0
        while self.fixed + self.used + unexplained + nbytes > self.limits.capacity:
            chosen = self._next_to_evict()
            # Fresh pages cost ten times what mapping weights does, so they go first only to keep what should stay.
            should_stay = any(chosen in share.staying for share in self.shares)
            if self.idle_pages and (chosen is None or should_stay):
                self.drop_idle_pages()
            elif chosen:
                self._evict(chosen)
            else:
                if unexplained:
                    self.on_unexplained()
                break
        self.peak = max(self.peak, self.fixed + self.used + nbytes)

    def _next_to_evict(self) -> Weights | None:
        idle = [weights for weights in self.loaded if not weights.pins]
        mapped = [weights for weights in idle if weights.is_mapped]
        return victim(mapped or idle, [(share.cycle, share.position) for share in self.shares])

    def _evict(self, weights: Weights) -> None:
        del self.loaded[weights]
        self.used -= weights.nbytes
        if weights.is_loaded:
            weights.is_loaded = False
            weights.model.unload()
            weights.on_unload()
