"""The `audio` input."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from tightrope.nodes.input_kind import InputKind
from tightrope.nodes.sound import recording
from tightrope.nodes.sound.recording import Recording
from tightrope.nodes.sound.sound_files import READER_BYTES
from tightrope.schemas.audio import AudioType, RecordingType
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, Type

_ORDINARY_SECONDS = 10


class AudioInput(InputKind):
    """A recording: a path, a file's bytes, or (samples, rate). Only its header is read until `decode_audio`."""

    max_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Plan for recordings this long, and refuse longer ones."""

    suffixes = (
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff"),
        *(".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4", ".mov", ".mkv", ".avi"),
    )

    def declared_type(self) -> Type:
        return RecordingType()

    def example_type(self) -> Type:
        return RecordingType(self.max_seconds or _ORDINARY_SECONDS, 2 * READER_BYTES)

    def accepts(self, given: Type) -> bool:
        return given == UNKNOWN or isinstance(given, RecordingType | AudioType)

    def describe(self) -> str:
        return "audio"

    def describe_files(self) -> str:
        return "recordings"

    def warm(self) -> None:
        recording.require_libraries()

    def peek(self, given: Any) -> Type:
        opening_bytes = self.cost(given)
        if opening_bytes > READER_BYTES:  # Its length takes a decoder to find, and no room is reserved for one yet.
            return RecordingType(self.max_seconds or _ORDINARY_SECONDS, opening_bytes + READER_BYTES)
        return self.run(given).type

    def cost(self, given: Any) -> int:
        recording.require_libraries()
        return recording.opening_bytes(given)

    def run(self, given: Any) -> Recording:
        opened = recording.open_recording(given)
        if self.max_seconds is not None and opened.seconds > self.max_seconds:
            raise InputError(
                f"{opened.name} lasts {opened.seconds:.2f} seconds; this input's `max_seconds` is {self.max_seconds:g}"
            )
        return opened

    def advice_for_large(self, header: Type) -> str:
        return "`split_audio` reads a long recording a stretch at a time"
