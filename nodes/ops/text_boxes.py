"""The `text_boxes` op."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.detection.geometry import BOX, POINT, boxes_of, has_area, on_original
from tightrope.nodes.tensors import NUMPY_BYTES, best_first, expect_tensor, last_axes
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TYPICAL_SIDE, ListType, NumberType, RecordType, Type
from tightrope.schemas.values import Array, Frame, Record, type_of

_LINE = RecordType({"quad": ListType(POINT, 4), "box": BOX, "score": NumberType()})
_WANTED = "a probability map [1, 1, height, width]"
_SPARE_REGIONS = 1000  # Scored beyond `max`. Only noise has more, and its smallest are left out.
_SCRATCH_PER_PIXEL = 24
_SCRATCH_PER_REGION = 1024
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])

_Probability = Annotated[float, Field(ge=0, le=1)]


class TextBoxes(Op):
    """The lines of text in a DB detector's probability map, as `[{quad, box, score}]`, in reading order.

    `quad` is four [x, y] corners, clockwise from the top left, and `box` is the upright box around them. Both are in
    the upright original's pixels, clipped to it.
    """

    threshold: _Probability = 0.3
    """A pixel above this is text."""
    min_score: _Probability = 0.5
    """Drop a line whose mean probability is lower."""
    min_side: NonNegativeFloat = 3
    """Drop a line that is thinner than this, in the map's pixels."""
    grow: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.6
    """The detector marks only a line's core, so each edge moves out by `grow * area / perimeter`."""
    row_gap: NonNegativeFloat = 10
    """A line that starts this many of the original's pixels below the one before begins a new row."""
    max: PositiveInt = 1000
    """How many to give, at most. Those that score highest stay."""

    def warm(self) -> None:
        self.run(np.pad(np.ones((8, 8), np.float32), 4))

    def contract(self, probabilities: Type, frame: Type | None = None) -> Contract:
        height, width = last_axes(expect_tensor(probabilities), 2, _WANTED)
        pixels = (height or TYPICAL_SIDE) * (width or TYPICAL_SIDE)
        scratch = NUMPY_BYTES + _SCRATCH_PER_PIXEL * pixels + _SCRATCH_PER_REGION * self._most_scored
        return Contract(ListType(_LINE, self.max), scratch)

    def run(self, probabilities: Array, frame: Frame | None = None) -> list[Record]:
        self.contract(type_of(probabilities))
        chances = np.asarray(probabilities.reshape(probabilities.shape[-2:]), np.float32)
        if np.isnan(chances.max(initial=0)):
            raise InputError("the probability map holds NaN; check the model's input")
        is_text = chances > self.threshold
        if not is_text.any():
            return []
        rectangles = _rectangles(is_text, self._most_scored)
        rectangles = rectangles[rectangles[:, 2:4].min(axis=1) >= self.min_side]
        scores = np.array([_mean_inside(chances, quad) for quad in _quads(rectangles, grow=0)])

        height, width = chances.shape
        frame = frame or Frame.of_original(height, width)
        quads = on_original(_quads(rectangles, self.grow) * (frame.width / width, frame.height / height), frame)
        boxes = boxes_of(quads)
        kept = np.flatnonzero((scores >= self.min_score) & has_area(boxes))
        kept = kept[best_first(scores[kept], self.max)]
        kept = kept[_reading_order(quads[kept, 0], self.row_gap)]
        return [
            Record(quad=quad, box=box, score=score)
            for quad, box, score in zip(quads[kept].tolist(), boxes[kept].tolist(), scores[kept].tolist(), strict=True)
        ]

    @property
    def _most_scored(self) -> int:
        return self.max + _SPARE_REGIONS


def _rectangles(is_text: Array, most: int) -> Array:
    """Give the smallest rectangles around the `most` largest regions: centre x, y, width, height, angle in degrees."""
    import cv2

    points, counts = _corner_pixels(is_text)
    ends = np.cumsum(counts)
    starts = ends - counts
    extents = np.maximum.reduceat(points, starts) - np.minimum.reduceat(points, starts)
    largest = best_first(extents.prod(axis=1, dtype=np.float32), most)
    fitted = (cv2.minAreaRect(points[starts[region] : ends[region]]) for region in largest)
    return np.array([(*centre, *size, angle) for centre, size, angle in fitted])


def _corner_pixels(is_text: Array) -> tuple[Array, Array]:
    """Give the [x, y] of each pixel that may be a corner of its region, region by region, and how many each region has.

    `cv2.findContours` would be shorter, but on a striped or speckled map it takes up to 160 bytes a pixel.
    """
    import cv2

    # Growing by a pixel right and down joins near regions, and makes indexes measure from pixels' corners.
    grown: Array = cv2.dilate(is_text.view(np.uint8), np.ones((2, 2), np.uint8))
    corners = grown.copy()
    corners[:, 1:-1] &= ~(grown[:, :-2] & grown[:, 2:])
    corners[1:-1] &= ~(grown[:-2] & grown[2:])
    places = np.flatnonzero(corners.view(bool)).astype(np.int32)
    regions = cv2.connectedComponents(grown)[1].ravel()[places]
    places = places[np.argsort(regions, kind="stable")]
    return np.stack(np.divmod(places, grown.shape[1])[::-1], axis=1), np.bincount(regions)[1:]


def _quads(rectangles: Array, grow: float) -> Array:
    centres, sizes, degrees = rectangles[:, :2], rectangles[:, 2:4], rectangles[:, 4]
    # Whichever side OpenCV calls the width, the top edge is the one nearest to level.
    quarters = np.rint(degrees / 90)
    sizes = np.where(quarters[:, None] % 2, sizes[:, ::-1], sizes)
    angles = np.radians(degrees - 90 * quarters)
    margins = grow * sizes.prod(axis=1, keepdims=True) / (2 * sizes.sum(axis=1, keepdims=True))
    turns = np.stack((np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)), axis=1).reshape(-1, 2, 2)
    return np.asarray(centres[:, None] + (_CORNERS * (sizes / 2 + margins)[:, None]) @ turns)


def _mean_inside(chances: Array, quad: Array) -> float:
    import cv2

    corners = np.rint(quad).astype(np.int32)
    (left, top), (right, bottom) = corners.min(axis=0).clip(0), corners.max(axis=0) + 1
    patch = chances[top:bottom, left:right]
    inside = np.zeros(patch.shape, np.uint8)
    cv2.fillConvexPoly(inside, corners - (left, top), (1,))
    return float(cv2.mean(patch, inside)[0])


def _reading_order(starts: Array, row_gap: float) -> Array:
    downwards = np.argsort(starts[:, 1], kind="stable")
    x, y = starts[downwards].T
    rows = np.cumsum(np.diff(y, prepend=y[:1]) >= row_gap)
    return downwards[np.lexsort((x, rows))]
