"""Work on a few rows at a time, so that temporaries stay small whatever the picture's size."""

from __future__ import annotations

from collections.abc import Iterator

_STRIP_PIXELS = 1 << 16
_FEWEST_ROWS = 32  # Each strip has a set-up cost that grows with its width.


def strip_rows(width: int) -> int:
    """Give the number of rows in a strip of this width."""
    return max(_FEWEST_ROWS, _STRIP_PIXELS // width)


def strip_pixels(height: int, width: int) -> int:
    """Give the number of pixels in the largest strip of an area of this size."""
    return min(height, strip_rows(width)) * width


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    """Divide a range into pieces of at most `step`, each as its start and its stop."""
    return ((first, min(first + step, stop)) for first in range(start, stop, step))
