"""An audio input, of which only the header has been read."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Protocol

import numpy as np

from tightrope.nodes.imaging.photo import Unusable, blaming, open_file
from tightrope.nodes.sound import media, sound_files
from tightrope.schemas.audio import Audio, RecordingType
from tightrope.schemas.errors import InputError
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array, Typed

LEAST_RATE, MOST_RATE = 1000, 768_000
_MOST_CHANNELS = 64
_BLOCK_FRAMES = 8192
_RESAMPLER_BYTES = 2 * MiB
_FORMS = "a path, a file's bytes or (samples, rate)"


class SampleReader(Protocol):
    """A source of samples. It holds no open file between calls."""

    @property
    def rate(self) -> int: ...

    @property
    def frames(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The most memory that `blocks` holds."""

    def blocks(self, start: int, stop: int) -> Generator[Array]:
        """Give these frames as short blocks of mono float32."""


@dataclass(frozen=True, slots=True, eq=False)
class Recording(Typed):
    """The frames from `start` to `stop` of an audio input. It holds no samples: the caller owns the source."""

    reader: SampleReader = field(repr=False)
    name: str  # For messages.
    start: int
    stop: int

    @property
    def rate(self) -> int:
        return self.reader.rate

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.rate

    @property
    def type(self) -> RecordingType:
        return RecordingType(self.seconds, self.reader.nbytes + _RESAMPLER_BYTES)

    def stretch(self, start: float, end: float) -> Recording:
        """Give the part between two times, in seconds from this one's start."""
        first, last = (min(self.stop, self.start + round(time * self.rate)) for time in (start, end))
        return replace(self, start=first, stop=last)

    def blocks(self, rate: int) -> Iterator[Array]:
        """Give the sound in short blocks of mono float32, at `rate`. Damage raises InputError."""
        import soxr

        resampler = None if rate == self.rate else soxr.ResampleStream(self.rate, rate, 1)
        with blaming(self.name), closing(self.reader.blocks(self.start, self.stop)) as blocks:
            for block in blocks:
                if not np.isfinite(block).all():
                    raise Unusable("has samples that are not numbers")
                yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def __str__(self) -> str:
        return self.name


def require_libraries() -> None:
    """Import what reading needs, or raise InputError to say how to install it."""
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ImportError as error:
        raise InputError("reading audio needs soundfile and soxr; run `pip install 'tightrope[audio]'`") from error


def opening_bytes(given: object) -> int:
    """Give the memory that `open_recording` will take, without starting a decoder's process."""
    if not isinstance(given, str | os.PathLike | bytes | bytearray | memoryview):
        return RecordingType().nbytes
    source, name = _stored(given)
    with blaming(name):
        return sound_files.READER_BYTES if sound_files.states_its_length(source) else media.READER_BYTES


def open_recording(given: object) -> Recording:
    """Read the header of a path, bytes, an Audio or (samples, rate). Raises InputError, naming the file and cause."""
    require_libraries()
    if isinstance(given, Recording):
        return given
    if isinstance(given, Audio):
        given = given.samples, given.rate
    reader: SampleReader
    if isinstance(given, tuple | list) and len(given) == 2:
        reader, name = _ArrayReader.checked(*given), "the audio array"
    else:
        source, name = _stored(given)
        with blaming(name):
            with open_file(source) as file:
                if not file.read(1):
                    raise Unusable("is empty")
            reader = sound_files.open_sound_file(source) or media.open_media(source)
            if not reader.frames:
                raise Unusable("has no sound in it")
    if not LEAST_RATE <= reader.rate <= MOST_RATE:
        raise InputError(f"{name} has {reader.rate:,} samples a second; it must be {LEAST_RATE:,} to {MOST_RATE:,}")
    return Recording(reader, name, 0, reader.frames)


def _stored(given: object) -> tuple[Path | bytes, str]:
    if isinstance(given, str | os.PathLike):
        return Path(os.fsdecode(given)), os.fsdecode(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given), "the audio data"
    raise InputError(f"audio must be {_FORMS}, not {type(given).__name__}")


@dataclass(frozen=True, slots=True, eq=False)
class _ArrayReader:
    """The reader for samples that the caller holds."""

    samples: Array  # [frames, channels]
    rate: int
    nbytes: int = _BLOCK_FRAMES * _MOST_CHANNELS

    @classmethod
    def checked(cls, given: object, rate: object) -> _ArrayReader:
        if not isinstance(rate, Real) or not float(rate).is_integer():
            raise InputError(f"audio must be {_FORMS}, with a whole number as the rate")
        samples = np.asarray(given)
        if samples.ndim == 1:
            samples = samples[:, None]
        elif samples.ndim == 2 and 0 < len(samples) < samples.shape[1]:
            samples = samples.T  # Libraries differ on which axis has the channels.
        is_sound = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
        if not is_sound or samples.ndim != 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
            raise InputError(
                "samples must be floats from -1 to 1, int16 or int32, as [frames] or [frames, channels], "
                f"but these are {samples.dtype} {list(np.shape(given))}"  # type: ignore[call-overload]
            )
        return cls(samples, int(float(rate)))

    @property
    def frames(self) -> int:
        return len(self.samples)

    def blocks(self, start: int, stop: int) -> Generator[Array]:
        full_scale = 1 if self.samples.dtype.kind == "f" else -np.iinfo(self.samples.dtype).min
        for first in range(start, stop, _BLOCK_FRAMES):
            block = self.samples[first : min(stop, first + _BLOCK_FRAMES)]
            yield block.mean(axis=1, dtype=np.float32) / np.float32(full_scale)
