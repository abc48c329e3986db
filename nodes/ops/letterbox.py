"""The `letterbox` op."""

from __future__ import annotations

from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, expect
from tightrope.nodes.imaging.geometry import shift
from tightrope.nodes.imaging.parameters import Colour, Like, Size, resolve, rgb, sides
from tightrope.nodes.imaging.raster import Raster
from tightrope.nodes.imaging.resample import Resampler, Viewport
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Image


class Letterbox(Resampler):
    """Scale an image to fit inside `size`, keeping its shape, and fill the rest."""

    size: Size
    """A side, `[height, width]`, or `{like: MODEL}` for the size that a model takes."""
    fill: Colour = 114
    """The colour around the picture."""
    anchor: Literal["center", "top_left"] = "center"
    """Where the picture lies."""
    multiple: PositiveInt | None = None
    """Fill only until each side is a multiple of this. A model that takes any size then has less to do."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.multiple and not isinstance(self.size, Like) and any(side % self.multiple for side in sides(self.size)):
            raise ValueError(f"`size` must be a multiple of `multiple` ({self.multiple})")
        return self

    def bind(self, context: Context) -> Self:
        return self.model_copy(update={"size": resolve(self.size, context)})

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        if not given.height or not given.width:
            return Contract(ImageType() if self.multiple else ImageType(*sides(self.size)))
        source = given.height, given.width
        viewport = self._viewport(*source)
        return Contract(ImageType(*self._shape(viewport)), self.resampling_bytes(source, viewport))

    def run(self, image: Image) -> Image:
        source = Raster(image.pixels)
        viewport = self._viewport(*source.shape)
        height, width = self._shape(viewport)
        rows, columns = viewport.shape
        top, left = ((height - rows) // 2, (width - columns) // 2) if self.anchor == "center" else (0, 0)
        pixels = np.empty((height, width, 3), np.uint8)
        pixels[:] = np.full((width, 3), rgb(self.fill), np.uint8)  # Whole rows copy far faster than single pixels.
        self.resample(source, viewport, pixels[top : top + rows, left : left + columns])
        return Image(pixels, viewport.frame(image.frame).then(height, width, shift(-left, -top)))

    def _shape(self, viewport: Viewport) -> tuple[int, int]:
        if not self.multiple:
            return sides(self.size)
        rows, columns = viewport.shape
        return rows + -rows % self.multiple, columns + -columns % self.multiple

    def _viewport(self, height: int, width: int) -> Viewport:
        most_rows, most_columns = sides(self.size)
        scale = min(most_rows / height, most_columns / width)
        return Viewport.whole((height, width), max(round(height * scale), 1), max(round(width * scale), 1))
