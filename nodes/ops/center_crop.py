"""The `center_crop` op."""

from __future__ import annotations

from typing import Self

from tightrope.nodes.base import Context, Contract, Mismatch, Op, expect
from tightrope.nodes.imaging.geometry import COPY_BYTES, cut
from tightrope.nodes.imaging.parameters import Size, resolve, sides
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Image


class CenterCrop(Op):
    """Keep the middle of an image."""

    size: Size
    """A side, `[height, width]`, or `{like: MODEL}` for the size that a model takes."""

    def bind(self, context: Context) -> Self:
        return self.model_copy(update={"size": resolve(self.size, context)})

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        if given.height and given.width:
            try:
                self.box(given.height, given.width)
            except InputError as error:
                raise Mismatch(str(error)) from None
        return Contract(ImageType(*sides(self.size)), COPY_BYTES)

    def run(self, image: Image) -> Image:
        return cut(image, *self.box(*image.pixels.shape[:2]))

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Give the left, top, right and bottom of what is kept."""
        rows, columns = sides(self.size)
        if rows > height or columns > width:
            raise InputError(f"cannot cut {rows}x{columns} from a {height}x{width} image; resize it first")
        # Halves round to even, as in torchvision, with which most classifiers were scored.
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        return left, top, left + columns, top + rows
