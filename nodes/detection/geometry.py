"""Boxes [x1, y1, x2, y2] and quads (four [x, y] corners, clockwise from the top left), many at a time."""

from __future__ import annotations

import numpy as np

from tightrope.schemas.types import ListType, NumberType
from tightrope.schemas.values import Array, Frame

BOX = ListType(NumberType(), 4)
POINT = ListType(NumberType(), 2)
LARGEST_FRACTION = 2  # Fractions pass 1 a little, where an object runs off the picture.


def from_centres(centres: Array, sizes: Array) -> Array:
    """Make boxes from their centres [x, y] and their sizes [width, height]."""
    return np.concatenate((centres - sizes / 2, centres + sizes / 2), axis=1)


def quads_of(boxes: Array) -> Array:
    """Give the four corners of each box."""
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def boxes_of(quads: Array) -> Array:
    """Give the upright box around each quad."""
    return np.concatenate((quads.min(axis=1), quads.max(axis=1)), axis=1)


def on_original(points: Array, frame: Frame | None) -> Array:
    """Give points in the original's pixels, moved onto its edge where they lie outside."""
    return points if frame is None else frame.locate(points).clip(0, (frame.original_width, frame.original_height))


def has_area(boxes: Array) -> Array:
    """Tell for each box whether it has a width and a height. One that holds NaN has not."""
    return np.asarray((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))


def suppress(boxes: Array, classes: Array, iou: float, most: int) -> Array:
    """Keep the first `most` boxes, in order of merit, that overlap no kept one of their class by more than `iou`.

    The work is one pass over the boxes for each one kept; no table of pairs is built.
    """
    x1, y1, x2, y2 = np.ascontiguousarray(boxes.T, np.float64)
    areas = (x2 - x1) * (y2 - y1)
    standing = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < most and standing.any():
        best = int(standing.argmax())
        kept.append(best)
        standing[best] = False
        rivals = np.flatnonzero(standing & (classes == classes[best]))
        width = np.minimum(x2[rivals], x2[best]) - np.maximum(x1[rivals], x1[best])
        height = np.minimum(y2[rivals], y2[best]) - np.maximum(y1[rivals], y1[best])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        standing[rivals] = shared <= iou * (areas[rivals] + areas[best] - shared)
    return np.array(kept, np.intp)
