"""The `image` input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pydantic import PositiveInt

from tightrope.nodes.imaging import video
from tightrope.nodes.imaging.photo import Photo, open_photo
from tightrope.nodes.input_kind import Excerpt, InputKind
from tightrope.schemas.types import UNKNOWN, ImageType, PhotoType, Type

_ORDINARY_PHOTO = PhotoType(1080, 1920)


class ImageInput(InputKind):
    """A picture: a path, a file's bytes, a PIL image or an RGB array. Only its header is read until `decode`."""

    max_pixels: PositiveInt | None = None
    """Plan for images this large, and refuse larger ones."""

    suffixes = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".gif", ".bmp"),
        *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
    )
    recording_noun = "videos"

    def declared_type(self) -> Type:
        return PhotoType()

    def example_type(self) -> Type:
        if self.max_pixels is None:
            return _ORDINARY_PHOTO
        height = max(1, math.isqrt(self.max_pixels * 3 // 4))
        return PhotoType(height, math.ceil(self.max_pixels / height))

    def accepts(self, given: Type) -> bool:
        return given == UNKNOWN or isinstance(given, PhotoType | ImageType)

    def describe(self) -> str:
        return "an image"

    def cost(self, given: Any) -> int:
        return PhotoType().nbytes

    def run(self, given: Any) -> Photo:
        return open_photo(given, self.max_pixels)

    def advice_for_large(self, header: Type) -> str:
        if not isinstance(header, PhotoType):
            return ""
        if header.format == "PIXELS" or (header.format == "JPEG" and not header.progressive):
            return "`max_side` on the decode node makes photos need less"
        # Only a baseline JPEG can be reduced while it is decoded.
        names = {"JPEG": "progressive JPEG", "HEIF": "HEIC", "WEBP": "WebP", "PPM": "PNM"}
        name = names.get(header.format, header.format)
        return f"{name} files are decoded at full size, so a smaller copy or a baseline JPEG needs less"

    def describe_files(self) -> str:
        return "images"

    def is_recording(self, path: str) -> bool:
        return not self.has_suffix(path) and video.is_video(path)

    def excerpts(self, path: str, every: int) -> Iterator[Excerpt]:
        for frame in video.frames(path, every):
            yield Excerpt(frame.number, frame.time, frame.pixels)
            del frame  # So that two frames are not held while the next is decoded.

    def decoder_bytes(self, path: str) -> int:
        return video.decoder_bytes(path)
