"""The `resize` op."""

from __future__ import annotations

import math
from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Op, expect
from tightrope.nodes.imaging.parameters import Size, resolve, sides
from tightrope.nodes.imaging.raster import Raster
from tightrope.nodes.imaging.resample import Resampler, Viewport
from tightrope.nodes.ops.center_crop import CenterCrop
from tightrope.nodes.ops.normalize import Normalize
from tightrope.schemas.types import ImageType, Type
from tightrope.schemas.values import Array, Frame, Image

_TARGETS = ("size", "short_side", "height")
_HUGE_PIXELS = 1 << 22
_LIMITS = ("max_side", "max_pixels", "max_scale", "max_width", "multiple")


class Resize(Resampler):
    """Scale an image: to an exact `size`, or keeping its shape. The `max_` limits only ever make the result smaller."""

    size: Size | None = None
    """Stretch to a side, `[height, width]`, or `{like: MODEL}` for the size that a model takes."""
    short_side: PositiveInt | None = None
    """Scale so that the shorter side is this long."""
    height: PositiveInt | None = None
    """Scale to this height."""
    max_side: PositiveInt | None = None
    """The most that the longer side may be."""
    max_pixels: PositiveInt | None = None
    """The most that height times width may be."""
    max_scale: PositiveFloat | None = None
    """The most that the image may be enlarged by, before rounding to `multiple`."""
    max_width: PositiveInt | None = None
    """Squeeze a wider result to this width, keeping its height."""
    multiple: PositiveInt | None = None
    """Round each side to the nearest multiple of this that is inside the limits. With `height`, only the width."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        targets = [name for name in _TARGETS if getattr(self, name)]
        limits = [name for name in _LIMITS if getattr(self, name)]
        if not targets and not limits:
            raise ValueError("needs `size`, `short_side`, `height`, `multiple` or a limit such as `max_side`")
        if len(targets) > 1 or (self.size and limits):
            first, second, *_ = targets + limits
            raise ValueError(f"`{first}` and `{second}` cannot be used together; keep one")
        step = self.multiple or 1
        for name, least in (("max_side", step), ("max_width", step), ("max_pixels", step * step)):
            if (getattr(self, name) or least) < least:
                raise ValueError(f"`{name}` must be at least {least}, since `multiple` is {step}")
        return self

    def bind(self, context: Context) -> Self:
        return self.model_copy(update={"size": resolve(self.size, context)}) if self.size else self

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        if given.height and given.width:
            viewport = self.viewport(given.height, given.width)
            return Contract(ImageType(*viewport.shape), self.resampling_bytes((given.height, given.width), viewport))
        if self.size:
            return Contract(ImageType(*sides(self.size)))
        return Contract(ImageType(None if self.max_side or self.max_pixels or self.max_scale else self.height))

    def run(self, image: Image) -> Image:
        return self.apply(Raster(image.pixels), image.frame)

    def fuse(self, following: Op) -> Op | None:
        if type(self) is Resize and type(following) is CenterCrop and self.is_smooth:
            return _ResizeMiddle(**dict(self), crop=following)
        if type(self) in (Resize, _ResizeMiddle) and type(following) is Normalize and self.antialias:
            return ResizeToTensor(resize=self, normalize=following)
        return None

    def apply(self, source: Raster, frame: Frame) -> Image:
        """Resize pixels that need not be an array yet."""
        viewport = self.viewport(*source.shape)
        return Image(self.resample(source, viewport), viewport.frame(frame))

    def viewport(self, height: int, width: int) -> Viewport:
        """Give what the result shows of an image of this size."""
        return Viewport.whole((height, width), *(sides(self.size) if self.size else self._fit(height, width)))

    def _fit(self, height: int, width: int) -> tuple[int, int]:
        """Give the new height and width, where the image's shape is kept."""
        short, long = sorted((height, width))
        wanted = 1.0
        if self.short_side:
            wanted = self.short_side / short
        elif self.height:
            wanted = self.height / height
        max_side, max_pixels = self.max_side or math.inf, self.max_pixels or math.inf
        scale = min(wanted, max_side / long, math.sqrt(max_pixels / (height * width)), self.max_scale or math.inf)
        if self.short_side and scale == wanted:  # The long side rounds down, as in torchvision.
            height, width = self.short_side * height // short, self.short_side * width // short
        else:
            height, width = round(height * scale), round(width * scale)
        across = self.multiple or 1
        down = 1 if self.height else across
        height = _snap(height, down, max_side)
        width = _snap(width, across, min(max_side, self.max_width or math.inf))
        # Rounding up may have passed the area. The long side is cut, since that changes the shape least.
        if height > width:
            height = _snap(height, down, max_pixels / width)
        width = _snap(width, across, max_pixels / height)
        return _snap(height, down, max_pixels / width), width


def _snap(length: int, step: int, most: float) -> int:
    """Give the nearest positive multiple of `step` that is no more than `most`."""
    return step * max(1, int(min(round(length / step), most / step)))


class _ResizeMiddle(Resize):
    """`resize` then `center_crop`, computing only the pixels that are kept."""

    crop: CenterCrop

    def contract(self, image: Type) -> Contract:
        given = expect(image, ImageType)
        if not given.height or not given.width:
            return self.crop.contract(ImageType())
        whole = ImageType(*super().viewport(given.height, given.width).shape)
        cropped, resized = self.crop.contract(whole), super().contract(given)
        if resized.output != whole:
            return resized
        return Contract(cropped.output, whole.nbytes + resized.scratch_bytes + cropped.scratch_bytes)

    def apply(self, source: Raster, frame: Frame) -> Image:
        image = super().apply(source, frame)
        return image if image.pixels.shape[:2] == sides(self.crop.size) else self.crop.run(image)

    def viewport(self, height: int, width: int) -> Viewport:
        whole = super().viewport(height, width)
        # OpenCV computes a part more slowly and less exactly than the whole, so that is kept for where it saves much.
        if self.antialias or math.prod(whole.shape) > _HUGE_PIXELS:
            return whole.part(*self.crop.box(*whole.shape))
        return whole


class ResizeToTensor(Op):
    """`resize`, perhaps `center_crop`, then `normalize`: each strip of new pixels goes straight into the tensor."""

    resize: Resize
    normalize: Normalize

    def warm(self) -> None:
        self.resize.warm()

    def contract(self, image: Type) -> Contract:
        resized = self.resize.contract(image)
        normalized = self.normalize.contract(resized.output)
        return Contract(normalized.output, resized.scratch_bytes + normalized.scratch_bytes)

    def run(self, image: Image) -> Array:
        return self.apply(Raster(image.pixels), image.frame)

    def apply(self, source: Raster, frame: Frame) -> Array:
        viewport = self.resize.viewport(*source.shape)
        return self.normalize.of_strips(*viewport.shape, self.resize.strips(source, viewport))
