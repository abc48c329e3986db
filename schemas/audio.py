"""Sound as a value, and the types of sound."""

from __future__ import annotations

import io
import wave
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tightrope.schemas.types import Dim, Type
from tightrope.schemas.values import Array, Typed

_TYPICAL_SAMPLES = 1 << 17
_FULL_SCALE = 32767
_SAMPLES_AT_ONCE = 1 << 16


@dataclass(frozen=True, slots=True)
class RecordingType(Type):
    """An `audio` input, or a stretch of one, as its header describes it."""

    seconds: float | None = None
    reader_bytes: int = 0  # What its decoder holds while it is being read.

    @property
    def nbytes(self) -> int:
        return 256

    def __str__(self) -> str:
        return "audio that is not decoded yet"


@dataclass(frozen=True, slots=True)
class AudioType(Type):
    """Decoded sound, with its rate."""

    samples: Dim = None

    @property
    def nbytes(self) -> int:
        return 4 * (_TYPICAL_SAMPLES if self.samples is None else self.samples)

    def __str__(self) -> str:
        return "sound"


@dataclass(frozen=True, slots=True, eq=False)
class Audio(Typed):
    """Mono sound: float32 `samples` from -1 to 1, at `rate` of them a second."""

    samples: Array = field(repr=False)
    rate: int

    @property
    def type(self) -> AudioType:
        return AudioType(len(self.samples))

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, part: slice) -> Audio:
        return Audio(self.samples[part], self.rate)

    def pcm(self) -> bytes:
        """Give the samples as little-endian 16-bit integers."""
        starts = range(0, len(self.samples), _SAMPLES_AT_ONCE)
        blocks = (np.clip(self.samples[start : start + _SAMPLES_AT_ONCE], -1, 1) for start in starts)
        return b"".join(np.rint(block * _FULL_SCALE).astype("<i2").tobytes() for block in blocks)

    def wav(self) -> bytes:
        """Give the content of a 16-bit WAV file."""
        content = io.BytesIO()
        with wave.open(content, "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(self.rate)
            file.writeframes(self.pcm())
        return content.getvalue()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.samples, dtype=dtype, copy=copy)
