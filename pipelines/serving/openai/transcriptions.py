"""/v1/audio/transcriptions."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

from tightrope.json_text import json_pieces
from tightrope.nodes.inputs.audio import AudioInput
from tightrope.schemas.types import TextType
from tightrope.schemas.values import Record
from tightrope.serving.exchange import Exchange, StreamedReply
from tightrope.serving.growing import GrowingOutput
from tightrope.serving.messages import Scheduling, validated
from tightrope.serving.openai.common import ModelRequest, event, event_stream, output_of, sole_input
from tightrope.serving.refusal import Refusal
from tightrope.serving.rest import Reply
from tightrope.serving.service import ItemOptions
from tightrope.serving.uploads import read_form

_LONGEST_FIELD = 256
_PLAIN_TEXT = {"content-type": "text/plain; charset=utf-8"}


class TranscriptionRequest(ModelRequest):
    """The fields of the form, besides `file`."""

    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False


async def answer(exchange: Exchange) -> Reply | StreamedReply:
    request, recording = _read(exchange)
    served = exchange.find(request.model)
    item = {sole_input(served, AudioInput, "audio"): recording}
    del recording  # The lease covers it only as long as the item does.
    output = output_of(served, TextType, "text", "heard")
    if request.stream:
        return event_stream(_events(GrowingOutput(exchange, served, item, output)))
    has_times = request.response_format not in ("json", "text")
    if has_times and "segments" not in served.outputs:
        raise Refusal(f"{request.response_format} needs the output `segments`, which {served.name} does not have")

    def encode(result: Record) -> Reply:
        text = result[output] or ""
        if request.response_format == "json":
            return Reply(json_pieces({"text": text}))
        if request.response_format == "text":
            return Reply([text, "\n"], _PLAIN_TEXT)
        if request.response_format == "verbose_json":
            segments = [{"id": number, **segment} for number, segment in enumerate(result["segments"])]
            return Reply(json_pieces({"task": "transcribe", "text": text, "segments": segments}))
        return Reply(_subtitles(result["segments"], is_vtt=request.response_format == "vtt"), _PLAIN_TEXT)

    options = ItemOptions([output, "segments"] if has_times else [output])
    return await exchange.service.infer(served, item, Scheduling(), exchange.lease, encode, options)


def _read(exchange: Exchange) -> tuple[TranscriptionRequest, bytes]:
    parts = read_form(exchange.body, exchange.http.headers.get("content-type", ""))
    exchange.body.clear()
    if "file" not in parts:
        raise Refusal("send a form with the recording as its part `file`")
    recording = parts.pop("file")
    fields = {name: content[:_LONGEST_FIELD].decode(errors="replace") for name, content in parts.items()}
    return validated(TranscriptionRequest, fields), recording


async def _events(output: GrowingOutput) -> AsyncGenerator[str]:
    texts = []
    async with aclosing(output.pieces()) as pieces:
        async for piece in pieces:
            texts.append(str(piece))
            yield event({"type": "transcript.text.delta", "delta": texts[-1]})
    yield event({"type": "transcript.text.done", "text": "".join(texts)})


def _subtitles(segments: Sequence[Mapping[str, Any]], *, is_vtt: bool) -> Iterator[str]:
    if is_vtt:
        yield "WEBVTT\n\n"
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_timestamp(segment[edge], "." if is_vtt else ",") for edge in ("start", "end"))
        text = " ".join(segment["text"].split())  # An empty line would end the cue.
        if is_vtt:
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        yield f"{number}\n{times}\n{text}\n\n"


def _timestamp(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
