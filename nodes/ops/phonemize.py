"""The `phonemize` op."""

from __future__ import annotations

import sys
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, PrivateAttr, ValidationError

from tightrope.nodes.base import Context, Contract, Op, UnknownModel, expect
from tightrope.nodes.sound import espeak
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.spec import Location
from tightrope.schemas.types import NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import Record

_START, _END, _GAP = "^", "$", "_"
_BYTES_PER_CHARACTER = 2048  # One symbol may be read as several words.


class _Sound(BaseModel):
    sample_rate: PositiveInt


class _Espeak(BaseModel):
    voice: str = Field(pattern=r"^\w[\w+-]*(/[\w+-]+)?$")


class _Scales(BaseModel):
    noise_scale: float = 0.667
    length_scale: float = 1
    noise_w: float = 0.8


class _Voice(BaseModel):
    """What is needed of a Piper voice's .onnx.json."""

    audio: _Sound
    espeak: _Espeak
    inference: _Scales = _Scales()
    phoneme_type: str = "espeak"
    phoneme_map: dict[str, list[str]] = {}
    phoneme_id_map: dict[str, list[int]]
    num_speakers: int = 1
    speaker_id_map: dict[str, int] = {}


class Phonemize(Op):
    """Turn text into the inputs of a Piper voice: `input`, `input_lengths`, `scales` and `sid`. It also gives the
    `phonemes` as text, and the voice's `rate` for `to_audio`.

    It runs the program espeak-ng, which must be installed.
    """

    model: str | None = None
    """The voice's name under `models`. Its settings are in the .onnx.json file beside it."""
    file: Location | None = None
    """That file, if it is somewhere else."""
    speed: float = Field(default=1, ge=0.25, le=4)
    """How fast to speak, against the voice's own pace."""
    speaker: NonNegativeInt | str = 0
    """A number or a name, for a voice that has several."""

    _voice: _Voice = PrivateAttr()

    def bind(self, context: Context) -> Self:
        espeak.require_installed()
        path = context.find(self.file or self._file_beside_model(context))
        try:
            context.require_room(32 * path.stat().st_size, str(path))
            voice = _Voice.model_validate_json(path.read_bytes())
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the file"
            raise ValueError(f"{path} is not a Piper voice's .onnx.json ({where}: {first['msg']})") from None
        if voice.phoneme_type != "espeak" or not voice.phoneme_id_map.keys() >= {_START, _END, _GAP}:
            raise ValueError(f"{path} is for a voice that does not take espeak-ng's phonemes")
        speaker = voice.speaker_id_map.get(self.speaker) if isinstance(self.speaker, str) else self.speaker
        if speaker is None or speaker >= max(1, voice.num_speakers):
            hint = did_you_mean(str(self.speaker), voice.speaker_id_map)
            raise ValueError(f"there is no speaker {self.speaker!r} among the voice's {voice.num_speakers}{hint}")
        bound = self.model_copy(update={"speaker": speaker})
        bound._voice = voice
        return bound

    def _file_beside_model(self, context: Context) -> str:
        if self.model is None:
            raise ValueError("give `model`, the name of a Piper voice under `models`; or `file`, its .onnx.json")
        if self.model not in context.models:
            raise UnknownModel(self.model, context.models)
        if not (location := context.models[self.model].location).endswith(".onnx"):
            raise ValueError(f"model {self.model!r} is not named by its .onnx file, so give `file`, its .onnx.json")
        return f"{location}.json"

    def contract(self, text: Type) -> Contract:
        expect(text, TextType)
        one = TensorType("int64", (1,))
        tensors = {"input": TensorType("int64", (1, None)), "input_lengths": one, "sid": one}
        fields = {**tensors, "scales": TensorType("float32", (3,)), "phonemes": TextType(), "rate": NumberType()}
        return Contract(RecordType(fields), espeak.PROCESS_BYTES)

    def cost(self, text: str) -> int:
        return espeak.PROCESS_BYTES + sys.getsizeof(text) + _BYTES_PER_CHARACTER * len(text)

    def run(self, text: str) -> Record:
        if not isinstance(text, str):
            raise InputError(f"needs text, not {type(text).__name__}")
        voice, scales = self._voice, self._voice.inference
        phonemes = espeak.phonemes_of(text, voice.espeak.voice)
        mapped = (own for phoneme in phonemes for own in voice.phoneme_map.get(phoneme, [phoneme]))
        known = [_START, *(phoneme for phoneme in mapped if phoneme in voice.phoneme_id_map)]
        symbols = [*(symbol for phoneme in known for symbol in (phoneme, _GAP)), _END]
        ids = [number for symbol in symbols for number in voice.phoneme_id_map[symbol]]
        return Record(
            input=np.array([ids], np.int64),
            input_lengths=np.array([len(ids)], np.int64),
            sid=np.array([self.speaker], np.int64),
            scales=np.array([scales.noise_scale, scales.length_scale / self.speed, scales.noise_w], np.float32),
            phonemes=phonemes,
            rate=voice.audio.sample_rate,
        )
