"""The `pad` op."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.imaging.geometry import COPY_BYTES, shift
from tightrope.nodes.imaging.parameters import COLOUR_FORMS, AnyColour, Sides, one_of, rgb, sides
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, Dim, ImageType, Shape, TensorType, Type
from tightrope.schemas.values import Array, Image, type_of


class Pad(Op):
    """Grow an image or a tensor by adding a border. What is already large enough stays as it is.

    A tensor's height and width are its last two axes, unless `layout` says otherwise. One with fewer than three axes
    has only a width.
    """

    size: Sides | None = None
    """The least height and width: one number for both, or `[height, width]`."""
    height: PositiveInt | None = None
    """The least height."""
    width: PositiveInt | None = None
    """The least width."""
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None
    """Pad to the smallest of these widths that fits, so that a model sees few shapes. A wider value is an error."""
    multiple: Sides | None = None
    """Round the height and width up to a multiple of this; `[1, 32]` rounds only the width."""
    fill: Annotated[AnyColour | float, one_of(f"a number, or for an image {COLOUR_FORMS}")] = 0
    """The border's value: a number, or for an image a colour."""
    anchor: Literal["center", "top_left"] = "top_left"
    """Where the content lies."""
    layout: Literal["nchw", "nhwc"] = "nchw"
    """`nhwc` for a tensor whose last axis is its channels."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.size or self.height or self.width or self.widths or self.multiple):
            raise ValueError("needs `size`, `height`, `width`, `widths` or `multiple`")
        if self.size and (self.height or self.width):
            raise ValueError("`size` sets both `height` and `width`; give it or them")
        if self.widths and (self.size or self.width or sides(self.multiple or 1)[1] > 1):
            raise ValueError("`widths` decides the width alone; leave out `size`, `width` and `multiple`")
        return self

    def contract(self, value: Type) -> Contract:
        if isinstance(value, ImageType):
            self._colour()
            return Contract(ImageType(self._height(value.height), self._width(value.width)), COPY_BYTES)
        if isinstance(value, TensorType):
            self._number(value.dtype or "float64")
            return Contract(
                TensorType(value.dtype, None if value.shape is None else self._shape(value.shape)), COPY_BYTES
            )
        if value == UNKNOWN:
            return Contract(UNKNOWN)
        raise Mismatch("needs a decoded image or a tensor")

    def run(self, value: Image | Array) -> Image | Array:
        try:
            padded: Any = self.contract(type_of(value)).output
        except Mismatch as error:
            raise InputError(f"pad {error}") from None
        if not isinstance(value, Image):
            return self._place(value, padded.shape, self._number(value.dtype.name))[0]
        row = np.full((padded.width, 3), self._colour(), np.uint8)  # Whole rows copy far faster than single pixels.
        pixels, (top, left, _) = self._place(value.pixels, (padded.height, padded.width, 3), row)
        return Image(pixels, value.frame.then(padded.height, padded.width, shift(-left, -top)))

    def _place(self, content: Array, shape: tuple[int, ...], fill: Array | float) -> tuple[Array, list[int]]:
        starts = [0] * len(shape)
        if self.anchor == "center":
            starts = [(new - old) // 2 for new, old in zip(shape, content.shape, strict=True)]
        padded = np.full(shape, fill, content.dtype)
        padded[tuple(slice(start, start + old) for start, old in zip(starts, content.shape, strict=True))] = content
        return padded, starts

    def _shape(self, shape: Shape) -> Shape:
        across = len(shape) - (2 if self.layout == "nhwc" else 1)
        if across < 0:
            raise Mismatch("needs a tensor with more axes")
        padded = list(shape)
        padded[across] = self._width(shape[across])
        if len(shape) >= 3:
            padded[across - 1] = self._height(shape[across - 1])
        return tuple(padded)

    def _height(self, height: Dim) -> Dim:
        return _grow(height, sides(self.size or self.height or 0)[0], sides(self.multiple or 1)[0])

    def _width(self, width: Dim) -> Dim:
        if not self.widths:
            return _grow(width, sides(self.size or self.width or 0)[1], sides(self.multiple or 1)[1])
        if width is None:
            return self.widths[0] if len(self.widths) == 1 else None
        if width > (widest := max(self.widths)):
            raise Mismatch(
                f"needs a width of at most {widest}",
                instead=f"not {width}",
                advice="add to `widths`, or resize with `max_width`",
            )
        return min(allowed for allowed in self.widths if allowed >= width)

    def _colour(self) -> tuple[int, int, int]:
        if isinstance(self.fill, float):
            raise Mismatch(f"needs a tensor, since `fill: {self.fill:g}` is not a colour")
        return rgb(self.fill)

    def _number(self, dtype: str) -> float:
        if not isinstance(self.fill, int | float):
            raise Mismatch("needs an image, since `fill` is a colour")
        if dtype.startswith(("int", "uint")):
            limits = np.iinfo(dtype)
            if not limits.min <= self.fill <= limits.max or self.fill % 1:
                raise Mismatch(f"needs a tensor whose type can hold `fill: {self.fill:g}`")
        return self.fill


def _grow(length: Dim, least: int, multiple: int) -> Dim:
    return None if length is None else math.ceil(max(length, least) / multiple) * multiple
