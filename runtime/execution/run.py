"""The tensors of one row, or one batch, on their way through a model's segments, and what is paid for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tightrope.runtime.execution.batching import Part
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.pages import Pages, copy_into, deserves_pages, pages_of
from tightrope.schemas.values import Array, size_of


class OutputsMustWait(Exception):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Run:
    """The backend sees it as its caller."""

    __slots__ = ("_claim", "_paid", "fed_bytes", "is_live", "parts", "sizes", "tensors", "wants_pages")

    def __init__(self, parts: Sequence[Part], claim: Claim, fed_bytes: int) -> None:
        self.wants_pages = False
        self.parts = parts
        self.fed_bytes = fed_bytes
        self.is_live = True
        self.tensors: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}  # Of the tensors that this run pays for.
        self._claim = claim
        self._paid = 0  # For outputs that are yet to come.

    def is_wanted(self) -> bool:
        return self.is_live and any(part.row.task.is_live for part in self.parts)

    def pay(self, nbytes: int, *, wait: bool = True) -> None:
        if nbytes > self._paid:
            self._claim.reserve(nbytes - self._paid, wait=wait)
            self._paid = nbytes

    def allow(self, nbytes: int) -> None:
        try:
            self.pay(nbytes, wait=False)  # Waiting here, inside the work block, could stall the lane waited for.
        except Shortage:
            raise OutputsMustWait(nbytes) from None

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        large = [each for each in arrays if deserves_pages(each)] if self.wants_pages else []
        pages: dict[int, Pages | None] = {}
        try:
            for each in large:
                pages[id(each)] = self._claim.reserve_pages(each.nbytes)
                self._paid += each.nbytes
        except Shortage:
            raise OutputsMustWait(sum(each.nbytes for each in arrays)) from None
        self.allow(sum(each.nbytes for each in arrays))
        return [copy_into(pages[id(each)], each) if id(each) in pages else each.copy() for each in arrays]

    def on_cancel(self, stop: Callable[[], None]) -> None:
        def stop_if_unwanted() -> None:
            if not self.is_wanted():
                stop()

        for part in self.parts:
            part.row.task.stop = stop_if_unwanted
        stop_if_unwanted()

    def store(self, names: Sequence[str], tensors: Sequence[Any]) -> None:
        self.drop(names)
        self.pay(sum(sizes := [size_of(each) for each in tensors]))
        self.tensors.update(zip(names, tensors, strict=True))
        self.sizes.update(zip(names, sizes, strict=True))
        self._paid -= sum(sizes)

    def drop(self, names: Sequence[str], *, recycle: bool = False) -> None:
        for name in names:
            tensor, nbytes = self.tensors.pop(name, None), self.sizes.pop(name, 0)
            if recycle and nbytes and (pages := pages_of(tensor)):
                self._claim.release_pages(pages)
            else:
                self._claim.release(nbytes)

    def close(self) -> None:
        self.is_live = False
        self.drop(list(self.tensors))
        self._claim.release(self._paid)
        self._paid = 0
        for part in self.parts:
            part.row.task.stop = None
