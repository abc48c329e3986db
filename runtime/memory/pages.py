"""Memory for the tensors that wait between segments.

In the heap, the holes between them double a window's size. Fresh pages each time cost a twentieth of a model's speed.
So each large tensor has pages of its own, which the pool keeps for the next one of that size.
"""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from tightrope.runtime.system.memory import LINUX
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Array

_LARGE_BYTES = 128 * KiB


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
    pages = pages or Pages(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return np.ndarray(shape, dtype, pages)
