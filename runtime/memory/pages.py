"""Memory for the tensors that wait between segments.

In the heap, the holes between them double a window's size. Fresh pages each time cost a twentieth of a model's speed.
So each large tensor has pages of its own, which the pool keeps for the next one of that size.
"""

from __future__ import annotations

import mmap

import numpy as np

from tightrope.runtime.system.memory import LINUX
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Array

_LARGE_BYTES = 128 * KiB


class Pages(mmap.mmap):
    """Anonymous memory outside the heap, for one tensor at a time."""


def deserves_pages(array: Array) -> bool:
    """Say whether the array is large enough to get pages of its own."""
    return LINUX and array.nbytes >= _LARGE_BYTES


def pages_of(tensor: object) -> Pages | None:
    """Give the pages that `copy_into` put this tensor in, if it did."""
    return tensor.base if isinstance(tensor, np.ndarray) and isinstance(tensor.base, Pages) else None


def copy_into(pages: Pages | None, array: Array) -> Array:
    """Give a copy of the array in these pages, or in new ones."""
    pages = pages or Pages(-1, array.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    copy: Array = np.ndarray(array.shape, array.dtype, pages)
    np.copyto(copy, array)
    return copy
