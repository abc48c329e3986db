"""Blocks inside one allocation, as offsets. Drivers use it, so keep to Python 3.7."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

Owner = TypeVar("Owner", bound=Hashable)


class Slab(Generic[Owner]):
    """Keeps track of blocks by their owners. After `compact`, a block fits if the free bytes add up to its size."""

    def __init__(self, nbytes: int, alignment: int) -> None:
        self._alignment = alignment
        self._end = nbytes - nbytes % alignment
        self._blocks: dict[Owner, tuple[int, int]] = {}  # Offset and size.
        self.free_bytes = self._end

    def rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self._alignment

    def take(self, owner: Owner, nbytes: int, *, is_brief: bool) -> int | None:
        """Give a new block's offset, or None if no hole is large enough.

        Brief blocks go at the top, to keep the others together.
        """
        nbytes = self.rounded(nbytes)
        start, holes = 0, []
        for offset, size in [*sorted(self._blocks.values()), (self._end, 0)]:
            if offset - start >= nbytes:
                holes.append((start, offset))
            start = offset + size
        if not holes:
            return None
        offset = holes[-1][1] - nbytes if is_brief else holes[0][0]
        self._blocks[owner] = offset, nbytes
        self.free_bytes -= nbytes
        return offset

    def shrink(self, owner: Owner, nbytes: int) -> None:
        offset, size = self._blocks[owner]
        self._blocks[owner] = offset, self.rounded(nbytes)
        self.free_bytes += size - self.rounded(nbytes)

    def release(self, owner: Owner) -> None:
        self.free_bytes += self._blocks.pop(owner)[1]

    def compact(self) -> list[tuple[Owner, int]]:
        """Close every hole. Give the blocks that move and their new offsets, in the order to move them."""
        moves, start = [], 0
        for owner, (offset, size) in sorted(self._blocks.items(), key=lambda item: item[1]):
            if offset != start:
                moves.append((owner, start))
                self._blocks[owner] = start, size
            start += size
        return moves
