"""Which idle weights go: those needed furthest ahead. Plans are cycles, on which least-recently-used always misses."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Cycle(Generic[K]):
    """The order in which a plan uses segments, over and over."""

    def __init__(self, uses: Sequence[K]) -> None:
        self._uses = uses
        self._positions: dict[K, list[int]] = defaultdict(list)
        for position, key in enumerate(uses):
            self._positions[key].append(position)

    def distance_to(self, key: K, now: int) -> float:
        """Give the number of uses from position `now` until `key` is next needed, or infinity if it never is."""
        positions = self._positions.get(key)
        if not positions:
            return math.inf
        following = positions[bisect_left(positions, now) % len(positions)]
        return (following - now) % len(self._uses)

    def after(self, now: int, count: int) -> list[K]:
        """Give the `count` uses that follow position `now`."""
        return [self._uses[(now + ahead) % len(self._uses)] for ahead in range(1, count + 1)]


def victim(idle: Iterable[K], lanes: Sequence[tuple[Cycle[K], int]]) -> K | None:
    """Choose the idle key that is needed furthest ahead, given where each running window is in its cycle.

    Among equals the first is chosen, so list the oldest first.
    """

    def distance(key: K) -> float:
        return min((cycle.distance_to(key, now) for cycle, now in lanes), default=0)

    return max(idle, key=distance, default=None)
