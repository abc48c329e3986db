"""The file formats: what decoding will cost, and the decoding itself.

Files are opened through each format's own class and not `PIL.Image.open`, which would try every installed plugin
(EPS runs Ghostscript) and apply the host's process-wide pixel limit in place of ours.
"""

from __future__ import annotations

import importlib
import math
import struct
import threading
from functools import cache
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags
from PIL.Image import Image as Picture
from PIL.Image import frombytes, new
from PIL.ImageFile import ImageFile

from tightrope.nodes.imaging import colours, gif, tiff
from tightrope.nodes.imaging.coded_colours import CodedColours
from tightrope.nodes.imaging.photo import Unusable
from tightrope.schemas.types import PhotoType
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

# A caller's PIL image reads its file on first use, which is not safe from two threads at once.
CALLERS_FILE = threading.Lock()

_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2, "I;16L": 2}  # Pillow keeps all other modes in 4.


class _Format(NamedTuple):
    signature: bytes  # A pattern for the first bytes.
    plugin: str = ""  # Pillow's `<plugin>ImagePlugin.<plugin>ImageFile`.
    # Measured: what the decoder holds beside the picture that it gives.
    pixel_bytes: float = 0
    file_copies: int = 0
    fixed_bytes: int = MiB // 4  # For the rarer formats this includes their code, which is loaded on first use.


