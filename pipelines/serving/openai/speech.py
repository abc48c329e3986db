"""/v1/audio/speech."""

from __future__ import annotations

import base64
import io
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from importlib.util import find_spec
from typing import Literal

from pydantic import Field

from tightrope.nodes.inputs.text import TextInput
from tightrope.reports.media import pcm_pieces, wav_header
from tightrope.schemas.audio import Audio, AudioType
from tightrope.schemas.units import MiB
from tightrope.serving.exchange import Exchange, StreamedReply
from tightrope.serving.growing import GrowingOutput
from tightrope.serving.openai.common import ModelRequest, event, event_stream, output_of, read_json, sole_input
from tightrope.serving.refusal import Refusal
from tightrope.serving.request_memory import Lease
from tightrope.serving.rest import Reply

_RATE = 24_000  # Clients assume it for `pcm`, which has no header. Opus takes it too, and few others.
_COMPRESSED = {"mp3": ("MP3", "MPEG_LAYER_III"), "flac": ("FLAC", "PCM_16"), "opus": ("OGG", "OPUS")}
_CONTENT_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "opus": "audio/ogg",
}
_ENCODER_BYTES = 3 * MiB


class SpeechRequest(ModelRequest):
    """A text to speak. The voice is the pipeline's."""

    input: str = Field(min_length=1, max_length=4096)
    response_format: Literal["wav", "pcm", "mp3", "flac", "opus"] = "wav"
    stream_format: Literal["audio", "sse"] | None = None
    """Send each sentence as soon as it is made, as `wav` or `pcm`. The latter always is."""
    speed: float = Field(1, ge=1, le=1)


async def answer(exchange: Exchange) -> Reply | StreamedReply:
    request = read_json(SpeechRequest, exchange)
    served, wanted = exchange.find(request.model), request.response_format
    if wanted != "wav" and not (find_spec("soundfile") and find_spec("soxr")):
        raise Refusal(f"{wanted} needs tightrope[audio] on the server; ask for wav")
    item = {sole_input(served, TextInput, "text"): request.input}
    output = GrowingOutput(exchange, served, item, output_of(served, AudioType, "sound"))
    if wanted != "wav":
        exchange.lease.add(_ENCODER_BYTES)
    if wanted == "pcm" or (wanted == "wav" and request.stream_format):
        pieces = _streamed(output, has_header=wanted == "wav")
        if request.stream_format == "sse":
            return event_stream(_events(pieces))
        return StreamedReply(pieces, _CONTENT_TYPES[wanted])
    if request.stream_format == "sse":
        raise Refusal(f"{wanted} cannot be sent as events; ask for pcm or wav")
    sounds = [sound async for sound in output.pieces()]
    headers = {"content-type": _CONTENT_TYPES[wanted]}
    if wanted == "wav":
        return Reply(_wav(sounds), headers)
    return Reply([_compressed(sounds, wanted, exchange.lease)], headers)


async def _streamed(output: GrowingOutput, *, has_header: bool) -> AsyncGenerator[bytes]:
    is_first = True
    async with aclosing(output.pieces()) as sounds:
        async for sound in sounds:
            if has_header and is_first:
                yield wav_header(sound.rate, None)
            is_first = False
            for piece in pcm_pieces(sound) if has_header else map(Audio.pcm, _resampled(sound)):
                yield piece
    if has_header and is_first:
        yield wav_header(_RATE, 0)


async def _events(pieces: AsyncGenerator[bytes]) -> AsyncGenerator[str]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield event({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode("ascii")})
    yield event({"type": "speech.audio.done"})


def _wav(sounds: Sequence[Audio]) -> Iterator[bytes]:
    yield wav_header(sounds[0].rate if sounds else _RATE, sum(map(len, sounds)))
    for sound in sounds:
        yield from pcm_pieces(sound)


def _compressed(sounds: Sequence[Audio], name: str, lease: Lease) -> memoryview:
    import soundfile

    lease.add(_ENCODER_BYTES + round(3 * _RATE * sum(sound.seconds for sound in sounds)))
    container, codec = _COMPRESSED[name]
    content = io.BytesIO()
    with soundfile.SoundFile(content, "w", _RATE, 1, codec, format=container) as file:
        for sound in sounds:
            for block in _resampled(sound):
                file.write(block.samples.clip(-1, 1))
    return content.getbuffer()


def _resampled(sound: Audio) -> Iterator[Audio]:
    """Give the sound at the rate that clients assume, a second at a time."""
    import soxr

    resampler = soxr.ResampleStream(sound.rate, _RATE, 1)
    for start in range(0, len(sound), sound.rate):
        end = start + sound.rate
        yield Audio(resampler.resample_chunk(sound.samples[start:end], last=end >= len(sound)), _RATE)
