"""Finds the colour space that a picture is stored in, and how to turn it into sRGB.

As in a browser, a picture that states nothing is sRGB, and a profile for another kind of pixel is passed over.
"""

from __future__ import annotations

import io
import logging
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, ImageCms
from PIL import Image as pillow
from PIL.Image import Image as Picture

from tightrope.nodes.imaging.boxes import primary_properties
from tightrope.nodes.imaging.coded_colours import ADOBE_RGB, SRGB, CodedColours
from tightrope.nodes.imaging.photo import Unusable
from tightrope.schemas.units import KiB, MiB

# A profile of this size holds only curves and a matrix. Its conversion is small enough to keep for the next photo.
_SMALL_PROFILE_BYTES = 16 * KiB
_ICC_HEADER_BYTES = 128
_MODE_OF_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L")

_log = logging.getLogger("tightrope")

ColourSpace = bytes | CodedColours  # The bytes are an ICC profile.


class Conversion(NamedTuple):
    """How to make sRGB of a picture's colours. `convert` takes a piece of the picture in `mode`, and gives RGB."""

    mode: str
    convert: Callable[[Picture], Picture]


def profile_bytes(length: int, mode: str) -> int:
    """Give what converting from an ICC profile of this length holds: copies of it, and the tables made from it."""
    is_small = length <= _SMALL_PROFILE_BYTES and mode != "CMYK"
    return 0 if not length or is_small else 3 * MiB + 8 * length


def colour_space(info: Mapping[Any, Any], coded: CodedColours | None = None) -> ColourSpace | None:
    """Choose between the ICC profile in a picture's `info` and the numbers that its file gives."""
    profile = info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return coded
    # A profile cannot describe high dynamic range, so beside such numbers it is only a stand-in.
    for numbers in (coded, _numbers_in_profile(profile)):
        if numbers and numbers.is_high_range:
            return numbers
    return profile


def _numbers_in_profile(profile: bytes) -> CodedColours | None:
    count = int.from_bytes(profile[_ICC_HEADER_BYTES : _ICC_HEADER_BYTES + 4])
    for entry in range(_ICC_HEADER_BYTES + 4, len(profile), 12)[: min(count, 256)]:
        if profile[entry : entry + 4] == b"cicp":
            start = int.from_bytes(profile[entry + 4 : entry + 8]) + 8
            numbers = profile[start : start + 2]
            return CodedColours.from_numbers(*numbers) if len(numbers) == 2 else None
    return None


def numbers_in_boxes(file: BinaryIO) -> CodedColours | None:
    """Give the `nclx` numbers of a HEIC or AVIF file's main picture."""
    for kind, content in primary_properties(file):
        file.seek(content.start)
        if kind == b"colr" and file.read(4) == b"nclx":
            return CodedColours.from_numbers(*struct.unpack(">HH", file.read(4)))
    return None


def numbers_in_png(file: BinaryIO) -> CodedColours | None:
    """Give the numbers in a PNG's `cICP` chunk, which Pillow passes over."""
    file.seek(8)
    while len(head := file.read(8)) == 8 and head[4:] != b"IDAT":
        if head[4:] == b"cICP":
            return CodedColours.from_numbers(*file.read(2))
        file.seek(int.from_bytes(head[:4]) + 4, io.SEEK_CUR)
    return None


def numbers_in_exif(picture: Picture) -> CodedColours | None:
    """A camera that is set to Adobe RGB embeds no profile, and says so only in EXIF (DCF 2.0's "option file")."""
    if "exif" not in picture.info:
        return None
    try:
        exif = Picture.getexif(picture)
        is_uncalibrated = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 0xFFFF
        if is_uncalibrated and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03":
            return ADOBE_RGB
    except (SyntaxError, ValueError, OSError, KeyError, TypeError, struct.error):
        pass  # Viewers show a photo with damaged metadata as it is stored.
    return None


def conversion_from(space: ColourSpace | None, mode: str, name: str) -> Conversion | None:
    """Say how to make sRGB of pixels in `mode` and `space`, or None if they need nothing. `name` is for a warning."""
    if space is None or space == SRGB:
        return None
    if isinstance(space, CodedColours):
        if not space.is_known:
            raise Unusable(
                f"is in an unknown colour space (primaries {space.primaries}, transfer {space.transfer}); "
                "convert it to sRGB, or set `profile: false` on the decode node"
            )
        return None if mode == "CMYK" else Conversion("RGB", partial(_convert_coded, space))
    profile_mode = _MODE_OF_SPACE.get(space[16:20])
    if profile_mode == "L":
        suits_pixels = mode in _GREY_MODES
    else:
        suits_pixels = (profile_mode == "CMYK") == (mode == "CMYK") and mode != "LAB"
    if not suits_pixels:
        return None
    build = _from_small_profile if len(space) <= _SMALL_PROFILE_BYTES and mode != "CMYK" else _from_profile
    try:
        return build(space, profile_mode or "RGB")
    except (OSError, ImageCms.PyCMSError):
        _log.warning("%s has a colour profile that cannot be read, so its colours are taken as they are stored", name)
        return None


def _convert_coded(space: CodedColours, piece: Picture) -> Picture:
    pixels = np.array(piece)
    space.convert(pixels)
    return pillow.fromarray(pixels)


def _from_profile(profile: bytes, mode: str) -> Conversion | None:
    # Without this flag a grey curve is reduced to 33 points, which moves the shadows by several levels.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    if mode == "CMYK":
        return Conversion(mode, transform.apply)
    chart = _chart(mode)
    converted = transform.apply(chart)
    if np.abs(np.asarray(converted, int) - np.asarray(chart.convert("RGB"))).max() <= 1:
        return None  # It is one of the many profiles of sRGB itself.
    if mode == "L":
        return Conversion(mode, partial(_look_up_greys, list(converted.getchannel("G").tobytes())))
    return Conversion(mode, transform.apply)


_from_small_profile = lru_cache(maxsize=2)(_from_profile)


def _chart(mode: str) -> Picture:
    """Give a row of every grey, or of colours from all over the RGB cube."""
    if mode == "L":
        return pillow.frombytes("L", (256, 1), bytes(range(256)))
    levels = (0, 16, 64, 128, 192, 255)
    colours = bytes(level for red in levels for green in levels for blue in levels for level in (red, green, blue))
    return pillow.frombytes("RGB", (len(colours) // 3, 1), colours)


def _look_up_greys(table: list[int], piece: Picture) -> Picture:
    return piece.point(table).convert("RGB")
