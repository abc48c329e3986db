"""The `crop` op."""

from __future__ import annotations

import math

import numpy as np
from pydantic import Field

from tightrope.nodes.base import Contract, Op, expect
from tightrope.nodes.imaging.geometry import COPY_BYTES, WARP_BYTES, corners, cut, warm_warp, warp
from tightrope.nodes.imaging.points import coordinates, expect_coordinates
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Array, Frame, Image

_FIELDS = ("quad", "box")
_FORMS = "[x1, y1, x2, y2], a quad of 4 points, or a record with `quad` or `box`"
_TALL = 1.5


class Crop(Op):
    """Cut a box or a quad out of an image.

    `box` is in pixels of the upright original, whatever resizing came between: `[x1, y1, x2, y2]`, four points
    clockwise from the top left, or a record with `quad` or `box`. A box is clipped to the picture, and a quad is
    straightened into a rectangle. One that holds nothing of the picture fails the item.
    """

    margin: float = Field(0, gt=-0.5, le=100)
    """Grow every side by this fraction of the box's width or height."""
    turn_tall: bool = False
    """Turn a crop that is at least 1.5 times as tall as wide a quarter anticlockwise, as text recognisers expect."""

    def warm(self) -> None:
        warm_warp(cubic=True)

    def contract(self, image: Type, box: Type) -> Contract:
        expect(image, ImageType, "image")
        expect_coordinates(box, "box", _FIELDS, _FORMS)
        return Contract(ImageType(), WARP_BYTES)

    def cost(self, image: Image, box: object) -> int:
        points = self._points(box)
        if len(points) == 2:
            left, top, right, bottom = _clip(points, image.frame)
            return ImageType(bottom - top, right - left).nbytes + COPY_BYTES
        return ImageType(*_extent(_find_quad(points, image.frame))).nbytes + WARP_BYTES

    def run(self, image: Image, box: object) -> Image:
        points = self._points(box)
        if len(points) == 2:
            left, top, right, bottom = _clip(points, image.frame)
            return cut(image, left, top, right, bottom, int(self._turns(bottom - top, right - left)))
        quad = _find_quad(points, image.frame)
        height, width = _extent(quad)
        if self._turns(height, width):
            quad, height, width = np.roll(quad, -1, axis=0), width, height
        return warp(
            image, height, width, _from_square(quad) @ np.diag([1 / width, 1 / height, 1]), fill=None, cubic=True
        )

    def _points(self, box: object) -> Array:
        points = coordinates(box, "box", _FIELDS, (2, 4), _FORMS)
        grown: Array = points + 2 * self.margin * (points - points.mean(axis=0))
        return grown

    def _turns(self, height: int, width: int) -> bool:
        return self.turn_tall and height >= _TALL * width


def _clip(box: Array, frame: Frame) -> tuple[int, int, int, int]:
    """Give the whole pixels of the image that a box of the original covers."""
    low, high = box.clip(0, (frame.original_width, frame.original_height))
    if (low < high).all():
        found = frame.find(corners(*low, *high)).clip(0, (frame.width, frame.height))
        (left, top), (right, bottom) = found.min(axis=0).tolist(), found.max(axis=0).tolist()
        if left < right and top < bottom:
            (left, right), (top, bottom) = _whole(left, right), _whole(top, bottom)
            return left, top, right, bottom
    raise _empty("box", box.ravel(), frame)


def _whole(start: float, stop: float) -> tuple[int, int]:
    """Give the nearest whole pixels; a sliver gets the one that it lies in."""
    middle = math.floor((start + stop) / 2)
    return (round(start), round(stop)) if round(start) < round(stop) else (middle, middle + 1)


def _find_quad(points: Array, frame: Frame) -> Array:
    quad = frame.find(points)
    is_inside = (quad.max(axis=0) > 0).all() and (quad.min(axis=0) < (frame.width, frame.height)).all()
    if not is_inside or abs(_bends(quad).sum()) < 1e-6:
        raise _empty("quad", points, frame)
    return quad


def _empty(kind: str, points: Array, frame: Frame) -> InputError:
    size = f"{frame.original_width} wide and {frame.original_height} high"
    return InputError(f"the {kind} {points.round(1).tolist()} is empty or lies off the picture, which is {size}")


def _edges(quad: Array) -> Array:
    edges: Array = quad[[1, 2, 3, 0]] - quad
    return edges


def _bends(quad: Array) -> Array:
    """Say how the outline turns at each corner. The turns add up to four times the area, with one sign if convex."""
    x, y = _edges(quad).T
    bends: Array = x * y[[1, 2, 3, 0]] - y * x[[1, 2, 3, 0]]
    return bends


def _extent(quad: Array) -> tuple[int, int]:
    top, right, bottom, left = np.hypot(*_edges(quad).T).tolist()
    return max(round(max(left, right)), 1), max(round(max(top, bottom)), 1)


def _from_square(quad: Array) -> Array:
    """Give the matrix that takes the unit square's corners to the quad's."""
    bends = _bends(quad)
    if (bends / bends.sum()).min() < 1e-3:  # No view of a rectangle has a dent, so take the nearest parallelogram.
        top, right, bottom, left = _edges(quad)
        across, down = (top - bottom) / 2, (right - left) / 2
        return np.vstack([np.column_stack([across, down, quad.mean(axis=0) - (across + down) / 2]), [0, 0, 1]])
    # In homogeneous coordinates, each corner is weighted by the bend at the corner opposite.
    first, second, _, fourth = np.column_stack([quad, np.ones(4)]) * (bends[[1, 2, 3, 0]] / bends[1])[:, None]
    return np.column_stack([second - first, fourth - first, first])
