"""A GIF's frames, found without decoding them. Pillow's own seeking may fill a canvas of the full size."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

_FRAME, _EXTENSION, _END = b",", b"!", b";"


def frame_extents(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Give, for each frame, the height and width of a canvas that holds it."""
    file.seek(6)
    width, height, flags = struct.unpack("<HHB2x", file.read(7))
    _skip_palette(file, flags)
    while (mark := file.read(1)) not in (_END, b""):
        if mark == _EXTENSION:
            _skip_blocks(file)
        elif mark == _FRAME and len(descriptor := file.read(9)) == 9:
            left, top, columns, rows, flags = struct.unpack("<4HB", descriptor)
            yield max(height, top + rows), max(width, left + columns)
            _skip_palette(file, flags)
            _skip_blocks(file)


def _skip_palette(file: BinaryIO, flags: int) -> None:
    if flags & 0x80:
        file.seek(6 << (flags & 7), io.SEEK_CUR)


def _skip_blocks(file: BinaryIO) -> None:
    """Pass one byte, and then blocks that each start with their length."""
    file.read(1)
    while length := int.from_bytes(file.read(1)):
        file.seek(length, io.SEEK_CUR)
