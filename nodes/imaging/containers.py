"""Video containers: knowing them by their first bytes, and finding the damage that FFmpeg passes over in silence.

Only containers that are listed here are opened. FFmpeg goes by content, and would follow a playlist that is named like
a video to other files or hosts.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from tightrope.nodes.imaging.boxes import boxes_in

_START_BYTES = 1024
_PACKETS_AT_ONCE = 1024
_PIECE_BYTES = 1 << 16
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
# The brands of ISO files that hold stills or sound.
_NOT_VIDEO = rb"avi[fs]|he[iv][cxms]|m[is]f1|crx |M4[ABP] "

Check = Callable[[BinaryIO, int], bool]  # Given the file and its length.


def _never(file: BinaryIO, length: int) -> bool:
    return False


class Container(NamedTuple):
    """A kind of video file."""

    signature: bytes  # A pattern for the first bytes.
    is_cut_off: Check = _never  # By the length that it states. Many state none.
    has_gap: Check = _never  # Whether the chain of its packets breaks, so that FFmpeg must search for the next one.


def _has_data(file: BinaryIO, span: range) -> bool:
    """Say whether this part of a file is more than the zeros that a recorder reserved and never filled."""
    file.seek(span.start)
    for start in span[::_PIECE_BYTES]:
        piece = file.read(min(_PIECE_BYTES, span.stop - start))
        if not piece or piece.strip(b"\0"):
            return bool(piece)
    return False


def _is_cut_off_mp4(file: BinaryIO, length: int) -> bool:
    has_index = False
    for kind, content in boxes_in(file, range(length)):
        has_index |= kind == b"moov"
        if content.stop > length and kind in (b"moov", b"mdat", b"moof"):  # Some cameras append data that is no box.
            return True
    return not has_index


def _is_cut_off_avi(file: BinaryIO, length: int) -> bool:
    file.seek(4)
    stated = int.from_bytes(file.read(4), "little")
    return stated != 0xFFFFFFFF and stated + 8 > length


def _has_gap_avi(file: BinaryIO, length: int) -> bool:
    """Follow the chunks of the frames' lists. Recorders are careless with the others, and FFmpeg forgives that."""
    position = frames_end = 0
    while position + 8 <= length:
        file.seek(position)
        name, size, list_name = file.read(4), int.from_bytes(file.read(4), "little"), file.read(4)
        if not re.fullmatch(rb"[\w ]{4}", name):
            return _has_data(file, range(position, frames_end))
        if name == b"LIST" and list_name == b"movi":
            frames_end = position + 8 + size
        is_entered = name == b"RIFF" or (name == b"LIST" and position < frames_end)
        position += 12 if is_entered else 8 + size + size % 2
    return False


def _matroska_element(file: BinaryIO) -> tuple[int, int | None] | None:
    """Give the id and size of the element at the file's position, or None. A live recording has no sizes."""
    numbers = []
    for longest in (4, 8):
        first = file.read(1)
        count = 9 - int.from_bytes(first).bit_length()  # The leading zeros tell how many bytes a number has.
        if count > longest:
            return None
        numbers.append(int.from_bytes(first + file.read(count - 1)))
    identity, size = numbers
    unknown = (1 << 7 * count) - 1
    return identity, None if size & unknown == unknown else size & unknown


def _matroska_segment(file: BinaryIO, length: int) -> range | None:
    """Where the file says that its content lies."""
    file.seek(0)
    while element := _matroska_element(file):
        identity, size = element
        if identity == _MATROSKA_SEGMENT:
            return range(file.tell(), length if size is None else file.tell() + size)
        file.seek(min(size or 0, length), io.SEEK_CUR)
    return None


def _is_cut_off_matroska(file: BinaryIO, length: int) -> bool:
    segment = _matroska_segment(file, length)
    return segment is None or segment.stop > length


