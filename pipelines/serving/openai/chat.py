"""/v1/chat/completions."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from tightrope.nodes.inputs.text import MOST_TEXT_BYTES, TextInput
from tightrope.schemas.conversation import Conversation
from tightrope.schemas.types import TextType
from tightrope.schemas.units import format_size
from tightrope.serving.exchange import Exchange, StreamedReply
from tightrope.serving.growing import GrowingOutput
from tightrope.serving.messages import Message
from tightrope.serving.openai.common import ModelRequest, event, event_stream, output_of, read_json, sole_input
from tightrope.serving.refusal import TOO_LARGE, Refusal
from tightrope.serving.rest import Reply

_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class TextPart(Message):
    """A part of a message. Only text is taken."""

    type: Literal["text"]
    text: str


class ChatMessage(Message):
    """One turn of the conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(Message):
    """What a stream has besides its text."""

    include_usage: bool | None = None


class ChatRequest(ModelRequest):
    """A conversation to continue. What is not given is as the pipeline states it."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=1024, fail_fast=True)]
    max_tokens: PositiveInt | None = None
    """It can only lower the pipeline's own."""
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    tools: Any = Field(None, description="Not supported.")
    response_format: Any = Field(None, description="Only text is supported.")

    def sampling(self) -> dict[str, Any]:
        given = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": None if self.seed is None else self.seed % (1 << 63),
        }
        return {name: value for name, value in given.items() if value is not None}


async def answer(exchange: Exchange) -> Reply | StreamedReply:
    request = read_json(ChatRequest, exchange)
    served = exchange.find(request.model)
    if request.tools or request.response_format not in (None, {"type": "text"}):
        raise Refusal("this server answers with plain text, so it takes no `tools` or `response_format`")
    conversation = Conversation(message.plain() for message in request.messages)
    if len(conversation) > MOST_TEXT_BYTES:
        raise Refusal(f"the messages are larger than {format_size(MOST_TEXT_BYTES)}, the limit for text", TOO_LARGE)
    item = {sole_input(served, TextInput, "text"): conversation}
    output = GrowingOutput(exchange, served, item, output_of(served, TextType, "text", "reply"), request.sampling())
    completion = _Completion(
        served.name, output, [request.stop] if isinstance(request.stop, str) else request.stop or []
    )
    if request.stream:
        return event_stream(completion.events(bool(request.stream_options and request.stream_options.include_usage)))
    return Reply([json.dumps(await completion.whole())])


class _Completion:
    """One answer, in either of its two forms."""

    def __init__(self, model: str, output: GrowingOutput, stops: Sequence[str]) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._output, self._stops = output, stops
        self._met_a_stop = False

    async def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join([text async for text in self._texts()])}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage()}

    async def events(self, include_usage: bool) -> AsyncGenerator[str]:
        head = {**self._head, "object": "chat.completion.chunk"}
        role = {"role": "assistant"}  # Only the first event has it.
        async with aclosing(self._texts()) as texts:
            async for text in texts:
                choice = {"index": 0, "delta": {**role, "content": text}, "finish_reason": None}
                yield event({**head, "choices": [choice]})
                role = {}
        yield event({**head, "choices": [{"index": 0, "delta": role, "finish_reason": self._finish_reason()}]})
        if include_usage:
            yield event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _texts(self) -> AsyncGenerator[str]:
        """Give the text up to the first stop. What may be the start of one is held back until that is known."""
        held = ""
        async with aclosing(self._output.pieces()) as pieces:
            async for piece in pieces:
                ready, held, self._met_a_stop = split_at_stop(held + str(piece), self._stops)
                if ready:
                    yield ready
                if self._met_a_stop:
                    return
        if held:
            yield held

    def _finish_reason(self) -> str:
        reached_limit = any(usage.reached_limit for usage in self._output.options.usage)
        return "length" if reached_limit and not self._met_a_stop else "stop"

    def _usage(self) -> dict[str, int] | None:
        """Give the counts of tokens. A generation that was cut short by a stop has none."""
        if not (usages := self._output.options.usage):
            return None
        prompt, new = sum(usage.prompt_tokens for usage in usages), sum(usage.new_tokens for usage in usages)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def split_at_stop(text: str, stops: Sequence[str]) -> tuple[str, str, bool]:
    """Give the text that may be sent, the end of it that may be the start of a stop, and whether there is a stop."""
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)], "", True
    for start in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start], text[start:], False
    return text, "", False
