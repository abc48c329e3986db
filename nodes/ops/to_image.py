"""The `to_image` op."""

from __future__ import annotations

from typing import Literal, Self

import numpy as np
from pydantic import FiniteFloat, model_validator

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.imaging.maps import Layout, as_maps, map_shape
from tightrope.nodes.imaging.projection import TILE_BYTES, frame_of_map, tiles
from tightrope.nodes.imaging.strips import spans
from tightrope.nodes.ops.normalize import PerChannel
from tightrope.nodes.tensors import expect_scores, refuse_nan
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Array, Frame, Image, type_of

_STRIP_PIXELS = 1 << 16
_LEVEL_PARAMETERS = ("scale", "mean", "std")


class ToImage(Op):
    """Make an image from a model's output, undoing `normalize`: `(value * std + mean) / scale`, rounded and clipped.

    It takes three channels, or one for a grey picture. [`--save`](command-line.md) writes an image as a PNG.
    """

    scale: FiniteFloat = 1 / 255
    """What a pixel, from 0 to 255, was multiplied by."""
    mean: PerChannel = 0
    """One number, or one for each channel in the order of `channels`."""
    std: PerChannel = 1
    """One number, or one for each channel in the order of `channels`."""
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    """The order of the tensor's channels. A tensor with one is grey, whatever this says."""
    layout: Layout = "nchw"
    """Whether the channels come before the height and width, or after."""
    stretch: bool = False
    """Make the least value black and the greatest white, in place of `scale`, `mean` and `std`. It suits depths."""
    original: bool = False
    """Give the picture in the upright original's pixels, as a mask is, and not at the tensor's size."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale == 0:
            raise ValueError("`scale` must not be 0, since values are divided by it")
        if self.stretch and any(
            getattr(self, name) != ToImage.model_fields[name].default for name in _LEVEL_PARAMETERS
        ):
            raise ValueError("`stretch` finds the levels itself; leave out `scale`, `mean` and `std`")
        return self

    def contract(self, tensor: Type, frame: Type | None = None) -> Contract:
        given = expect_scores(tensor)
        channels, height, width = map_shape(given, self.layout)
        if channels not in (1, None) and self.channels == "gray":
            raise Mismatch("with `channels: gray` it needs one channel", instead=f"not {given}")
        if channels not in (1, 3, None):
            advice = "check `layout`; for the scores of classes, use `to_mask`"
            raise Mismatch("needs 1 or 3 channels", instead=f"not {given}", advice=advice)
        if channels == 1 and (np.ndim(self.mean) or np.ndim(self.std)):
            raise Mismatch("`mean` and `std` are for 3 channels", instead=f"not {given}")
        return Contract(ImageType() if self.original and frame else ImageType(height, width), TILE_BYTES)

    def cost(self, tensor: Array, frame: Frame | None = None) -> int:
        contract = self.contract(type_of(tensor))
        output = ImageType(frame.original_height, frame.original_width) if self.original and frame else contract.output
        return output.nbytes + contract.scratch_bytes

    def run(self, tensor: Array, frame: Frame | None = None) -> Image:
        self.contract(type_of(tensor))
        refuse_nan(tensor)
        maps = as_maps(tensor, self.layout)
        gains, offsets = self._levels(maps)
        _, height, width = maps.shape
        frame = frame_of_map(height, width, frame)
        if self.original:
            height, width = frame.original_height, frame.original_width
        pixels = np.zeros((height, width, 3), np.uint8)
        ordered = pixels[..., ::-1] if self.channels == "bgr" else pixels
        for channel, values in enumerate(maps):
            target = ordered if len(maps) == 1 else ordered[..., channel : channel + 1]
            gain, offset = gains[channel], offsets[channel]
            if self.original:
                for tile in tiles(frame, (0, 0, width, height)):
                    levels = _rounded(tile.bilinear(tile.window(values)), gain, offset)
                    np.copyto(target[tile.place], levels, where=tile.inside[..., None])
            else:
                for top, bottom in spans(0, height, max(1, _STRIP_PIXELS // width)):
                    target[top:bottom] = _rounded(values[top:bottom], gain, offset)
        return Image(pixels, Frame.of_original(height, width) if self.original else frame)

    def _levels(self, maps: Array) -> tuple[Array, Array]:
        """Give what each of three channels is multiplied by, and what is then added to it."""
        if not self.stretch:
            return np.broadcast_to(self.std, 3) / self.scale, np.broadcast_to(self.mean, 3) / self.scale
        least, most = float(maps.min()), float(maps.max())
        if not np.isfinite([least, most]).all():
            raise InputError("the tensor holds infinity, so it cannot be stretched; check the model's input")
        gain = 255 / (most - least) if most > least else 0
        return np.full(3, gain), np.full(3, -least * gain)


def _rounded(values: Array, gain: float, offset: float) -> Array:
    """Give 8-bit levels [rows, columns, 1]."""
    levels = np.multiply(values, gain, dtype=np.float64)
    levels += offset
    rounded: Array = np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)
    return rounded[..., None]
