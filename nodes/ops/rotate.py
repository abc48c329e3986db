"""The `rotate` op."""

from __future__ import annotations

import math

import numpy as np
from pydantic import FiniteFloat

from tightrope.nodes.base import Contract, Op, expect
from tightrope.nodes.imaging.geometry import COPY_BYTES, WARP_BYTES, cut, shift, warm_warp, warp
from tightrope.nodes.imaging.parameters import Colour, rgb
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Image


class Rotate(Op):
    """Turn an image. Quarter turns are exact; at other angles the image grows to hold the whole picture."""

    degrees: FiniteFloat
    """How far to turn, anticlockwise."""
    fill: Colour = 0
    """The colour of the corners that the picture does not reach."""

    def warm(self) -> None:
        if self.degrees % 90:
            warm_warp()

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        if not self.degrees % 90:
            return Contract(ImageType(given.width, given.height) if self.degrees % 180 else given, COPY_BYTES)
        if not given.height or not given.width:
            return Contract(ImageType())
        return Contract(ImageType(*self._bounds(given.height, given.width)), WARP_BYTES)

    def run(self, image: Image) -> Image:
        height, width, _ = image.pixels.shape
        if not self.degrees % 90:
            return cut(image, 0, 0, width, height, int(self.degrees // 90))
        rows, columns = self._bounds(height, width)
        cos, sin = self._direction()
        turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        to_source = shift(width / 2, height / 2) @ turn @ shift(-columns / 2, -rows / 2)
        return warp(image, rows, columns, to_source, fill=rgb(self.fill))

    def _direction(self) -> tuple[float, float]:
        return math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))

    def _bounds(self, height: int, width: int) -> tuple[int, int]:
        cos, sin = map(abs, self._direction())
        return math.ceil(height * cos + width * sin), math.ceil(width * cos + height * sin)
