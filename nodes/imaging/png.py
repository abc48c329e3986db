"""Images and masks as PNG, a strip at a time. Pillow would first copy the whole picture, at four bytes a pixel."""

from __future__ import annotations

import colorsys
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array, Image, Mask

PNG_BYTES = 2 * MiB  # The most that `png_pieces` holds at once, for a picture up to 65,536 pixels wide.

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY, _RGB, _PALETTE = 0, 2, 3
_NO_FILTER, _LEFT_FILTER = 0, 1
_STRIP_PIXELS = 32 * KiB
_LEVEL = 3  # zlib's default of 6 takes several times as long on a photo, for a file that is a tenth smaller.
_GOLDEN_RATIO = 0.618034  # Steps of this keep the hues of neighbouring classes far apart.


def class_colour(index: int) -> tuple[int, int, int]:
    """Give the colour that a class has in a saved or drawn mask. Class 0 is black."""
    levels = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.7, 1 if index else 0)
    red, green, blue = (round(255 * level) for level in levels)
    return red, green, blue


def png_pieces(picture: Image | Mask) -> Iterator[bytes]:
    """Give a PNG file in short pieces.

    An object's mask is black and white. A mask of classes keeps their indexes: in a palette, or else as 16-bit grey.
    """
    if isinstance(picture, Image):
        (height, width, _), bits, colour_type = picture.pixels.shape, 8, _RGB
    else:
        height, width = picture.shape
        bits = 1 if picture.region.dtype == bool else 8 * picture.region.itemsize
        colour_type = _PALETTE if bits == 8 else _GREY
    yield _SIGNATURE + _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    if colour_type == _PALETTE:
        yield _chunk(b"PLTE", bytes(level for index in range(256) for level in class_colour(index)))
    compressor = zlib.compressobj(_LEVEL)
    step = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        if compressed := compressor.compress(_scanlines(picture, top, top + step).data):
            yield _chunk(b"IDAT", compressed)
    yield _chunk(b"IDAT", compressor.flush()) + _chunk(b"IEND", b"")


def _scanlines(picture: Image | Mask, start: int, stop: int) -> Array:
    """Give rows as PNG stores them, each after the number of its filter."""
    if isinstance(picture, Image):
        pixels = picture.pixels[start:stop]
        differences = pixels.copy()
        differences[:, 1:] -= pixels[:, :-1]
        return np.insert(differences.reshape(len(pixels), -1), 0, _LEFT_FILTER, axis=1)
    rows = picture.rows(start, stop)
    packed = np.packbits(rows, axis=1) if rows.dtype == bool else rows.astype(rows.dtype.newbyteorder(">"))
    return np.insert(packed.view(np.uint8), 0, _NO_FILTER, axis=1)


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(body, zlib.crc32(kind)))
