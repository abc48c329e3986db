"""`--save-video`: the drawn frames, as a video."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from PIL import Image

from tightrope.nodes.imaging.video import VideoFormat
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.units import MiB

_CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}  # OpenCV's wheels cannot write H.264.
_MOST_PIXELS = 2048 * 2048  # No drawing is larger.
_USUAL_RATE = 25.0
_BYTES_A_PIXEL = 32  # The encoder's frames and packet, and one picture on its way there.
_CODE_BYTES = 8 * MiB


class VideoFile:
    """A video that drawings are appended to. The first one gives it its size."""

    def __init__(self, path: Path, source: VideoFormat, every: int, *, overwrite: bool) -> None:
        """Refuse now what can be refused. Nothing is created yet."""
        if path.suffix.lower() not in _CODECS:
            raise TightropeError(f"--save-video takes a file that ends in {', '.join(_CODECS)}, not {path.name}")
        if path.exists() and not overwrite:
            raise TightropeError(f"{path} already exists; add --overwrite to replace it")
        if not path.parent.is_dir():
            raise TightropeError(f"cannot write {path}: there is no folder {path.parent}")
        self._path = path
        self._rate = (source.frames_a_second if 0 < source.frames_a_second <= 1000 else _USUAL_RATE) / every
        self._most_pixels = min(source.pixels, _MOST_PIXELS)
        self._writer: cv2.VideoWriter | None = None
        self._size = (0, 0)
        self._temporary: Path | None = None
        self.set_aside = _BYTES_A_PIXEL * self._most_pixels + _CODE_BYTES

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """Give a folder for drawings that are not kept. The video is finished however the block ends."""
        try:
            with TemporaryDirectory(prefix=".drawn-", dir=self._path.parent, ignore_cleanup_errors=True) as folder:
                self._temporary = Path(folder)
                yield self._temporary
        finally:
            if self._writer:
                self._writer.release()

    def append(self, drawing: Path) -> None:
        with Image.open(drawing) as picture:
            if self._writer is None:
                self._writer = self._start(*picture.size)
            picture.draft("RGB", self._size)
            # Encoders need even sides, so a line may be lost.
            pixels = np.asarray(picture if picture.size == self._size else picture.resize(self._size))
        if drawing.parent == self._temporary:
            drawing.unlink()
        self._writer.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))

    def _start(self, width: int, height: int) -> cv2.VideoWriter:
        scale = min(1, math.sqrt(self._most_pixels / (width * height)))
        self._size = (max(2, int(width * scale) // 2 * 2), max(2, int(height * scale) // 2 * 2))
        name = str(self._path.absolute())
        if name.encode(errors="replace") != os.fsencode(name):  # OpenCV would crash.
            raise TightropeError(f"cannot write {self._path}: its name is not UTF-8")
        codec = cv2.VideoWriter.fourcc(*_CODECS[self._path.suffix.lower()])
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, self._rate, self._size)
        if not writer.isOpened():
            raise TightropeError(f"cannot write {self._path}; check that its folder may be written to")
        return writer
