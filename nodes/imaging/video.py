"""A video file's frames, one at a time.

FFmpeg, inside OpenCV, reports damage inside a stream on standard error. That can only be turned off for the whole
process, which a program may do by setting OPENCV_FFMPEG_LOGLEVEL=-8 before the first video is opened.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tightrope.nodes.imaging import containers
from tightrope.nodes.imaging.photo import Unusable, blaming, open_file
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array

if TYPE_CHECKING:
    import cv2

_MOTION_JPEG_SUFFIXES = (".mjpeg", ".mjpg")
# A file with one of these is a video, or else an error. With any other suffix, its first bytes decide.
_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".webm"),
    *(".wmv", *_MOTION_JPEG_SUFFIXES),
)
_SOUND_SUFFIXES = (".m4a", ".m4b", ".mka", ".oga", ".ogg", ".opus", ".spx", ".weba", ".wma")  # In video containers.
_FEWEST_RETRIES, _MOST_RETRIES = 256, 100_000
# A decoded frame's bytes for each pixel, by FFmpeg's tag for its layout. Any other is counted as deep 4:4:4.
_PLANE_BYTES = {b"I420": 1.5, b"J420": 1.5, b"Y42B": 2, b"444P": 3, b"Y3\x0b\n": 3, b"Y3\n\n": 4}
_REFERENCE_PIXELS = 184_320 * 256  # All the reference frames that H.264's level 5.2 allows.
_CODE_BYTES = 14 << 20  # FFmpeg's.
_INDEX_BYTES_A_FRAME = 128


@dataclass(frozen=True, slots=True)
class VideoFormat:
    """What a video states about itself when it is opened."""

    pixels: int  # In a frame.
    frames_a_second: float
    frame_count: int  # 0 if it is not known.
    frame_store_bytes: int  # The most that its decoder holds in frames, with the one being handed out.


@dataclass(frozen=True, slots=True, eq=False)
class VideoFrame:
    """One decoded picture of a video."""

    number: int  # From 0, counting skipped frames too, and those that cannot be decoded.
    time: float  # Seconds from the start.
    pixels: Array  # Upright RGB.


def is_video(path: str | os.PathLike[str]) -> bool:
    """Say whether the file is named like a video, or starts like one."""
    name = os.fspath(path).lower()
    if name.endswith(_SUFFIXES):
        return True
    if name.endswith(_SOUND_SUFFIXES):
        return False
    try:
        with open_file(Path(path)) as file:
            return containers.identify(file) is not None
    except (OSError, ValueError, Unusable):
        return False


def frames(path: str | os.PathLike[str], every: int = 1) -> Iterator[VideoFrame]:
    """Give frames 0, `every`, 2 * `every` ... Raises InputError for a file that is unreadable or cut off.

    Where a video is damaged, all the frames that can be decoded come first, and then an InputError that says so.
    """
    import cv2

    if every < 1:
        raise ValueError(f"`every` must be at least 1, not {every}")
    name = os.fspath(path)
    with _opened(path) as (capture, has_gap):
        stated_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        number, lost, first_lost = 0, 0, 0
        while (failures := _grab(capture, stated_count - number)) is not None:
            if failures and not lost:
                first_lost = number
            lost += failures
            number += failures
            if number % every == 0:
                is_decoded, pixels = capture.retrieve()
                if not is_decoded:
                    raise InputError(f"{name} is damaged: frame {number} cannot be decoded, and no more were read")
                cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
                yield VideoFrame(number, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels)
                del pixels  # Before the next is made.
            number += 1
        if not number:
            raise InputError(f"{name} is damaged: none of its frames can be decoded")
        if lost:
            more = f" and {lost - 1:,} more" if lost > 1 else ""
            raise InputError(f"{name} is damaged: frame {first_lost}{more} cannot be decoded; the others were read")
        with blaming(name):
            if has_gap():
                raise Unusable(f"is damaged: a part of it cannot be read; {number:,} frames were found in the rest")


def _grab(capture: cv2.VideoCapture, frames_left: int) -> int | None:
    """Move to the next good frame, and return how many bad ones came before it; or None at the end.

    OpenCV reports a bad frame as it does the end. Only after a bad frame do more follow.
    """
    retries = min(max(frames_left, _FEWEST_RETRIES), _MOST_RETRIES)
    return next((failures for failures in range(retries + 1) if capture.grab()), None)


def decoder_bytes(path: str | os.PathLike[str]) -> int:
    """Give the most that reading this video adds to a process that has imported cv2, with the frame handed out."""
    stated = format_of_file(path)
    return stated.frame_store_bytes + _CODE_BYTES + _INDEX_BYTES_A_FRAME * stated.frame_count


def format_of_file(path: str | os.PathLike[str]) -> VideoFormat:
    with _opened(path) as (capture, _):
        return format_of(capture)


def format_of(capture: cv2.VideoCapture) -> VideoFormat:
    import cv2

    pixels = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    layout = int(capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)).to_bytes(8, "little", signed=True)[:4]
    # OpenCV does not tell how many frames the stream keeps for reference, so assume as many as it may.
    held = min(max(_REFERENCE_PIXELS // max(pixels, 1), 6), 16) + 3
    # Each has motion vectors beside its planes. Then come three RGB frames.
    store_bytes = math.ceil(pixels * (held * (_PLANE_BYTES.get(layout, 6) + 0.4) + 10))
    count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
    return VideoFormat(pixels, capture.get(cv2.CAP_PROP_FPS), count, store_bytes)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[cv2.VideoCapture, Callable[[], bool]]]:
    """Give the video's decoder, and a function that tells whether its container has a gap."""
    import cv2

    name = os.fspath(path)
    with ExitStack() as stack:
        with blaming(name):
            file = stack.enter_context(open_file(Path(path)))
            length = file.seek(0, io.SEEK_END)
            container = _whole_container(file, length, name)
            file.seek(0)
        # Each further thread would hold frames of its own.
        capture = cv2.VideoCapture(_name_for_opencv(path, file), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        stack.callback(capture.release)
        if not capture.isOpened():
            raise InputError(f"{name} has no video stream that can be decoded")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 would leave a rotated video on its side.
        yield capture, lambda: container.has_gap(file, length)


def _whole_container(file: BinaryIO, length: int, name: str) -> containers.Container:
    if not length:
        raise Unusable("is empty")
    more = [containers.MOTION_JPEG] if name.lower().endswith(_MOTION_JPEG_SUFFIXES) else []
    container = containers.identify(file, *more)
    if container is None:
        raise Unusable(f"is not a video in a known format ({containers.NAMES})")
    if container.is_cut_off(file, length):  # FFmpeg would end it early, without an error.
        raise Unusable("is cut off: the file ends before the video does")
    return container


def _name_for_opencv(path: str | os.PathLike[str], file: BinaryIO) -> str:
    """Give a path to the open file that is valid UTF-8. OpenCV crashes on any other."""
    absolute = str(Path(path).absolute())  # This is never taken for a URL.
    is_utf8 = absolute.encode(errors="replace") == os.fsencode(absolute)
    return absolute if is_utf8 else f"/dev/fd/{file.fileno()}"
