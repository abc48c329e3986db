"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from http import HTTPStatus
from itertools import chain

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tightrope.json_text import json_pieces
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.values import Record
from tightrope.serving.allowance import Lease
from tightrope.serving.limits import CHUNK_BYTES
from tightrope.serving.messages import Scheduling, validated
from tightrope.serving.openapi import openapi
from tightrope.serving.refusal import Refusal
from tightrope.serving.rest import JSON_LENGTH, Reply, read_request, reply_to
from tightrope.serving.served import Served
from tightrope.serving.service import Service
from tightrope.serving.uploads import read_upload

_PROBES = ("/v2/health/live", "/v2/health/ready")  # They need no token.
_ADVICE = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 503: {"retry-after": "1"}}
_Answer = Callable[[Service, Served, Request, bytearray, Lease], Awaitable[Reply]]


def application(service: Service) -> ASGIApp:
    def get(path: str, content: Callable[[Mapping[str, str]], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            return _json(content(request.path_params))

        return Route(path, endpoint)

    async def ready(_: Request) -> Response:
        return _json({"ready": not service.is_draining}, 503 if service.is_draining else 200)

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"there is no {request.method} {request.scope['path'][:200]}; /openapi.json lists the routes"
        return _json({"error": message}, error.status_code, error.headers)

    async def refused(request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, Refusal)
        named = {"input": request.state.label} if hasattr(request.state, "label") else {}
        return _json({**named, "error": str(refusal)}, refusal.status, _ADVICE.get(refusal.status))

    description = cache(lambda: openapi(service))
    routes = [
        get(_PROBES[0], lambda _: {"live": True}),
        Route(_PROBES[1], ready),
        get("/v2", lambda _: service.metadata),
        get("/openapi.json", lambda _: description()),
        Route("/metrics", metrics),
        Route("/run/{name}", _Inference(service, _answer_upload), methods=["POST"]),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{wanted_version}"):
        routes += [
            get(model, lambda named: service.find(**named).metadata()),
            get(f"{model}/ready", lambda named: {"name": service.find(**named).name, "ready": True}),
            Route(f"{model}/infer", _Inference(service, _answer_protocol), methods=["POST"]),
        ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route, Refusal: refused})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        handler: ASGIApp = app
        try:
            if scope["path"] not in _PROBES:
                service.authorize(Headers(scope=scope).get("authorization", ""))
        except Refusal as refusal:
            handler = await refused(Request(scope), refusal)
        await handler(scope, receive, send)

    return guarded


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content) + "\n", status, headers, "application/json")


async def _answer_protocol(service: Service, served: Served, http: Request, body: bytearray, lease: Lease) -> Reply:
    request, item = read_request(served, body, _length(http, JSON_LENGTH), lease)
    body.clear()
    encode = partial(reply_to, served, request, lease)
    return await service.infer(served, item, request.parameters or Scheduling(), lease, encode)


async def _answer_upload(service: Service, served: Served, http: Request, body: bytearray, lease: Lease) -> Reply:
    for name in http.query_params.keys() - Scheduling.model_fields.keys():
        raise Refusal(f"there is no parameter {name[:100]!r}{did_you_mean(name[:100], Scheduling.model_fields)}")
    defaults = validated(Scheduling, dict(http.query_params))
    if defaults.sequence_id == "0":
        defaults.sequence_id = 0
    http.state.label, item = read_upload(served, body, http.headers.get("content-type", ""), lease)
    body.clear()

    def encode(result: Record) -> Reply:
        return Reply(chain(json_pieces({"input": http.state.label, "outputs": result}), "\n"))

    return await service.infer(served, item, defaults, lease, encode)


def _length(request: Request, header: str) -> int | None:
    if (text := request.headers.get(header)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise Refusal(f"the header {header} must be a number of bytes")
    return int(text)


class _Inference:
    """One request from its headers to the end of its answer, all under one lease."""

    def __init__(self, service: Service, answer: _Answer) -> None:
        self._service = service
        self._answer = partial(answer, service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        # Cancelled when the client leaves, or when draining has taken too long. Either way nothing more is sent.
        with suppress(asyncio.CancelledError), service.counted("http") as visit:
            served = service.find(**request.path_params)
            visit.name = served.name
            if request.headers.get("content-encoding", "identity").lower() != "identity":
                raise Refusal("compressed requests are not taken; send it as it is", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            length = _length(request, "content-length") or 0
            service.check_size(length)
            with await service.admit(2 * length + service.answer_bytes(served)) as lease:
                body = await self._read(request, length, lease)
                watcher = asyncio.create_task(_cancel_on_disconnect(receive, asyncio.current_task()))
                try:
                    reply = await self._answer(served, request, body, lease)
                    await _send_all_but_the_end(reply, send)
                finally:
                    watcher.cancel()
                await send({"type": "http.response.body"})

    async def _read(self, request: Request, paid: int, lease: Lease) -> bytearray:
        body = bytearray()
        try:
            async with asyncio.timeout(self._service.limits.client_seconds):
                async for chunk in request.stream():
                    if (size := len(body) + len(chunk)) > paid:  # It came in chunks, with no length stated.
                        self._service.check_size(size)
                        lease.add(2 * (size - paid))
                        paid = size
                    body += chunk
        except TimeoutError:
            raise self._service.too_slow() from None
        except ClientDisconnect:
            raise asyncio.CancelledError from None
        return body


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[object] | None) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    assert task
    task.cancel()


async def _send_all_but_the_end(reply: Reply, send: Send) -> None:
    """JSON is made as fast as the client takes it, so a large tensor is never text all at once."""
    chunks = _chunks(reply.pieces)
    first, headers = next(chunks), dict(reply.headers)
    if len(first) < CHUNK_BYTES:
        headers["content-length"] = str(len(first))
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
    for chunk in chain([first], chunks):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if len(chunk) == CHUNK_BYTES:
            await asyncio.sleep(0)  # Other requests go on meanwhile.


def _chunks(pieces: Iterable[str | memoryview]) -> Iterator[bytes]:
    """All are full but the last."""
    chunk = bytearray()
    for piece in pieces:
        rest = memoryview(piece.encode()) if isinstance(piece, str) else piece
        while (room := CHUNK_BYTES - len(chunk)) <= len(rest):
            yield bytes(chunk) + rest[:room]
            chunk, rest = bytearray(), rest[room:]
        chunk += rest
    yield bytes(chunk)
