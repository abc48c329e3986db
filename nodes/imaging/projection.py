"""Reading a model's maps, such as scores or depths, at the pixels of the upright original, a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tightrope.nodes.imaging.geometry import corners
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array, Frame

TILE_BYTES = 4 * MiB  # The most that working on one tile takes.
_TILE_SIDE = 128


def frame_of_map(height: int, width: int, frame: Frame | None) -> Frame:
    """Give the frame of a map that shows the same view as the model's input. With no input, it is its own original."""
    if frame is None:
        return Frame.of_original(height, width)
    return frame.then(height, width, np.diag([frame.width / width, frame.height / height, 1]))


def covered_box(frame: Frame) -> tuple[int, int, int, int]:
    """Give the left, top, right and bottom of the part of the original that a frame shows."""
    points = frame.locate(corners(0, 0, frame.width, frame.height))
    points = points.round(6).clip(0, (frame.original_width, frame.original_height))
    (left, top), (right, bottom) = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))
    return int(left), int(top), int(right), int(bottom)


class Tile:
    """Some pixels of the original, and where their centres lie in a map.

    `place` is the tile's rows and columns in the box that it is part of. `inside` tells which pixels the map covers.
    """

    def __init__(self, place: tuple[slice, slice], x: Array, y: Array, frame: Frame) -> None:
        """`x` and `y` are [rows, columns], or one row and one column where the map is not turned."""
        self.place = place
        self.inside = ((x >= 0) & (x < frame.width)) & ((y >= 0) & (y < frame.height))
        self._columns, self._rows = _Neighbours(x, frame.width), _Neighbours(y, frame.height)
        self._is_upright = len(x) == 1 and y.shape[1] == 1

    def window(self, maps: Array) -> Array:
        """Give the part of maps [..., height, width] that this tile reads, as a view."""
        return maps[..., self._rows.span, self._columns.span]

    def nearest(self, window: Array) -> Array:
        """Give each pixel the nearest value in one map's window."""
        values: Array = window[self._rows.nearest, self._columns.nearest]
        return values

    def bilinear(self, window: Array) -> Array:
        """Give each pixel a blend of the four values around it in one map's window."""
        rows, columns = self._rows, self._columns
        if self._is_upright:
            across = _blend(window[rows.before[:, 0]], window[rows.after[:, 0]], rows.share)
            return _blend(across[:, columns.before[0]], across[:, columns.after[0]], columns.share)
        upper = _blend(window[rows.before, columns.before], window[rows.before, columns.after], columns.share)
        lower = _blend(window[rows.after, columns.before], window[rows.after, columns.after], columns.share)
        return _blend(upper, lower, rows.share)


class _Neighbours:
    """For positions on one axis of a map, the samples on either side, counted from the start of `span`."""

    def __init__(self, positions: Array, length: int) -> None:
        centred = (positions - 0.5).clip(0, length - 1)
        before = centred.astype(np.intp)
        after = np.minimum(before + 1, length - 1)
        self.span = slice(before.min(), after.max() + 1)
        self.share = (centred - before).astype(np.float32)  # How much of `after` a blend takes.
        self.before, self.after = before - self.span.start, after - self.span.start

    @property
    def nearest(self) -> Array:
        indices: Array = np.where(self.share < 0.5, self.before, self.after)
        return indices


def _blend(first: Array, second: Array, share: Array) -> Array:
    blended: Array = np.subtract(second, first, dtype=np.float32)
    np.multiply(blended, share, out=blended)
    np.add(blended, first, out=blended)
    return blended


def tiles(frame: Frame, box: tuple[int, int, int, int]) -> Iterator[Tile]:
    """Cover a box of the original (left, top, right, bottom) with tiles that read maps of this frame."""
    left, top, right, bottom = box
    matrix = np.linalg.inv(frame.to_original)
    is_upright = not matrix[[0, 1, 2, 2], [1, 0, 0, 1]].any()
    # Where the map is finer than the original, a tile would read a long stretch of it.
    side = max(1, int(_TILE_SIDE / max(1, abs(matrix[0, 0] / matrix[2, 2]) / 8)))
    for row in range(0, bottom - top, side):
        down = np.arange(top + row, min(top + row + side, bottom))[:, None] + 0.5
        for column in range(0, right - left, side):
            across = np.arange(left + column, min(left + column + side, right))[None] + 0.5
            if is_upright:
                x, y, depth = matrix[0, 0] * across + matrix[0, 2], matrix[1, 1] * down + matrix[1, 2], matrix[2, 2]
            else:
                x, y, depth = (by_x * across + by_y * down + offset for by_x, by_y, offset in matrix)
            yield Tile(np.s_[row : row + side, column : column + side], x / depth, y / depth, frame)
