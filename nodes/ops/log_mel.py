"""The `log_mel` op."""

from __future__ import annotations

import math
from functools import cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, PositiveInt

from tightrope.nodes.base import Context, Contract, Mismatch, Op, UnknownModel
from tightrope.nodes.sound.ports import sample_count
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array, type_of

_RATE, _WINDOW, _HOP = 16000, 400, 160
_FRAMES_AT_ONCE = 100
_FLOOR, _RANGE = -10, 8  # In powers of ten.
# Slaney's mel scale is linear up to a knee, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class LogMel(Op):
    """Turn samples at 16 kHz into Whisper's log-mel spectrogram, float32 [1, bands, 100 for each second]."""

    bands: int = Field(default=80, ge=1, le=128)
    """The number of mel bands."""
    seconds: PositiveInt = 30
    """Pad with silence to this length. Longer sound is refused."""
    model: str | None = None
    """A name under `models`, whose input then gives `bands` and `seconds`."""

    def bind(self, context: Context) -> Self:
        if self.model is None:
            return self
        if self.model not in context.models:
            raise UnknownModel(self.model, context.models)
        features = context.models[self.model].inputs.get("input_features")
        if features is None or len(features.shape or ()) != 3:
            raise ValueError(f"model {self.model!r} has no input `input_features` [1, bands, frames], as Whisper has")
        _, bands, frames = features.shape or ()
        seconds = frames * _HOP // _RATE if frames else self.seconds
        return self.model_copy(update={"bands": bands or self.bands, "seconds": seconds})

    def warm(self) -> None:
        self.run(np.zeros((1, _WINDOW), np.float32))

    def contract(self, samples: Type) -> Contract:
        count, most = sample_count(samples), self.seconds * _RATE
        if count is not None and count > most:
            raise Mismatch(
                f"takes up to {self.seconds} seconds at 16 kHz",
                instead=f"not {count / _RATE:.2f}",
                advice="divide the recording with `split_audio`",
            )
        return Contract(TensorType("float32", (1, self.bands, most // _HOP)), 8 * most + 2 * MiB)

    def run(self, samples: Array) -> Array:
        self.contract(type_of(samples))
        padded = np.zeros(self.seconds * _RATE, np.float32)
        padded[: samples.size] = samples.ravel()
        frames = sliding_window_view(np.pad(padded, _WINDOW // 2, "reflect"), _WINDOW)[::_HOP][:-1]
        window = np.hanning(_WINDOW + 1)[:-1]
        features = np.full((self.bands, len(frames)), _FLOOR, np.float32)
        for start in range(0, min(len(frames), (samples.size + _WINDOW) // _HOP + 1), _FRAMES_AT_ONCE):
            chosen = slice(start, start + _FRAMES_AT_ONCE)
            powers = np.square(np.abs(np.fft.rfft(frames[chosen] * window)))
            # Not a matrix product, for which numpy would start threads that keep buffers of their own.
            mels = np.einsum("bf,tf->bt", _filters(self.bands), powers)
            features[:, chosen] = np.log10(np.maximum(mels, 10.0**_FLOOR))
        np.maximum(features, features.max() - _RANGE, out=features)
        features += 4
        features /= 4
        return features[None]


@cache
def _filters(bands: int) -> Array:
    """Give a triangle of unit area over the frequencies for each band."""
    mels = np.linspace(0, _KNEE_MELS + math.log(_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, bands + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    corners = zip(edges, edges[1:], edges[2:], strict=False)
    return np.array([np.interp(hertz, (low, peak, high), (0, 2 / (high - low), 0)) for low, peak, high in corners])
