"""What OpenAI's routes share: finding a pipeline's input and output, errors, and server-sent events."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any, TypeVar

from pydantic import Field

from tightrope.nodes.input_kind import InputKind
from tightrope.schemas.types import UNKNOWN, ListType, Type
from tightrope.serving.exchange import Exchange, StreamedReply
from tightrope.serving.messages import Message, validated
from tightrope.serving.refusal import Refusal
from tightrope.serving.rest import parsed_json
from tightrope.serving.served import Served

PREFIX = "/v1/"


class ModelRequest(Message):
    """A request to one of the routes. Keys that are not listed are ignored."""

    model: str = Field(max_length=256)
    """The name of a pipeline."""


_R = TypeVar("_R", bound=ModelRequest)


def read_json(kind: type[_R], exchange: Exchange) -> _R:
    request = validated(kind, parsed_json(exchange.body, len(exchange.body), exchange.lease))
    exchange.body.clear()
    return request


def sole_input(served: Served, kind: type[InputKind], what: str) -> str:
    """Give the name of the pipeline's input, or raise Refusal unless it has just one, of this kind."""
    name, *others = served.inputs
    if others or not isinstance(served.inputs[name], kind):
        raise Refusal(f"this route needs a pipeline whose only input is {what}, and {served.name} is not one")
    return name


def output_of(served: Served, kind: type[Type], *usual_names: str) -> str:
    """Give the name of an output of this type, or of a list of them. One with a usual name is preferred."""
    for name in (*usual_names, *served.outputs):
        found = served.outputs.get(name)
        found = found.element if isinstance(found, ListType) else found
        if isinstance(found, kind) or (found == UNKNOWN and name in usual_names):
            return name
    raise Refusal(f"this route needs a pipeline that gives {kind()}, and {served.name} does not")


def error_of(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": None}}


def event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"


def event_stream(events: AsyncGenerator[str]) -> StreamedReply:
    return StreamedReply(events, "text/event-stream", lambda refusal: event(error_of(refusal)))
