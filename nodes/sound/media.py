"""Reads M4A, WebM, the sound of a video and whatever else FFmpeg can, through PyAV.

PyAV runs in a process of its own, media_decoder.py. Imported here, it would take 17 MiB for good from every pipeline
that might one day be given such a file.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np

from tightrope.nodes.imaging.photo import Unusable
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_DECODER = Path(__file__).with_name("media_decoder.py")
_CODE_BYTES = 40 * MiB
_HEAP_BYTES = 32 * MiB  # The decoder is held to this.
READER_BYTES = _CODE_BYTES + _HEAP_BYTES
_BLOCK_BYTES = 64 * KiB


@dataclass(frozen=True, slots=True, eq=False)
class SoundTrack:
    """The reader for the first track of sound in a file."""

    source: Path | bytes
    rate: int
    frames: int
    nbytes: int = READER_BYTES

    def blocks(self, start: int, stop: int) -> Generator[Array]:
        with _decoder(self.source, self.rate, start, stop) as output:
            while block := output.read(_BLOCK_BYTES):
                yield np.frombuffer(block, np.float32)


def open_media(source: Path | bytes) -> SoundTrack:
    """Give a reader for the file, or raise Unusable."""
    if find_spec("av") is None:
        raise Unusable(
            "is not a WAV, FLAC, MP3 or Ogg file that states its length; "
            "for M4A, video and other formats, run `pip install 'tightrope[media]'`"
        )
    with _decoder(source) as output:
        answer = output.read()
    return SoundTrack(source, *map(int, answer.split()))


@contextmanager
def _decoder(source: Path | bytes, *arguments: int) -> Iterator[IO[bytes]]:
    """Start the decoder, and give its output. It gets the open file, so that no name is ever taken for a URL."""
    with ExitStack() as stack:
        file: IO[bytes]
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb"))
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(source)
            file.seek(0)
        errors = stack.enter_context(tempfile.TemporaryFile())
        command = [sys.executable, "-P", str(_DECODER), *map(str, (_HEAP_BYTES, *arguments))]
        process = stack.enter_context(subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=errors))
        stack.callback(process.kill)
        assert process.stdout
        yield process.stdout
        if process.wait():
            errors.seek(0)
            lines = errors.read().decode(errors="replace").splitlines()
            raise Unusable(lines[-1] if lines else f"stopped its decoder, with the status {process.returncode}")
