"""One connection to a live source of video: an address, a device or a pipe."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator

from tightrope.nodes.imaging.addresses import is_address, why_unreachable, without_secrets
from tightrope.nodes.imaging.video import VideoFormat, format_of
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array

STALL_SECONDS = 10
_MOST_BAD_FRAMES = 256  # In a row. OpenCV reports a bad frame as it does the end.


def is_device(name: str) -> bool:
    return re.match(r"/dev/(video\d+$|v4l/)", name) is not None


def is_pipe(name: str) -> bool:
    try:
        return name == "-" or stat.S_ISFIFO(os.stat(name).st_mode)  # noqa: PTH116 (pathlib would tidy the name)
    except (OSError, ValueError):
        return False


def is_live(name: str) -> bool:
    return is_address(name) or is_device(name) or is_pipe(name)


class Connection:
    """An open source. Its frames all have the size that it opened with; OpenCV scales any that do not."""

    def __init__(self, source: str, *, finds_cause: bool) -> None:
        """Raise InputError if it cannot be opened. With `finds_cause`, that says why, which takes one more request."""
        import cv2

        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # Its messages can hold the password.
        self._may_stall = not is_pipe(source)  # A pipe cannot be opened again, so it is waited for.
        if source.encode(errors="replace") != os.fsencode(source):
            raise InputError(f"cannot open {without_secrets(source)}: its name is not UTF-8")
        if is_device(source):
            self._capture = cv2.VideoCapture(source, cv2.CAP_V4L2)
        else:
            patience = 1000 * STALL_SECONDS if self._may_stall else 0
            options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, patience, cv2.CAP_PROP_READ_TIMEOUT_MSEC, patience]
            options += [cv2.CAP_PROP_N_THREADS, 1]  # Each further thread would hold frames, and delay them.
            self._capture = cv2.VideoCapture(_name_for_ffmpeg(source), cv2.CAP_FFMPEG, options)
        if not self._capture.isOpened():
            cause = f": {_cause(source)}" if finds_cause else ""
            raise InputError(f"cannot open {'standard input' if source == '-' else without_secrets(source)}{cause}")
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.format: VideoFormat = format_of(self._capture)

    def frames(self) -> Iterator[Array]:
        """Give RGB frames, passing over damaged ones, until the source ends or stalls."""
        import cv2

        bad_frames, waiting_since = 0, time.monotonic()
        while bad_frames < _MOST_BAD_FRAMES:
            is_decoded, pixels = self._capture.read()
            if self._may_stall and time.monotonic() - waiting_since >= STALL_SECONDS:
                return  # Any frame that came with the timeout is an old one, which the decoder had held back.
            if is_decoded:
                yield cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
                del pixels  # Before the next is made.
                bad_frames, waiting_since = 0, time.monotonic()
            else:
                bad_frames += 1

    def close(self) -> None:
        self._capture.release()


def _name_for_ffmpeg(source: str) -> str:
    if is_address(source):
        scheme, _, rest = source.partition(":")
        return f"{scheme.lower()}:{rest}"
    return "pipe:0" if source == "-" else f"file:{source}"


def _cause(source: str) -> str:
    if is_address(source):
        return why_unreachable(source)
    if not is_device(source):
        return "it holds no video that can be decoded; for a list of names, use --inputs-from"
    try:
        os.close(os.open(source, os.O_RDWR))
    except OSError as error:
        return str(error.strerror)
    return "it is in use, or is not a camera"