FORMATS = {
    "JPEG": _Format(rb"\xff\xd8\xff", "Jpeg"),
    "PNG": _Format(rb"\x89PNG\r\n\x1a\n", "Png"),
    "WEBP": _Format(rb"RIFF....WEBP", "WebP", 12, 2, 2 * MiB),
    "TIFF": _Format(rb"II[*+]\0|MM\0[*+]", "Tiff", fixed_bytes=2 * MiB),
    "GIF": _Format(rb"GIF8[79]a", "Gif", 1, fixed_bytes=MiB),
    "BMP": _Format(rb"BM....\0\0\0\0|BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "Bmp", fixed_bytes=MiB),
    "PPM": _Format(rb"P[1-6]\s", "Ppm", fixed_bytes=MiB),
    "AVIF": _Format(rb"....ftyp(avi[fs]|m[is]f1.{4}(.{4}){0,6}avi[fs])", "Avif", 4, 2, 6 * MiB),
    "HEIF": _Format(rb"....ftyp(he[iv][cxms]|m[is]f1)", "", 0, 2, 10 * MiB),
}


class Decoded(NamedTuple):
    """A picture's pixels as they are stored, and what is needed to show them rightly."""

    pixels: Picture | Array
    mode: str
    colour_space: colours.ColourSpace | None = None
    deep_levels: tuple[int, int] = (0, 65535)  # The values of black and white, in grey of more than 8 bits.
    part: str = ""  # Where the file holds more than this picture: "page", "frame" or "picture".


def load_picture(picture: Picture) -> Decoded:
    """Read the pixels of a caller's PIL image, if Pillow has not yet."""
    with CALLERS_FILE:
        picture.load()
        return _decoded(picture, colours.numbers_in_exif(picture))


def _decoded(picture: Picture, numbers: CodedColours | None) -> Decoded:
    decoded = Decoded(picture, picture.mode, colours.colour_space(picture.info, numbers))
    if picture.format == "TIFF" and picture.mode.startswith("I;16"):
        return decoded._replace(deep_levels=tiff.deep_grey_levels(vars(picture)["tag_v2"]))
    return decoded


def decoder_bytes(photo: PhotoType, height: int, width: int, reduction: int = 1) -> int:
    """Give the most that `load` holds for a photo of this size, the picture that it gives included."""
    if photo.format == "PIXELS":
        return photo.extra_bytes
    known = FORMATS[photo.format]
    depth = _PIXEL_BYTES.get(photo.mode, 4)
    picture = depth * math.ceil(height / reduction) * math.ceil(width / reduction)
    coefficients = 2 * photo.samples * (height + 16) * (width + 16) if photo.progressive else 0
    rows = 96 * max(height, width)  # The decoder's few working rows, and Pillow's pointer to each row.
    work = coefficients + known.pixel_bytes * height * width
    return picture + math.ceil(work) + rows + known.fixed_bytes + photo.extra_bytes


def load(file: BinaryIO, photo: PhotoType, reduction: int = 1) -> Decoded:
    """Decode a file's first picture. A JPEG can be made 2, 4 or 8 times smaller on the way."""
    if photo.format == "HEIF":
        return _load_heif(file, photo)
    picture = _load_with_pillow(file, photo, reduction)
    numbers = None
    if photo.format == "AVIF":
        numbers = colours.numbers_in_boxes(file)
    elif photo.format == "PNG":
        numbers = colours.numbers_in_png(file)
        if numbers:  # There they take precedence over a profile.
            picture.info.pop("icc_profile", None)
    elif photo.format == "JPEG":
        numbers = colours.numbers_in_exif(picture)
    return _decoded(picture, numbers)._replace(part=_part_of(file, picture))


def _part_of(file: BinaryIO, picture: Picture) -> str:
    """Give what the first picture is called, if the file has others. A JPEG's others are only versions of the first."""
    if picture.format == "TIFF":
        return "page" if tiff.has_more_pages(file) else ""
    if picture.format == "GIF":
        return "frame" if any(islice(gif.frame_extents(file), 1, 2)) else ""
    return "frame" if getattr(picture, "is_animated", False) else ""


def _load_heif(file: BinaryIO, photo: PhotoType) -> Decoded:
    heif = open_heif(file)
    _require_unchanged(heif.size, photo)
    pixels = frombytes(heif.mode, heif.size, heif.data) if heif.premultiplied_alpha else np.asarray(heif)
    numbers = colours.numbers_in_boxes(file)
    if numbers is None and (of_tiles := heif.info.get("nclx_profile")):
        numbers = CodedColours.from_numbers(of_tiles["color_primaries"], of_tiles["transfer_characteristics"])
    return Decoded(pixels, heif.mode, colours.colour_space(heif.info, numbers), part="picture" if len(heif) > 1 else "")


def _load_with_pillow(file: BinaryIO, photo: PhotoType, reduction: int) -> Picture:
    picture = open_picture(file, photo.format)
    _require_unchanged(picture.size, photo)
    if reduction > 1:
        picture.draft(None, (picture.width // reduction, picture.height // reduction))
    if photo.format == "TIFF":  # Left to allocate its own picture, it would apply the process-wide pixel limit.
        tags = vars(picture)["tag_v2"]
        picture.im = new(picture.mode, (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]), None).im
    read = getattr(type(picture), "load_read", lambda self, count: self.fp.read(count))

    def read_or_fail(count: int) -> bytes:
        """Stop at a cut, which Pillow would fill with grey if the host has set LOAD_TRUNCATED_IMAGES."""
        try:
            data: bytes = file.read(count) if photo.format == "JPEG" else read(picture, count)
        except (IndexError, struct.error):
            data = b""
        if not data:
            raise Unusable("is cut off: the file ends before the picture does")
        return data

    vars(picture)["load_read"] = read_or_fail
    try:
        picture.load()
    finally:
        del vars(picture)["load_read"]  # The cycle would keep the pixels until the next garbage collection.
    return picture


def _require_unchanged(size: tuple[int, int], photo: PhotoType) -> None:
    if set(size) != {photo.height, photo.width}:
        raise Unusable("changed while it was being read")


def open_picture(file: BinaryIO, name: str, *, header_only: bool = False) -> ImageFile:
    """Open a file with the Pillow class of the format that is named."""
    plugin = FORMATS[name].plugin
    kind = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    file.seek(0)
    picture: ImageFile = (_without_canvas(kind) if header_only and name == "PNG" else kind)(file)
    return picture


@cache
def _without_canvas(kind: type) -> type:
    """Opening an animated PNG seeks to its first frame, which may fill a canvas of its full size."""
    return type(kind.__name__, (kind,), {"_seek": lambda *_: None})


def open_heif(file: BinaryIO) -> Any:
    """Open a HEIC file, without making Pillow itself read that format."""
    try:
        import pillow_heif
    except ImportError:
        raise Unusable("is a HEIC image, which needs an extra: pip install 'tightrope[heic]'") from None
    file.seek(0)
    return pillow_heif.open_heif(file, convert_hdr_to_8bit=True)
