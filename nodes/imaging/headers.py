"""What an image file's header says: its size, its orientation, and what its decoder will hold."""

from __future__ import annotations

import io
import math
import re
import struct
from dataclasses import replace
from typing import Any, BinaryIO

from PIL import ExifTags
from PIL.Image import Image as Picture

from tightrope.nodes.imaging import gif, tiff
from tightrope.nodes.imaging.colours import profile_bytes
from tightrope.nodes.imaging.formats import CALLERS_FILE, FORMATS, decoder_bytes, open_heif, open_picture
from tightrope.nodes.imaging.photo import IS_RAW, UNKNOWN_RANGE, Unusable
from tightrope.schemas.types import PhotoType
from tightrope.schemas.units import MiB

_NAMES = "JPEG, PNG, WebP, TIFF, GIF, BMP, PNM, AVIF and HEIC"
# Canon's CR2, CR3 and CRW, Fujifilm, Olympus, Panasonic, Sigma, Minolta and Phase One. The rest pass for TIFFs.
_RAW = rb"II\*\0....CR\x02|....ftypcrx |II.{4}HEAPCCDR|FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb|\0MRM|II\*\0.{4}IIII.waR"
_UNREAD_FORMATS = {
    "a PDF": rb"%PDF-",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "a Photoshop file": rb"8BPS",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
}


def describe_file(file: BinaryIO) -> tuple[PhotoType, int]:
    """Read a file's type and EXIF orientation from its header."""
    name = _identify(file)
    if name == "TIFF":
        tiff.require_picture(file)
    if name == "HEIF":
        header, orientation = _describe_heif(file), 1  # libheif turns the picture upright itself.
    elif name == "WEBP":
        header, orientation = _describe_webp(file)
    elif name == "GIF":
        header, orientation = _describe_gif(file), 1
    else:
        header, orientation = _describe(open_picture(file, name, header_only=True), name)
    held = header.extra_bytes + FORMATS[name].file_copies * _length(file)
    return replace(header, extra_bytes=held), orientation


def describe_picture(picture: Picture) -> tuple[PhotoType, int]:
    """Give the type and EXIF orientation of a caller's PIL image, which may not have been loaded yet."""
    with CALLERS_FILE:
        return _describe_unloaded(picture) if getattr(picture, "fp", None) else _describe_loaded(picture)


def _describe_loaded(picture: Picture) -> tuple[PhotoType, int]:
    if getattr(picture, "tile", None):
        raise Unusable("was closed before its pixels were read; pass its path, or call its load() first")
    return _describe(picture, "PIXELS")


def _describe_unloaded(picture: Picture) -> tuple[PhotoType, int]:
    if picture.format == "EPS" and getattr(picture, "tile", None):
        raise Unusable("is an EPS file, which would run Ghostscript; call its load() first if you trust it")
    name = "JPEG" if picture.format == "MPO" else picture.format or ""
    # A format that we do not know is counted as WebP, the hungriest of the common ones.
    header, orientation = _describe(picture, name if name in FORMATS and name != "HEIF" else "WEBP")
    pending = decoder_bytes(header, picture.height, picture.width)
    return PhotoType(header.height, header.width, "PIXELS", header.mode, extra_bytes=pending), orientation


def _identify(file: BinaryIO) -> str:
    start = file.read(64)
    if re.match(_RAW, start, re.DOTALL):
        raise Unusable(IS_RAW)
    for name, known in FORMATS.items():
        if re.match(known.signature, start, re.DOTALL):
            return name
    for name, signature in _UNREAD_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise Unusable(f"is {name}, and not an image in a known format ({_NAMES}); convert it to one of those")
    raise Unusable(f"is not an image in a known format ({_NAMES})" if start else "is empty")


def _length(file: Any) -> int:
    position = file.tell()
    length: int = file.seek(0, io.SEEK_END)
    file.seek(position)
    return length


def _describe(picture: Picture, name: str) -> tuple[PhotoType, int]:
    if picture.mode == "F" or (picture.mode == "I" and picture.format not in ("PPM", "PNG")):
        raise Unusable(UNKNOWN_RANGE)
    # Pillow turns a TIFF upright itself.
    orientation = 1 if picture.format == "TIFF" else _orientation(picture)
    header = PhotoType(*_upright(picture.height, picture.width, orientation), name, picture.mode)
    if name == "JPEG":
        header = _with_scans(header, picture)
    elif name != "PIXELS":
        header = replace(header, extra_bytes=_buffer_bytes(picture))
    return _with_profile(header, len(picture.info.get("icc_profile") or b"")), orientation


def _with_profile(header: PhotoType, profile_length: int) -> PhotoType:
    return replace(header, extra_bytes=header.extra_bytes + profile_bytes(profile_length, header.mode))


