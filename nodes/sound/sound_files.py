"""Reads WAV, FLAC, MP3, Ogg and the other formats of libsndfile.

libsndfile reads a file that was cut off as far as it goes, and stops early in an MP3 whose length it has guessed too
short. Either would lose words without a sign, so both are looked for here.
"""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tightrope.nodes.imaging.photo import Unusable, open_file
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

READER_BYTES = 2 * MiB
_BLOCK_SAMPLES = 1 << 15
_UNKNOWN_FRAMES = 1 << 62
_UNKNOWN_BYTES = 0x7FFF0000  # A program that writes to a pipe states a size from here up.
_TAG_BYTES = 4 * KiB
_ID3_HEADER_BYTES = 10
_SLACK_SECONDS = 0.1  # Encoders pad the ends.
_LEAD_IN_SECONDS = 0.5  # After a jump, an MP3 frame lacks the bits that earlier ones hold for it.
_SHORT_CHUNK = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")


@dataclass(frozen=True, slots=True, eq=False)
class SoundFile:
    """The reader for a file that libsndfile can read to its end."""

    source: Path | bytes
    rate: int
    frames: int
    nbytes: int = READER_BYTES

    def blocks(self, start: int, stop: int) -> Generator[Array]:
        with _opened(self.source) as (_, sound):
            lead_in = min(start, round(_LEAD_IN_SECONDS * self.rate)) if sound.format == "MP3" else 0
            if start:
                sound.seek(start - lead_in)
            for _ in _mono_blocks(sound, lead_in):
                pass
            position = start
            for block in _mono_blocks(sound, stop - start):
                position += len(block)
                yield block
        if position < stop - _SLACK_SECONDS * self.rate:
            raise Unusable(f"is cut off after {position / self.rate:.1f} of its {self.frames / self.rate:.1f} seconds")


def open_sound_file(source: Path | bytes) -> SoundFile | None:
    """Give a reader for the file, or None if libsndfile cannot read all of it."""
    if not _is_known(source):
        return None
    with _opened(source) as (file, sound):
        _require_whole(sound.extra_info)
        if sound.frames >= _UNKNOWN_FRAMES:
            return None
        frames = sound.frames
        if sound.format == "MP3" and not _has_frame_count(source):
            frames = sum(map(len, _mono_blocks(sound, frames)))
            read_bytes = file.tell()
            if frames == sound.frames and file.seek(0, os.SEEK_END) - read_bytes > _TAG_BYTES:
                return None
        return SoundFile(source, sound.samplerate, frames)


def states_its_length(source: Path | bytes) -> bool:
    """Say, from the header alone, whether `open_sound_file` is sure to give a reader."""
    if not _is_known(source):
        return False
    with _opened(source) as (_, sound):
        return bool(sound.frames < _UNKNOWN_FRAMES and (sound.format != "MP3" or _has_frame_count(source)))


def _is_known(source: Path | bytes) -> bool:
    import soundfile

    try:
        with _opened(source):
            return True
    except soundfile.LibsndfileError:
        return False


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[BinaryIO, Any]]:
    import soundfile

    class InOrder(soundfile.SoundFile):  # type: ignore[misc]
        """A sound file that is read from start to end."""

        def seekable(self) -> bool:
            return False  # Or soundfile would seek after every block, which starts an MP3 decoder afresh.

    with open_file(source) as file, InOrder(file, "r") as sound:
        yield file, sound


def _mono_blocks(sound: Any, frames: int) -> Iterator[Array]:
    while frames > 0:
        block = sound.read(min(frames, _BLOCK_SAMPLES // sound.channels), dtype="float32", always_2d=True)
        if not len(block):
            return
        frames -= len(block)
        yield block.mean(axis=1)


def _require_whole(log: str) -> None:
    """Raise Unusable if libsndfile's notes on a header say that the file ends too soon."""
    if chunk := _SHORT_CHUNK.search(log):
        stated, present = map(int, chunk.groups())
        if present + 1 < stated < _UNKNOWN_BYTES:
            raise Unusable(f"is cut off: it has {present:,} of its {stated:,} bytes of sound")
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        raise Unusable("is cut off: its last page is incomplete")


def _has_frame_count(source: Path | bytes) -> bool:
    """Say whether an MP3 file starts with the frame in which encoders state the length."""
    with open_file(source) as file:
        header = file.read(_ID3_HEADER_BYTES)
        if header.startswith(b"ID3"):  # The tag's size has seven bits in each byte.
            file.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:]))), os.SEEK_CUR)
        return re.search(rb"Xing|Info", file.read(64)) is not None
