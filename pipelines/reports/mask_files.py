"""Masks on their way to being drawn. They wait in a file, where they take none of the budget."""

from __future__ import annotations

from typing import IO, NamedTuple

import numpy as np
from PIL import Image as pillow
from PIL import ImageColor

from tightrope.nodes.imaging.png import class_colour
from tightrope.nodes.imaging.strips import spans
from tightrope.schemas.values import Array, Frame, Mask

_OPACITY = 128
_ROWS_AT_ONCE = 16
_PALETTE = [(*class_colour(index), _OPACITY if index else 0) for index in range(256)]


class StoredMask(NamedTuple):
    """Where a mask's region is in a file, and in the original. `colour` is for the mask of one object."""

    offset: int
    dtype: str
    top: int
    left: int
    height: int
    width: int
    colour: str


def store(mask: Mask, colour: str, file: IO[bytes]) -> StoredMask:
    """Append a mask's region to a file."""
    height, width = mask.region.shape
    stored = StoredMask(file.tell(), mask.region.dtype.str, mask.top, mask.left, height, width, colour)
    file.write(np.ascontiguousarray(mask.region).data)
    return stored


def tint(picture: pillow.Image, frame: Frame, mask: StoredMask, file: IO[bytes]) -> None:
    """Colour a mask's pixels in a picture, which shows the whole original at some scale."""
    rows = _nearest(frame.height, frame.original_height) - mask.top
    columns = _nearest(frame.width, frame.original_width) - mask.left
    top, bottom = np.searchsorted(rows, (0, mask.height)).tolist()
    left, right = np.searchsorted(columns, (0, mask.width)).tolist()
    dtype = np.dtype(mask.dtype)
    is_object = dtype.kind == "b"
    palette = np.array([(0, 0, 0, 0), (*ImageColor.getrgb(mask.colour), _OPACITY)] if is_object else _PALETTE, np.uint8)
    for start, stop in spans(top, bottom, _ROWS_AT_ONCE):
        classes = np.empty((stop - start, right - left), np.int32)
        for target, row in zip(classes, rows[start:stop].tolist(), strict=True):
            file.seek(mask.offset + row * mask.width * dtype.itemsize)
            target[:] = np.frombuffer(file.read(mask.width * dtype.itemsize), dtype)[columns[left:right]]
        # Classes past the palette's end start again at its second colour, since the first is clear.
        overlay = pillow.fromarray(palette[np.where(classes > 0, (classes - 1) % 255 + 1, 0)])
        picture.paste(overlay, (left, start), overlay)


def _nearest(length: int, original_length: int) -> Array:
    """For each pixel along a side of the picture, give the original's pixel under its centre."""
    return ((np.arange(length) + 0.5) * original_length / length).astype(np.intp)
