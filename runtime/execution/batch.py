"""A batch: the rows that one run of a model serves, and their tensors on the way through its segments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tightrope.runtime.execution.rows import Row
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.pages import Pages, copy_into, deserves_pages, pages_of
from tightrope.schemas.facts import RunSizes
from tightrope.schemas.values import Array, size_of


@dataclass(frozen=True, slots=True)
class RowSlice:
    """Some entries along axis 0 of one row's inputs. A row with more than a batch holds is spread over several."""

    row: Row
    inputs: Mapping[str, Any]
    start: int = 0
    stop: int = 1


class OutputsMustWait(Exception):
    """A run's outputs have no room yet. Waiting inside the work block could block the lane that is waited for."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Batch:
    """Counts a batch's tensors in its window's claim. To an engine, it is the `Caller` of each run."""

    __slots__ = (
        "_claim",
        "_reserved",
        "_sizes",
        "estimate",
        "input_bytes",
        "is_open",
        "slices",
        "tensors",
        "uses_pages",
    )

    def __init__(self, slices: Sequence[RowSlice], claim: Claim, estimate: RunSizes, input_bytes: int) -> None:
        self.slices = slices
        self.estimate = estimate
        self.input_bytes = input_bytes
        self.tensors: dict[str, Any] = {}
        self.is_open = True
        self.uses_pages = False  # The next outputs wait for a later segment, so large ones go outside the heap.
        self._claim = claim
        self._sizes: dict[str, int] = {}  # Of the tensors that it made, and so must release.
        self._reserved = 0  # For tensors that are yet to come.

    def is_wanted(self) -> bool:
        if len(self.slices) == 1:
            return self.is_open and self.slices[0].row.task.is_live
        return self.is_open and any(part.row.task.is_live for part in self.slices)

    def reserve(self, nbytes: int, *, wait: bool = True) -> None:
        """Make sure that `nbytes` are reserved for the tensors that will be stored next."""
        if nbytes > self._reserved:
            self._claim.reserve(nbytes - self._reserved, wait=wait)
            self._reserved = nbytes

    def store(self, names: Sequence[str], tensors: Sequence[Any]) -> None:
        self.drop(names)
        sizes = [size_of(tensor) for tensor in tensors]
        self.reserve(sum(sizes))
        self.tensors.update(zip(names, tensors, strict=True))
        self._sizes.update(zip(names, sizes, strict=True))
        self._reserved -= sum(sizes)

    def drop(self, names: Sequence[str], *, reuse_pages: bool = False) -> None:
        for name in names:
            tensor, nbytes = self.tensors.pop(name, None), self._sizes.pop(name, 0)
            if reuse_pages and nbytes and (pages := pages_of(tensor)):
                self._claim.release_pages(pages)
            elif nbytes:
                self._claim.release(nbytes)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.drop(list(self.tensors))
        self._claim.release(self._reserved)
        self._reserved = 0
        for part in self.slices:
            part.row.task.stop_engine = None

    # The methods of `Caller`.

    def allow(self, nbytes: int) -> None:
        try:
            self.reserve(nbytes, wait=False)
        except Shortage:
            raise OutputsMustWait(nbytes) from None

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        nbytes = sum(map(size_of, arrays))
        pages: dict[int, Pages | None] = {}  # By the index of each array that gets pages of its own.
        for index, array in enumerate(arrays):
            if self.uses_pages and deserves_pages(array):
                try:
                    pages[index] = self._claim.reserve_pages(array.nbytes)
                except Shortage:
                    raise OutputsMustWait(nbytes) from None
                self._reserved += array.nbytes
        self.allow(nbytes)
        return [
            copy_into(pages[index], array) if index in pages else array.copy() for index, array in enumerate(arrays)
        ]

    def on_cancel(self, stop: Callable[[], None]) -> None:
        def stop_if_unwanted() -> None:
            if not self.is_wanted():
                stop()

        for part in self.slices:
            part.row.task.stop_engine = stop_if_unwanted
        stop_if_unwanted()
