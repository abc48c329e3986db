"""The `to_audio` op."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field

from tightrope.nodes.base import Contract, Mismatch, Op, expect
from tightrope.nodes.sound.ports import Rate, sample_count
from tightrope.nodes.sound.recording import LEAST_RATE, MOST_RATE
from tightrope.schemas.audio import Audio, AudioType
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import NumberType, Type
from tightrope.schemas.values import Array, type_of


class ToAudio(Op):
    """Make sound of a tensor of mono samples, which are clipped to the range from -1 to 1.

    The optional port `rate` takes the place of the parameter, as from `phonemize`.
    """

    rate: Rate = 16000
    """The samples in a second."""
    pause: Annotated[float, Field(ge=0, le=60)] = 0
    """Seconds of silence to add at the end."""

    def contract(self, samples: Type, rate: Type | None = None) -> Contract:
        count = sample_count(samples)
        if rate is not None:
            expect(rate, NumberType, "rate")
        is_known = count is not None and (rate is None or not self.pause)
        return Contract(AudioType((count or 0) + round(self.pause * self.rate) if is_known else None))

    def cost(self, samples: Array, rate: int | None = None) -> int:
        self.contract(type_of(samples))
        return AudioType(samples.size + round(self.pause * self._rate(rate))).nbytes

    def run(self, samples: Array, rate: int | None = None) -> Audio:
        rate = self._rate(rate)
        sound = np.zeros(samples.size + round(self.pause * rate), np.float32)
        np.clip(samples.reshape(-1), -1, 1, out=sound[: samples.size])
        if np.isnan(sound.sum()):
            raise InputError("the samples hold NaN; check the model's input")
        return Audio(sound, rate)

    def _rate(self, wired: int | None) -> int:
        if wired is not None and not LEAST_RATE <= wired <= MOST_RATE:
            raise Mismatch(f"needs a rate from {LEAST_RATE:,} to {MOST_RATE:,}", "rate", instead=f"not {wired}")
        return self.rate if wired is None else int(wired)
