"""Memory for the tensors that wait between segments.

In the heap, the holes between them double a window's size. Fresh pages each time cost a twentieth of a model's speed.
So each large tensor has pages of its own, which the pool keeps for the next one of that size.
"""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from tightrope.runtime.system.memory import LINUX
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_LARGE_BYTES = 128 * KiB
_HUGE_PAGE_BYTES = 2 * MiB
_MADV_POPULATE_WRITE = 23  # From Linux 5.14. Python has no name for it.


class Pages(mmap.mmap):
    """Anonymous memory outside the heap, for one tensor at a time."""


def deserves_pages(nbytes: int) -> bool:
    """Say whether an array of this size gets pages of its own."""
    return LINUX and nbytes >= _LARGE_BYTES


def pages_of(tensor: object) -> Pages | None:
    """Give the pages that `array_in` put this tensor in, if it did."""
    return tensor.base if isinstance(tensor, np.ndarray) and isinstance(tensor.base, Pages) else None


def array_in(pages: Pages | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Give an array that is yet to be filled, in these pages or in new ones."""
    return np.ndarray(shape, dtype, pages or _new_pages(math.prod(shape) * dtype.itemsize))


def _new_pages(nbytes: int) -> Pages:
    """Give pages that are resident already, which is quicker than one fault for each."""
    if nbytes < _HUGE_PAGE_BYTES:
        return Pages(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    pages = Pages(-1, nbytes, flags=mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):  # The whole is filled, so huge pages waste nothing.
        with suppress(OSError):  # A kernel may lack either, and then the pages come as they are touched.
            pages.madvise(advice)
    return pages
