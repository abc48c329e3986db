"""The `split_audio` op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.sound.ports import expect_recording
from tightrope.nodes.sound.recording import Recording, open_recording, require_libraries
from tightrope.schemas.audio import Audio, RecordingType
from tightrope.schemas.types import ListType, NumberType, RecordType, Type
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array, Record

_RATE = 8000  # Enough to tell speech from a pause.
_FRAMES_A_SECOND = 50
_PAUSE_FRAMES = 15  # Longer than the gap inside any word.
_SILENCE = 1e-4**2  # The power of a few steps of 16-bit samples.
_STEADY = 2.0  # Speech, even under loud noise, varies in power by more than this.
_LEVEL_FRAMES = 5


class SplitAudio(Op):
    """Divide audio at its pauses into stretches, for `for_each`: a list of `{start, end, audio}`, in seconds.

    Each cut falls at the quietest moment in the last third of a stretch, so words stay whole. The recording is read
    through once, and none of its samples are kept. Needs `tightrope[audio]`.
    """

    max_seconds: Annotated[float, Field(ge=1, le=3600)] = 30
    """The longest that a stretch may be."""
    keep_silence: bool = False
    """Also give the stretches that hold only silence, or a steady hiss or hum."""

    def warm(self) -> None:
        require_libraries()

    def contract(self, audio: Type) -> Contract:
        recording = expect_recording(audio)
        seconds = recording.seconds
        longest = RecordingType(min(seconds or math.inf, self.max_seconds), recording.reader_bytes)
        stretch = RecordType({"start": NumberType(), "end": NumberType(), "audio": longest})
        most = (
            None if seconds is None else 1 if seconds <= self.max_seconds else math.ceil(2 * seconds / self.max_seconds)
        )
        return Contract(ListType(stretch, most), recording.reader_bytes + MiB + 64 * self._most_frames)

    def cost(self, audio: Recording | Audio) -> int:
        return super().cost(open_recording(audio))

    def run(self, audio: Recording | Audio) -> list[Record]:
        recording, stretches, first = open_recording(audio), [], 0
        for powers in self._stretches(recording):
            start, end = first / _FRAMES_A_SECOND, min(recording.seconds, (first + len(powers)) / _FRAMES_A_SECOND)
            if self.keep_silence or not _is_silent(powers):
                stretches.append(Record(start=start, end=round(end, 3), audio=recording.stretch(start, end)))
            first += len(powers)
        return stretches

    @property
    def _most_frames(self) -> int:
        return int(self.max_seconds * _FRAMES_A_SECOND)

    def _stretches(self, recording: Recording) -> Iterator[Array]:
        """Give the power of each frame, a stretch at a time."""
        most = self._most_frames
        least_left = most // 10  # A scrap at the end would have too little context to be understood.
        waiting = np.zeros(0, np.float32)
        for powers in _frame_powers(recording):
            waiting = np.concatenate([waiting, powers])
            while len(waiting) > most + least_left:
                cut = _quietest(waiting, 2 * most // 3, most)
                yield waiting[:cut]
                waiting = waiting[cut:]
        if len(waiting) > most:
            cut = _quietest(waiting, 2 * most // 3, len(waiting) - least_left)
            yield waiting[:cut]
            waiting = waiting[cut:]
        if len(waiting):
            yield waiting


def _frame_powers(recording: Recording) -> Iterator[Array]:
    size, left = _RATE // _FRAMES_A_SECOND, np.zeros(0, np.float32)
    for block in recording.blocks(_RATE):
        samples = np.concatenate([left, block])
        whole = len(samples) // size * size
        yield samples[:whole].reshape(-1, size).var(axis=1)
        left = samples[whole:]
    if len(left):
        yield left.var(keepdims=True)


def _averages(powers: Array, frames: int, mode: str) -> Array:
    averages: Array = np.convolve(powers, np.full(frames, 1 / frames), mode)  # type: ignore[call-overload]
    return averages


def _quietest(powers: Array, first: int, last: int) -> int:
    """Give the frame in the middle of the quietest pause from `first` to `last`, or of the latest among equals."""
    candidates = _averages(powers, _PAUSE_FRAMES, "same")[first : last + 1]
    return last - int(candidates[::-1].argmin())


def _is_silent(powers: Array) -> bool:
    levels = _averages(powers, _LEVEL_FRAMES, "valid")
    loudest = levels.max()
    return bool(loudest < _SILENCE or loudest < _STEADY * np.sort(levels)[len(levels) // 10])
