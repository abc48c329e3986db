"""A video file's frames, one at a time.

FFmpeg, inside OpenCV, reports damage inside a stream on standard error. That can only be turned off for the whole
process, which a program may do by setting OPENCV_FFMPEG_LOGLEVEL=-8 before the first video is opened.
"""

from __future__ import annotations

import io
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tightrope.nodes.imaging.photo import Unusable, blaming, open_file
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array

if TYPE_CHECKING:
    import cv2

_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"}
)
_MP4, _AVI, _MATROSKA = rb"....(ftyp|moov|mdat|wide|free|skip)", rb"RIFF....AVI ", rb"\x1a\x45\xdf\xa3"
# FFmpeg goes by content, and would follow a playlist that is named like a video to other files or hosts.
_STREAMS = rb"FLV\x01|OggS|\x30\x26\xb2\x75|\0\0\x01[\xba\xb3]|G.{187}G|....G.{191}G"
_SEGMENT = b"\x18\x53\x80\x67"
# A decoded frame's bytes for each pixel, by FFmpeg's tag for its layout. Any other is priced as deep 4:4:4.
_PLANE_BYTES = {b"I420": 1.5, b"J420": 1.5, b"Y42B": 2, b"444P": 3, b"Y3\x0b\n": 3, b"Y3\n\n": 4}
_REFERENCE_PIXELS = 184_320 * 256  # All the reference frames that H.264's level 5.2 allows.


@dataclass(frozen=True, slots=True, eq=False)
class VideoFrame:
    number: int  # From 0, counting skipped frames too.
    time: float  # Seconds from the start.
    pixels: Array  # Upright RGB.


def is_video(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def frames(path: str | os.PathLike[str], every: int = 1) -> Iterator[VideoFrame]:
    """Frames 0, `every`, 2 * `every` ... Raises InputError for a file that is unreadable, damaged or cut off."""
    import cv2

    if every < 1:
        raise ValueError(f"`every` must be at least 1, not {every}")
    with _capture(path) as capture:
        number = 0
        while capture.grab():
            if number % every == 0:
                is_decoded, pixels = capture.retrieve()
                if not is_decoded:
                    break
                cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
                yield VideoFrame(number, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels)
                del pixels  # Before the next is made.
            number += 1
        # OpenCV reports a bad frame as it does the end, but only after a bad frame do more follow.
        missing = min(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)) - number, 10_000)
        if not number or any(capture.grab() for _ in range(max(missing, 8))):
            raise InputError(f"{os.fspath(path)} is damaged: frame {number} cannot be decoded")


def decoder_bytes(path: str | os.PathLike[str]) -> int:
    """The most that reading this video adds to a process that has imported cv2, with the frame being handed out."""
    import cv2

    with _capture(path) as capture:
        pixels = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        count = max(capture.get(cv2.CAP_PROP_FRAME_COUNT), 0)
        layout = int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)).to_bytes(8, "little", signed=True)[:4]
    # OpenCV does not tell how many frames the stream keeps for reference, so assume as many as it may.
    held = min(max(_REFERENCE_PIXELS // max(pixels, 1), 6), 16) + 3
    # Each has motion vectors beside its planes. Then come three RGB frames, FFmpeg's code and the file's index.
    return math.ceil(pixels * (held * (_PLANE_BYTES.get(layout, 6) + 0.4) + 10) + (14 << 20) + 128 * count)


@contextmanager
def _capture(path: str | os.PathLike[str]) -> Iterator[cv2.VideoCapture]:
    import cv2

    name = os.fspath(path)
    with blaming(name), open_file(Path(path)) as file:
        _check_container(file)
    # An absolute path is never taken for a URL. Each further thread would hold frames of its own.
    capture = cv2.VideoCapture(str(Path(path).absolute()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        if not capture.isOpened():
            raise InputError(f"{name} has no video stream that can be decoded")
        yield capture
    finally:
        capture.release()


def _check_container(file: BinaryIO) -> None:
    """FFmpeg ends a cut-off file early without an error, so compare its length with what its container states."""
    start, length = file.read(256), file.seek(0, io.SEEK_END)
    if re.match(_MP4, start, re.DOTALL):
        is_whole = _is_whole_mp4(file, length)
    elif re.match(_AVI, start, re.DOTALL):
        stated = int.from_bytes(start[4:8], "little")
        is_whole = stated == 0xFFFFFFFF or stated + 8 <= length
    elif re.match(_MATROSKA, start):
        is_whole = _is_whole_matroska(start, length)
    elif re.match(_STREAMS, start, re.DOTALL):
        is_whole = True  # These state no length.
    else:
        known = "MP4, MOV, Matroska, WebM, AVI, MPEG, FLV, WMV and Ogg"
        raise Unusable(f"is not a video in a known format ({known})" if start else "is empty")
    if not is_whole:
        raise Unusable("is cut off: the file ends before the video does")


def _is_whole_mp4(file: BinaryIO, length: int) -> bool:
    position, has_index = 0, False
    while position + 8 <= length:
        file.seek(position)
        size, kind = struct.unpack(">I4s", file.read(8))
        size = int.from_bytes(file.read(8)) if size == 1 else size
        has_index |= kind == b"moov"
        if size < 8:  # The box runs to the end of the file.
            break
        position += size
        if position > length and kind in (b"moov", b"mdat", b"moof"):  # Some cameras append data that is no box.
            return False
    return has_index


def _is_whole_matroska(start: bytes, length: int) -> bool:
    _, found, rest = start.partition(_SEGMENT)
    if not found or not rest:
        return False
    # The size's leading zeros tell how many bytes it has. All ones means unknown, as in a live recording.
    count = 9 - rest[0].bit_length()
    mask = (1 << 7 * count) - 1
    size = int.from_bytes(rest[:count]) & mask
    return size == mask or len(start) - len(rest) + count + size <= length
