"""The `normalize` op."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
from PIL import Image as pillow
from pydantic import FiniteFloat, model_validator

from tightrope.nodes.base import Contract, Lowered, Op, expect
from tightrope.nodes.imaging.geometry import COPY_BYTES
from tightrope.nodes.imaging.parameters import one_of
from tightrope.nodes.imaging.strips import spans, strip_pixels, strip_rows
from tightrope.nodes.lowering import FLOATS, cast, constant, lines
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.types import Dim, ImageType, TensorType, Type
from tightrope.schemas.values import Array, Image

D = TypeVar("D", int, Dim)
PerChannel = Annotated[
    FiniteFloat | tuple[FiniteFloat, FiniteFloat, FiniteFloat],
    one_of("a number, or a list of one for each of 3 channels"),
]


class Normalize(Op):
    """Make a model's input from an image: `(pixel * scale - mean) / std`, with a leading axis of 1."""

    scale: FiniteFloat = 1 / 255
    """What each pixel, from 0 to 255, is multiplied by first."""
    mean: PerChannel = 0
    """One number, or one for each channel in the order of `channels`."""
    std: PerChannel = 1
    """One number, or one for each channel in the order of `channels`."""
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    """The order of the tensor's channels. `gray` gives one, weighted as Pillow and OpenCV do."""
    layout: Literal["nchw", "nhwc"] = "nchw"
    """Whether the channels come before the height and width, or after."""
    dtype: Literal["float32", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64"] = "float32"
    """The tensor's type. Integer types round and saturate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not np.all(self.std):
            raise ValueError("`std` must not be 0, since pixels are divided by it")
        if self.channels == "gray" and (np.ndim(self.mean) or np.ndim(self.std)):
            raise ValueError("with `channels: gray`, `mean` and `std` are one number each")
        return self

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        height, width = given.height, given.width
        output = TensorType(self.dtype, self._shape(height, width))
        # numpy widens a strip's pixels to indexes, and buffers the result where it is not contiguous.
        strip = strip_pixels(height, width) if height and width else 0
        pixel_bytes = 8 + DTYPES[self.dtype].nbytes
        if self.channels == "gray":
            pixel_bytes += 6  # Pillow's copies.
        return Contract(output, pixel_bytes * strip + COPY_BYTES)

    def run(self, image: Image) -> Array:
        height, width, _ = image.pixels.shape
        strips = ((top, image.pixels[top:bottom]) for top, bottom in spans(0, height, strip_rows(width)))
        return self.of_strips(height, width, strips)

    def of_strips(self, height: int, width: int, strips: Iterable[tuple[int, Array]]) -> Array:
        """Make the tensor from strips of pixels, each given with the number of its first row."""
        tensor = np.empty(self._shape(height, width), self.dtype)
        planes = tensor[0] if self.layout == "nchw" else tensor[0].transpose(2, 0, 1)
        tables = _tables(self)
        for top, strip in strips:
            pixels = self._ordered(strip)
            for channel, table in enumerate(tables[: len(planes)]):
                # The default mode would buffer the result, to be able to report a bad index.
                table.take(pixels[..., channel], out=planes[channel, top : top + len(strip)], mode="clip")
        return tensor

    def _shape(self, height: D, width: D) -> tuple[int | D, ...]:
        count = 1 if self.channels == "gray" else 3
        return (1, count, height, width) if self.layout == "nchw" else (1, height, width, count)

    def _ordered(self, pixels: Array) -> Array:
        if self.channels == "gray":
            return np.asarray(pillow.fromarray(pixels).convert("L"))[..., None]
        return pixels if self.channels == "rgb" else pixels[..., ::-1]

    def lower(self, image: Type) -> Lowered | None:
        if self.dtype not in FLOATS or self.channels == "gray" or not isinstance(image, ImageType):
            return None
        mean, std = (np.broadcast_to(numbers, 3) for numbers in (self.mean, self.std))
        nodes = lines(
            cast("levels", "x"),
            constant("order", [2, 1, 0], "int32"),
            "ordered = Gather<axis = 3>(levels, order)" if self.channels == "bgr" else "ordered = Identity(levels)",
            constant("gain", self.scale / std),
            constant("offset", mean / std),
            "scaled = Mul(ordered, gain)",
            "moved = Sub(scaled, offset)",
            "laid = Transpose<perm = [0, 3, 1, 2]>(moved)" if self.layout == "nchw" else "laid = Identity(moved)",
            cast("y", "laid", self.dtype),
        )
        pixels, output = _Pixels().contract(image).output, self.contract(image).output
        return Lowered({"x": expect(pixels, TensorType)}, {"y": expect(output, TensorType)}, nodes, before=_Pixels())


class _Pixels(Op):
    """Gives an image's bytes as a tensor, for a device to normalize."""

    def contract(self, image: ImageType) -> Contract:
        return Contract(TensorType("uint8", (1, image.height, image.width, 3)))

    def run(self, image: Image) -> Array:
        return image.pixels[None]


@lru_cache(maxsize=64)
def _tables(op: Normalize) -> Array:
    """Give the result for each channel and level, [3, 256]."""
    mean, std = (np.broadcast_to(numbers, 3)[:, None] for numbers in (op.mean, op.std))
    exact: Array = (np.arange(256) * op.scale - mean) / std
    if np.dtype(op.dtype).kind != "f":
        limits = np.iinfo(op.dtype)
        # As a float, int64's largest value would round up past itself.
        exact = np.rint(exact).clip(limits.min, min(limits.max, 2**63 - 1024))
    return exact.astype(op.dtype)
