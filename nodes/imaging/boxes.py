"""The nested boxes that MP4, HEIC and AVIF files are made of (ISO/IEC 14496-12)."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

_VERSION_BYTES = 4  # A "full box" starts with a version and flags.


def boxes_in(file: BinaryIO, span: range) -> Iterator[tuple[bytes, range]]:
    """Give each box's type, and where its content lies. In a cut-off file, the last runs past the end of `span`."""
    position = span.start
    while position + 8 <= span.stop:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        if size == 1:
            size = int.from_bytes(file.read(8))
        end = position + size if size >= 8 else span.stop  # A size of 0 means "to the end".
        yield kind, range(file.tell(), end)
        position = end


def _first(file: BinaryIO, span: range, wanted: bytes) -> range:
    return next((content for kind, content in boxes_in(file, span) if kind == wanted), range(0))


def primary_properties(file: BinaryIO) -> list[tuple[bytes, range]]:
    """Give the property boxes of a HEIC or AVIF file's main picture. Its thumbnails and gain maps have others."""
    meta = _first(file, range(file.seek(0, io.SEEK_END)), b"meta")[_VERSION_BYTES:]
    primary, all_properties = _first(file, meta, b"pitm"), _first(file, meta, b"iprp")
    associations = _first(file, all_properties, b"ipma")
    if not primary or not associations:
        return []
    properties = dict(enumerate(boxes_in(file, _first(file, all_properties, b"ipco")), start=1))
    file.seek(primary.start + _VERSION_BYTES)
    primary_id = int.from_bytes(file.read(min(len(primary) - _VERSION_BYTES, 4)))

    file.seek(associations.start)
    version, flags, count = struct.unpack(">B2xBI", file.read(8))
    id_bytes = 4 if version else 2
    index_bytes, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    for _ in range(min(count, len(associations))):
        item_id = int.from_bytes(file.read(id_bytes))
        index_count = int.from_bytes(file.read(1))
        indexes = [int.from_bytes(file.read(index_bytes)) & index_mask for _ in range(index_count)]
        if item_id == primary_id:
            return [properties[index] for index in indexes if index in properties]
    return []
