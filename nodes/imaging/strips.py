"""Work on a few rows at a time, so that temporaries stay small whatever the picture's size."""

from __future__ import annotations

from collections.abc import Iterator

_STRIP_PIXELS = 1 << 16
_FEWEST_ROWS = 32  # Each strip has a set-up cost that grows with its width.


def strip_rows(width: int) -> int:
    return max(_FEWEST_ROWS, _STRIP_PIXELS // width)


def strip_pixels(height: int, width: int) -> int:
    return min(height, strip_rows(width)) * width


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
