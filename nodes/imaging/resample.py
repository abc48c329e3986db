"""Resizing that gives Pillow's or OpenCV's result, without whole-picture temporaries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import PIL
from PIL import Image as pillow
from PIL.Image import Image as Picture
from PIL.Image import Resampling

from tightrope.nodes.base import Op
from tightrope.nodes.imaging.geometry import WARP_BYTES
from tightrope.nodes.imaging.raster import Raster, reading_bytes, to_array
from tightrope.nodes.imaging.strips import spans, strip_pixels, strip_rows
from tightrope.schemas.values import Array, Frame

Filter = Literal["nearest", "bilinear", "bicubic", "area", "lanczos"]


class _Kernel(NamedTuple):
    pillow: Resampling
    opencv: str
    radius: float


_KERNELS = {
    "nearest": _Kernel(Resampling.NEAREST, "INTER_NEAREST", 0.5),
    "area": _Kernel(Resampling.BOX, "INTER_AREA", 0.5),
    "bilinear": _Kernel(Resampling.BILINEAR, "INTER_LINEAR", 1),
    "bicubic": _Kernel(Resampling.BICUBIC, "INTER_CUBIC", 2),
    "lanczos": _Kernel(Resampling.LANCZOS, "INTER_LANCZOS4", 3),
}
_BAND_PIXELS = 1 << 18
_PILLOW_CHOOSES_ORDER = int(PIL.__version__.split(".")[0]) >= 13


class AxisSpan(NamedTuple):
    """One axis of a new image: `length` pixels that cover the source from `start` to `stop`."""

    length: int
    start: float
    stop: float

    @property
    def step(self) -> float:
        return (self.stop - self.start) / self.length

    def part(self, first: int, last: int) -> AxisSpan:
        """Give the same for only the new pixels from `first` up to `last`."""
        if last - first == self.length:
            return self
        return AxisSpan(last - first, self.start + first * self.step, min(self.start + last * self.step, self.stop))

    def reach(self, radius: float, limit: int) -> tuple[int, int]:
        """Give the source pixels that a filter reads."""
        margin = radius * max(self.step, 1)
        return max(math.floor(self.start - margin), 0), min(math.ceil(self.stop + margin), limit)


class Viewport(NamedTuple):
    """A new image, as the part of the source that it shows."""

    rows: AxisSpan
    columns: AxisSpan
    height_first: bool = False  # The order of the two passes matters, since each rounds and clips.

    @classmethod
    def whole(cls, source: tuple[int, int], height: int, width: int) -> Viewport:
        """Show all of a source, of this height and width, at a new size."""
        # Pillow's own rule, so that the result is the one that it would give.
        height_first = _PILLOW_CHOOSES_ORDER and source[0] - height > 2 * max(source[1] - width, 0)
        return cls(AxisSpan(height, 0, source[0]), AxisSpan(width, 0, source[1]), height_first)

    def part(self, left: int, top: int, right: int, bottom: int) -> Viewport:
        """Give the same for only a box of the new image."""
        return Viewport(self.rows.part(top, bottom), self.columns.part(left, right), self.height_first)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.length, self.columns.length

    def frame(self, source: Frame) -> Frame:
        """Give the new image's frame, given the source's."""
        rows, columns = self.rows, self.columns
        return source.then(
            *self.shape, np.array([[columns.step, 0, columns.start], [0, rows.step, rows.start], [0, 0, 1]])
        )


class Resampler(Op):
    """The parameters and the work of every op that changes an image's scale."""

    filter: Filter = "bilinear"
    """How new pixels are made from the old."""
    antialias: bool = True
    """Widen the filter when shrinking, as Pillow does. `false` gives OpenCV's result."""

    @property
    def is_smooth(self) -> bool:
        """Whether a part can be computed alone. With a hard-edged filter, rounding could pick another pixel."""
        return _KERNELS[self.filter].radius >= 1

    def warm(self) -> None:
        # Large enough for OpenCV to start its threads.
        side = 16 if self.antialias else 384
        self.resample(Raster(np.zeros((9, 9, 3), np.uint8)), Viewport.whole((9, 9), side, side))

    def resample(self, source: Raster, viewport: Viewport, out: Array | None = None) -> Array:
        """Make the new pixels. Without `antialias` the source must be an RGB array; unless `is_smooth`, all of it."""
        out = np.empty((*viewport.shape, 3), np.uint8) if out is None else out
        if not self.antialias:
            _resample_plainly(np.asarray(source.stored), viewport, _KERNELS[self.filter], out)
            return out
        for top, strip in self.strips(source, viewport):
            out[top : top + len(strip)] = strip
        return out

    def strips(self, source: Raster, viewport: Viewport) -> Iterator[tuple[int, Array]]:
        """Give the antialiased result a few rows at a time, each with the number of its first."""
        height, width = viewport.shape
        for top, bottom in spans(0, height, self._band_rows(viewport)):
            band = _resample_band(source, viewport.part(0, top, width, bottom), _KERNELS[self.filter])
            for first, last in spans(0, band.height, strip_rows(width)):
                yield top + first, to_array(band.crop((0, first, width, last)))
            del band  # Before the next is made.

    def resampling_bytes(self, source: tuple[int, int], viewport: Viewport) -> int:
        """Give the most that `resample` allocates besides its result."""
        height, width = viewport.shape
        if not self.antialias:  # Tables along each axis, and a few rows for each thread.
            return WARP_BYTES + 64 * (height + sum(source)) + 1024 * width
        radius = _KERNELS[self.filter].radius
        band = min(self._band_rows(viewport), height)
        rows = min(math.ceil(band * viewport.rows.step + 2 * radius * max(viewport.rows.step, 1)) + 2, source[0])
        left, right = viewport.columns.reach(radius, source[1])
        weights = 8 * (2 * radius + 4) * max(rows, band, right - left, width)
        if viewport.height_first:
            between, reading = (4 * (right - left) + 8) * band, reading_bytes(right - left, rows)
        else:
            between, reading = (4 * width + 8) * rows, reading_bytes(rows, max(right - left, width))
        return between + reading + math.ceil(weights) + (4 * width + 8) * band + 13 * strip_pixels(band, width)

    def _band_rows(self, viewport: Viewport) -> int:
        height, width = viewport.shape
        between = viewport.columns.step if viewport.height_first else viewport.rows.step
        # Neighbouring bands read some rows twice; 64 keeps that under a tenth.
        return max(64, int(_BAND_PIXELS / width / max(between, 1))) if self.is_smooth else height


