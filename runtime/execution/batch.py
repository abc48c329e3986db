"""A batch: the rows that one run of a model serves, and their tensors on the way through its segments."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightrope.nodes.generation.cache import Cache
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.pages import Pages, array_in, deserves_pages, pages_of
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
        "cache",
        "estimate",
        "in_place",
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
        self.cache: Cache | None = None  # It is set for a decoder, and is counted as a value of the row.
        self.in_place: Mapping[int, str] = {}  # The cache's tensors that the next outputs overwrite, by their index.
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
        if self.cache is not None and self.in_place:
            tensors = list(tensors)
            for index, past in self.in_place.items():
                tensors[index] = self.cache.put(past, tensors[index])
        sizes = [0 if index in self.in_place else size_of(tensor) for index, tensor in enumerate(tensors)]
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

    def allocate(self, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype[Any]]) -> list[Array]:
        """Give arrays for a run's outputs, counted but not yet filled, or raise OutputsMustWait."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        pages: dict[int, Pages | None] = {}  # By the index of each array that gets pages of its own.
        for index, nbytes in enumerate(sizes):
            if self.uses_pages and deserves_pages(nbytes):
                try:
                    pages[index] = self._claim.reserve_pages(nbytes)
                except Shortage:
                    raise OutputsMustWait(sum(sizes)) from None
                self._reserved += nbytes
        self.allow(sum(sizes))
        return [
            array_in(pages[index], shape, dtype) if index in pages else np.empty(shape, dtype)
            for index, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]

    # The methods of `Caller`.

    def allow(self, nbytes: int) -> None:
        try:
            self.reserve(nbytes, wait=False)
        except Shortage:
            raise OutputsMustWait(nbytes) from None

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        cache, in_place = self.cache, self.in_place
        if cache is None or not in_place:
            return self._copies_of(arrays)
        # The others come first: if they must wait for room, the segment runs again and needs its past unchanged.
        others = iter(self._copies_of([array for index, array in enumerate(arrays) if index not in in_place]))
        return [
            cache.put(in_place[index], array) if index in in_place else next(others)
            for index, array in enumerate(arrays)
        ]

    def _copies_of(self, arrays: Sequence[Array]) -> list[Array]:
        if not self.uses_pages:
            self.allow(sum(map(size_of, arrays)))
            return [array.copy() for array in arrays]
        copies = self.allocate([array.shape for array in arrays], [array.dtype for array in arrays])
        for copy, array in zip(copies, arrays, strict=True):
            np.copyto(copy, array)
        return copies

    def urgency(self) -> tuple[int, int]:
        task = self.slices[0].row.task
        return task.priority, task.rank[1]

    def on_cancel(self, stop: Callable[[], None]) -> None:
        def stop_if_unwanted() -> None:
            if not self.is_wanted():
                stop()

        for part in self.slices:
            part.row.task.stop_engine = stop_if_unwanted
        stop_if_unwanted()
