"""The `decode_audio` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.sound.ports import Rate, expect_recording
from tightrope.nodes.sound.recording import Recording, open_recording, require_libraries
from tightrope.schemas.audio import Audio
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class DecodeAudio(Op):
    """Read audio as mono samples from -1 to 1, in float32 [1, samples]. Needs `tightrope[audio]`.

    It reads all that it is given, so put `split_audio` before it for long recordings.
    """

    rate: Rate = 16000
    """The samples in a second."""

    def warm(self) -> None:
        require_libraries()
        self.run(Audio(np.zeros(self.rate // 10, np.float32), 44100))

    def contract(self, audio: Type) -> Contract:
        recording = expect_recording(audio)
        count = None if recording.seconds is None else round(recording.seconds * self.rate)
        return Contract(TensorType("float32", (1, count)), recording.reader_bytes)

    def cost(self, audio: Recording | Audio) -> int:
        return super().cost(open_recording(audio))

    def run(self, audio: Recording | Audio) -> Array:
        recording = open_recording(audio)
        samples = np.zeros((1, round(recording.seconds * self.rate)), np.float32)
        unfilled = samples[0]
        for block in recording.blocks(self.rate):
            count = min(len(block), len(unfilled))
            unfilled[:count] = block[:count]
            unfilled = unfilled[count:]
        return samples