def _resample_plainly(pixels: Array, viewport: Viewport, kernel: _Kernel, out: Array) -> None:
    import cv2

    rows, columns = viewport.rows, viewport.columns
    method = getattr(cv2, kernel.opencv)
    if (rows.start, columns.start, rows.stop, columns.stop) == (0, 0, *pixels.shape[:2]):
        cv2.resize(pixels, viewport.shape[::-1], out, interpolation=method)
        return
    # OpenCV resizes only whole images, but its warp samples a part in the same way.
    top, bottom = rows.reach(kernel.radius + 2, pixels.shape[0])
    left, right = columns.reach(kernel.radius + 2, pixels.shape[1])
    x, y = columns.start - left + (columns.step - 1) / 2, rows.start - top + (rows.step - 1) / 2
    matrix = np.array([[columns.step, 0, x], [0, rows.step, y]])
    flags = method | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(pixels[top:bottom, left:right], matrix, viewport.shape[::-1], out, flags, cv2.BORDER_REPLICATE)


def _resample_band(source: Raster, viewport: Viewport, kernel: _Kernel) -> Picture:
    """Run Pillow's two passes, the first of them a strip at a time."""
    rows, columns, height_first = viewport
    height, width = viewport.shape
    top, bottom = rows.reach(kernel.radius, source.shape[0])
    left, right = columns.reach(kernel.radius, source.shape[1])
    x1, y1, x2, y2 = columns.start - left, rows.start - top, columns.stop - left, rows.stop - top
    between = pillow.new("RGB", (right - left, height) if height_first else (width, bottom - top), None)
    if height_first:
        for first, last in spans(left, right, strip_rows(bottom - top)):
            strip, count = source.read(first, top, last, bottom), last - first
            between.paste(strip.resize((count, height), kernel.pillow, (0, y1, count, y2)), (first - left, 0))
        return between.resize((width, height), kernel.pillow, (x1, 0, x2, height))
    for first, last in spans(top, bottom, strip_rows(max(right - left, width))):
        strip, count = source.read(left, first, right, last), last - first
        between.paste(strip.resize((width, count), kernel.pillow, (x1, 0, x2, count)), (0, first - top))
    return between.resize((width, height), kernel.pillow, (0, y1, width, y2))