def _has_gap_matroska(file: BinaryIO, length: int) -> bool:
    segment = _matroska_segment(file, length) or range(0)
    while file.tell() < segment.stop:
        element = _matroska_element(file)
        if element is None:
            return _has_data(file, range(file.tell(), segment.stop))
        identity, size = element
        if identity != _MATROSKA_CLUSTER and (size is None or file.seek(min(size, length), io.SEEK_CUR) > length):
            return True
    return False


def _has_gap_flv(file: BinaryIO, length: int) -> bool:
    """Each tag is followed by its own length."""
    file.seek(5)
    position = int.from_bytes(file.read(4)) + 4
    while position < length:
        file.seek(position + 1)
        size = 11 + int.from_bytes(file.read(3))
        file.seek(position + size)
        if int.from_bytes(file.read(4)) not in (size, size - 1, size - 11):  # Some writers leave the header out.
            return _has_data(file, range(position, length))
        position += size + 4
    return False


def _transport_stream(packet_bytes: int) -> Container:
    """MPEG-TS, where each packet starts with "G". A recorder may split a stream in the middle of a packet."""
    packets = rb"(?:G.{%d}){3}G" % (packet_bytes - 1)

    def has_gap(file: BinaryIO, length: int) -> bool:
        file.seek(0)
        first = re.search(packets, file.read(_START_BYTES), re.DOTALL)
        file.seek(first.start() if first else 0)
        while piece := file.read(packet_bytes * _PACKETS_AT_ONCE):
            if bad_marks := piece[::packet_bytes].lstrip(b"G"):
                return _has_data(file, range(file.tell() - (len(bad_marks) - 1) * packet_bytes, length))
        return False

    return Container(rb"(?=.*[\0\xff]).{0,%d}?" % packet_bytes + packets, has_gap=has_gap)  # Text has neither byte.


_CONTAINERS = {
    "MP4": Container(rb"....(ftyp(?!%s)|moov|mdat|wide|free|skip)" % _NOT_VIDEO, _is_cut_off_mp4),
    "AVI": Container(rb"RIFF....AVI ", _is_cut_off_avi, _has_gap_avi),
    "Matroska": Container(rb"\x1a\x45\xdf\xa3", _is_cut_off_matroska, _has_gap_matroska),
    "FLV": Container(rb"FLV\x01", has_gap=_has_gap_flv),
    "Ogg": Container(rb"OggS"),
    "WMV": Container(rb"\x30\x26\xb2\x75"),
    "MPEG": Container(rb"\0\0\x01[\xba\xb3]"),
    "MPEG-TS": _transport_stream(188),
    "M2TS": _transport_stream(192),
    "MXF": Container(rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02"),
    "DV": Container(rb"\x1f\x07\0[\x3f\xbf]"),
    "DAV": Container(rb"DHAV[\xf0\xf1\xfc\xfd]|DAHUA\0"),
    "RealMedia": Container(rb"\.RMF\0"),
    "NUT": Container(rb"nut/multimedia container\0"),
    "IVF": Container(rb"DKIF\0\0"),
    "Y4M": Container(rb"YUV4MPEG2 "),
    # With no container, as a Raspberry Pi or a security camera writes them.
    "H.264": Container(rb"\0\0\0\x01[\x06\x09\x27\x47\x67]"),
    "H.265": Container(rb"\0\0\0\x01[\x40\x46\x4e]\x01"),
}
NAMES = ", ".join(_CONTAINERS)
# Pictures one after another. Only its suffix tells it from a photo.
MOTION_JPEG = Container(rb"\xff\xd8\xff")


def identify(file: BinaryIO, *more: Container) -> Container | None:
    """Give the container that a file starts like, among the known ones and `more`."""
    file.seek(0)
    start = file.read(_START_BYTES)
    matching = (known for known in (*_CONTAINERS.values(), *more) if re.match(known.signature, start, re.DOTALL))
    return next(matching, None)