def _upright(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation > 4 else (height, width)


def _orientation(picture: Picture) -> int:
    try:
        value = Picture.getexif(picture).get(ExifTags.Base.Orientation)  # A PNG's own method decodes the picture.
    except (SyntaxError, ValueError, OSError, struct.error):
        return 1  # Viewers show a photo with damaged metadata as it is stored.
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _with_scans(header: PhotoType, jpeg: Any) -> PhotoType:
    """Add what a JPEG's decoder holds: its metadata, and all its coefficients if it has several scans."""
    # Pillow stops after the first scan's header. If that lacks a channel, more scans follow, as in a progressive file.
    end, length = jpeg.fp.tell(), 6 + 2 * jpeg.layers
    jpeg.fp.seek(max(end - length - 2, 0))
    is_whole = jpeg.fp.read(4) == struct.pack(">HH", 0xFFDA, length)
    jpeg.fp.seek(end)
    # Rounded down, so that ordinary photos of one size have one type; the format's fixed bytes cover the rest.
    header = replace(header, extra_bytes=3 * (end >> 16 << 16))
    if is_whole and not jpeg.info.get("progressive"):
        return header
    blocks = [across * down for _, across, down, _ in jpeg.layer]
    return replace(header, progressive=True, samples=sum(blocks) / max(blocks))


def _buffer_bytes(picture: Any) -> int:
    """Give the buffers that only some files of a format need."""
    pixels: int = picture.height * picture.width
    codec = picture.tile[0].codec_name if picture.tile else ""
    if picture.format == "PNG":
        return 4 * pixels if picture.is_animated else 0
    if picture.format == "AVIF":
        # The flags of each distinct AV1 stream, colour and alpha: deep, grey, and halved across and down.
        picture.fp.seek(0)
        streams = {found[0] for found in re.findall(rb"av1C..(.)", picture.fp.read(1 << 16), re.DOTALL)} or {0x40}
        samples = {0x00: 3, 0x08: 2, 0x0C: 1.5}
        return sum(_plane_bytes(pixels, samples.get(flags & 0x1C, 1), bool(flags & 0x40)) for flags in streams)
    if picture.format == "TIFF":
        tags, tag = picture.tag_v2, ExifTags.Base
        turned = 4 * pixels if tags.get(tag.Orientation, 1) != 1 else 0
        rows = tags.get(tag.TileLength) or min(tags.get(tag.RowsPerStrip, pixels), tags[tag.ImageLength])
        depth = max(4, max(tags.get(tag.BitsPerSample, (1,))) * tags.get(tag.SamplesPerPixel, 1) // 8)
        strip: int = depth * rows * tags.get(tag.TileWidth, tags[tag.ImageWidth])
        if codec == "libtiff":  # It maps the file, and unpacks a strip at a time.
            return turned + strip + _length(picture.fp)
        return turned + (2 * strip if len(picture.tile) > 1 else 0) + 512 * len(picture.tile)
    if codec in ("bmp_rle", "ppm", "ppm_plain"):  # Written in Python: they gather all the samples, then copy them.
        return 9 * pixels + (16 * MiB if codec == "ppm_plain" else 0)
    return 0


def _plane_bytes(pixels: int, samples: float, is_deep: bool) -> int:
    """Give what a video codec holds for one still: its planes, a working copy, and tables for its blocks."""
    return math.ceil(2.6 * pixels * samples * (2 if is_deep else 1))


def _describe_heif(file: BinaryIO) -> PhotoType:
    heif = open_heif(file)
    width, height = heif.size
    samples = {420: 1.5, 422: 2}.get(heif.info.get("chroma"), 3) + (1 if heif.has_alpha else 0)
    planes = _plane_bytes(height * width, samples, heif.info["bit_depth"] > 8)
    copy = 4 * height * width if heif.premultiplied_alpha else 0
    header = PhotoType(height, width, "HEIF", heif.mode, extra_bytes=planes + copy)
    return _with_profile(header, len(heif.info.get("icc_profile") or b""))


def _describe_gif(file: BinaryIO) -> PhotoType:
    extent = next(gif.frame_extents(file), None)
    if extent is None:
        raise Unusable("is damaged or cut off: it has no frame")
    return PhotoType(*extent, "GIF", "P")


def _describe_webp(file: BinaryIO) -> tuple[PhotoType, int]:
    """Read the chunks' headers, since Pillow's own opening takes in the whole file twice."""
    height = width = profile_length = 0
    metadata = Picture()
    position, end = 12, _length(file)
    while position + 8 <= end:
        file.seek(position)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind in (b"EXIF", b"XMP "):
            metadata.info[kind.decode().strip().lower()] = file.read(min(length, MiB))
        elif kind == b"ICCP":
            profile_length = length
        elif position == 12:
            start = file.read(10)
            if kind == b"VP8X":
                width, height = (int.from_bytes(start[at : at + 3], "little") + 1 for at in (4, 7))
            elif kind == b"VP8L":
                width, height = ((int.from_bytes(start[1:5], "little") >> at & 0x3FFF) + 1 for at in (0, 14))
            else:
                width, height = (side & 0x3FFF for side in struct.unpack("<HH", start[6:]))
            if kind != b"VP8X":  # Only an extended file has metadata.
                break
        elif kind == b"\0\0\0\0":  # Padding.
            break
        position += 8 + length + length % 2
    orientation = _orientation(metadata)
    return _with_profile(PhotoType(*_upright(height, width, orientation), "WEBP", "RGBA"), profile_length), orientation
