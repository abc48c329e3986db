"""The `decode` op."""

from __future__ import annotations

import io
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image as pillow
from PIL import ImageCms
from pydantic import PositiveInt

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.imaging import colours, formats
from tightrope.nodes.imaging.parameters import COLOUR_FORMS, AnyColour, one_of, rgb
from tightrope.nodes.imaging.photo import Photo, blaming, open_file, open_photo
from tightrope.nodes.imaging.raster import REVERSED_X, REVERSED_Y, Raster, reading_bytes
from tightrope.nodes.imaging.resample import AxisSpan, Resampler, Viewport
from tightrope.nodes.ops.resize import Resize, ResizeToTensor
from tightrope.schemas.types import UNKNOWN, ImageType, PhotoType, Type
from tightrope.schemas.values import Array, Frame, Image

_SHRINK = Resampler.model_construct(filter="bicubic")

_log = logging.getLogger("tightrope")


class Decode(Op):
    """Turn an image input into upright 8-bit sRGB pixels. An image that is already decoded passes through.

    It reads JPEG, PNG, WebP, TIFF, GIF, BMP, PNM and AVIF, and HEIC with the `heic` extra, up to 300 megapixels.
    Of an animation or a file with several pages it takes the first, and logs a warning that names the file. A camera's
    RAW file is refused, since only its preview could be read.
    """

    max_side: PositiveInt | None = None
    """Shrink a larger image to this long side. A JPEG is reduced while it is decoded, which saves most memory."""
    background: Annotated[Literal["contrast"] | AnyColour, one_of(f"contrast, {COLOUR_FORMS}")] = "white"
    """The colour under transparent pixels. `contrast` is white or black, whichever is further from the visible ones."""
    profile: bool = True
    """Convert to sRGB from the colour space that the file states: an ICC profile, `nclx` or `cICP` numbers, or Adobe
    RGB in EXIF. High dynamic range (PQ and HLG) is tone-mapped. `false` gives the values as they are stored."""

    def warm(self) -> None:
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        for name in ("JPEG", "PNG"):
            file, exif = io.BytesIO(), pillow.Exif()
            exif[0x0112] = 6  # With an orientation, so that the EXIF reader is loaded too.
            pillow.new("RGB", (32, 32)).save(file, name, exif=exif, icc_profile=profile)
            self.model_copy(update={"max_side": 12}).run(open_photo(file.getvalue()))

    def contract(self, image: Type) -> Contract:
        photo = _as_photo(image)
        if not photo.height or not photo.width:
            return Contract(ImageType())
        shape = self.shape(photo.height, photo.width)
        reduction = _reduction(photo, shape)
        decoding = formats.decoder_bytes(photo, photo.height, photo.width, reduction)
        if shape == (photo.height, photo.width):
            return Contract(ImageType(*shape), decoding + reading_bytes(*shape))
        source = math.ceil(photo.height / reduction), math.ceil(photo.width / reduction)
        viewport = Viewport(AxisSpan(shape[0], 0, source[0]), AxisSpan(shape[1], 0, source[1]))
        return Contract(ImageType(*shape), decoding + _SHRINK.resampling_bytes(source, viewport))

    def run(self, image: Photo | Image) -> Image:
        frame = _frame_of(image)
        shape = self.shape(frame.height, frame.width)
        if shape == (frame.height, frame.width):
            return image if isinstance(image, Image) else Image(self.load(image).pixels(), frame)
        reduction = _reduction(_as_photo(image.type), shape)
        orientation = image.orientation if isinstance(image, Photo) else 1
        viewport = Viewport(
            _covered(shape[0], frame.height / reduction, orientation in REVERSED_Y),
            _covered(shape[1], frame.width / reduction, orientation in REVERSED_X),
        )
        pixels = _SHRINK.resample(self.load(image, reduction), viewport)
        return Image(pixels, Viewport.whole((frame.height, frame.width), *shape).frame(frame))

    def fuse(self, following: Op) -> Op | None:
        if type(self) is Decode and isinstance(following, Resize) and following.antialias:
            return _DecodeResized(decode=self, resize=following)
        return None

    def shape(self, height: int, width: int) -> tuple[int, int]:
        """Give the height and width that a photo of this size is decoded to."""
        scale = min(self.max_side / max(height, width), 1) if self.max_side else 1
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def load(self, image: Photo | Image, reduction: int = 1) -> Raster:
        """Run the decoder. Turning and converting its pixels is left until they are read."""
        if isinstance(image, Image):
            return Raster(image.pixels)
        with blaming(image.name):
            if isinstance(image.source, Path | bytes):
                with open_file(image.source) as file:
                    decoded = formats.load(file, image.type, reduction)
            elif isinstance(image.source, np.ndarray):
                decoded = formats.Decoded(image.source, image.type.mode)
            else:
                decoded = formats.load_picture(image.source)
            colour_space = decoded.colour_space if self.profile else None
            conversion = colours.conversion_from(colour_space, decoded.mode, image.name)
        if decoded.part:
            _log.warning("%s has more than one %s, and only the first is read", image.name, decoded.part)
        raster = Raster(decoded.pixels, image.orientation, conversion=conversion, deep_levels=decoded.deep_levels)
        background = raster.contrasting() if self.background == "contrast" else rgb(self.background)
        return replace(raster, background=background)


def _as_photo(given: Type) -> PhotoType:
    if isinstance(given, PhotoType):
        return given
    if isinstance(given, ImageType):
        return PhotoType(given.height, given.width, "PIXELS")
    if given == UNKNOWN:
        return PhotoType()
    raise Mismatch("needs an `image` input")


def _frame_of(image: Photo | Image) -> Frame:
    if isinstance(image, Image):
        return image.frame
    return Frame.of_original(image.type.height or 0, image.type.width or 0)


def _reduction(photo: PhotoType, shape: tuple[int, int]) -> int:
    """Say how many times smaller the decoder itself can make the photo, and still give at least `shape`."""
    if photo.format != "JPEG" or not photo.height or not photo.width:
        return 1
    room = min(photo.height // shape[0], photo.width // shape[1])
    return next(factor for factor in (8, 4, 2, 1) if factor <= room)


def _covered(length: int, extent: float, is_reversed: bool) -> AxisSpan:
    """A reduced JPEG's last stored pixel is only partly picture, and turning it upright may put that one first."""
    return (
        AxisSpan(length, math.ceil(extent) - extent, math.ceil(extent)) if is_reversed else AxisSpan(length, 0, extent)
    )


class _DecodeResized(Op):
    """`decode` then `resize`, straight from the decoder's pixels, with no full-size array between."""

    decode: Decode
    resize: Resize | ResizeToTensor

    def warm(self) -> None:
        self.decode.warm()
        self.resize.warm()

    def contract(self, image: Type) -> Contract:
        photo, decoded = _as_photo(image), self.decode.contract(image)
        resized = self.resize.contract(decoded.output)
        if not photo.height or not photo.width:
            return resized
        if self._shrinks_first(photo.height, photo.width):
            first = decoded.output.nbytes + decoded.scratch_bytes
        else:
            first = formats.decoder_bytes(photo, photo.height, photo.width)
        return Contract(resized.output, first + resized.scratch_bytes)

    def run(self, image: Photo | Image) -> Image | Array:
        frame = _frame_of(image)
        if self._shrinks_first(frame.height, frame.width):
            return self.resize.run(self.decode.run(image))
        return self.resize.apply(self.decode.load(image), frame)

    def fuse(self, following: Op) -> Op | None:
        resize = self.resize.fuse(following)
        return self.model_copy(update={"resize": resize}) if resize else None

    def _shrinks_first(self, height: int, width: int) -> bool:
        return self.decode.shape(height, width) != (height, width)
