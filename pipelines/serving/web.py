"""The HTTP routes."""

from __future__ import annotations

import asyncio
import json
import mmap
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
from tightrope.serving.limits import CHUNK_BYTES
from tightrope.serving.messages import Scheduling, validated
from tightrope.serving.openapi import openapi
from tightrope.serving.refusal import Refusal, server_fault
from tightrope.serving.request_memory import Lease
from tightrope.serving.rest import JSON_LENGTH, Reply, read_request, reply_to
from tightrope.serving.served import Served
from tightrope.serving.service import Service
from tightrope.serving.uploads import read_upload

_PROBES = ("/v2/health/live", "/v2/health/ready")  # They need no token.
_ADVICE = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_Answer = Callable[[Service, Served, Request, bytearray, Lease], Awaitable[Reply]]


def application(service: Service) -> ASGIApp:
    """Build the ASGI application that answers for the service."""

    def get(path: str, content: Callable[[Mapping[str, str]], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            return _json(content(request.path_params))

        return Route(path, endpoint)

    async def ready(_: Request) -> Response:
        is_ready = service.is_ready()
        return _json({"ready": is_ready}, 200 if is_ready else 503)

    async def model_ready(request: Request) -> Response:
        name = service.find(**request.path_params).name
        if trouble := service.trouble_with(name):
            return _json({"name": name, "ready": False, "error": trouble}, 503)
        return _json({"name": name, "ready": True})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"there is no {request.method} {request.scope['path'][:200]}; /openapi.json lists the routes"
        return _json({"error": message}, error.status_code, error.headers)

    async def refused(request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, Refusal)
        named = {"input": request.state.label} if hasattr(request.state, "label") else {}
        headers = dict(_ADVICE.get(refusal.status, {}))
        if refusal.closes_connection:
            headers["connection"] = "close"
        return _json({**named, "error": str(refusal)}, refusal.status, headers)

    async def failed(request: Request, error: Exception) -> Response:
        return await refused(request, server_fault(error))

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
            Route(f"{model}/ready", model_ready),
            Route(f"{model}/infer", _Inference(service, _answer_protocol), methods=["POST"]),
        ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route, Refusal: refused, Exception: failed})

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
    """Answer a request of the Open Inference Protocol."""
    request, item = read_request(served, body, _length(http, JSON_LENGTH), lease)
    body.clear()
    encode = partial(reply_to, served, request, lease)
    return await service.infer(served, item, request.parameters or Scheduling(), lease, encode)


async def _answer_upload(service: Service, served: Served, http: Request, body: bytearray, lease: Lease) -> Reply:
    """Answer a request of the plain route, /run/NAME."""
    unknown = [name[:100] for name in http.query_params if name not in Scheduling.model_fields]
    if unknown:
        raise Refusal(f"there is no parameter {unknown[0]!r}{did_you_mean(unknown[0], Scheduling.model_fields)}")
    scheduling = validated(Scheduling, dict(http.query_params))
    if scheduling.sequence_id == "0":
        scheduling.sequence_id = 0
    http.state.label, item = read_upload(served, body, http.headers.get("content-type", ""), lease)
    body.clear()

    def encode(result: Record) -> Reply:
        return Reply(chain(json_pieces({"input": http.state.label, "outputs": result}), "\n"))

    return await service.infer(served, item, scheduling, lease, encode)


def _length(request: Request, header: str) -> int | None:
    """Read a header that states a number of bytes, if the request has it."""
    if (text := request.headers.get(header)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise Refusal(f"the header {header} must be a number of bytes")
    return int(text)


class _Inference:
    """The endpoint that takes one request from its headers to the end of its answer, all under one lease."""

    def __init__(self, service: Service, answer: _Answer) -> None:
        self._service = service
        self._answer = partial(answer, service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        # Cancelled when the client leaves, or when draining has taken too long. Either way nothing more is sent.
        with suppress(asyncio.CancelledError), service.counted("http") as counted:
            served = service.find(**request.path_params)
            counted.name = served.name
            if request.headers.get("content-encoding", "identity").lower() != "identity":
                raise Refusal("compressed requests are not taken; send it as it is", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            length = _length(request, "content-length") or 0
            service.check_size(length)
            with await service.admit(self._bytes_to_run(served, length)) as lease:
                body = await self._read(served, request, length, lease)
                watcher = asyncio.create_task(_cancel_on_disconnect(receive, asyncio.current_task()))
                try:
                    reply = await self._answer(served, request, body, lease)
                    await _send_all_but_the_end(reply, send, lease)
                finally:
                    watcher.cancel()
                await send({"type": "http.response.body"})

    def _bytes_to_run(self, served: Served, body_bytes: int) -> int:
        """Give the memory that a request needs for its body, the decoded form of that, and its answer."""
        return 2 * body_bytes + self._service.answer_bytes(served)

    async def _read(self, served: Served, request: Request, stated_bytes: int, lease: Lease) -> bytearray:
        """Read the body, reserving its bytes as they arrive. A chunked body states no length."""
        service = self._service
        # A mapping takes memory only where it is written, and a growing bytearray would leave copies in the heap.
        with mmap.mmap(-1, service.limits.largest_body) as arrived:
            try:
                async with lease.waiting_on_client(service.limits.client_seconds):
                    async for chunk in request.stream():
                        size = arrived.tell() + len(chunk)
                        service.check_size(size)
                        await lease.grow_to(size, self._bytes_to_run(served, max(size, stated_bytes)))
                        arrived.write(chunk)
            except TimeoutError:
                raise service.too_slow() from None
            except ClientDisconnect:
                raise asyncio.CancelledError from None
            needed_bytes = self._bytes_to_run(served, arrived.tell())
            await lease.grow_to(needed_bytes, needed_bytes)
            with memoryview(arrived) as view:
                return bytearray(view[: arrived.tell()])


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[object] | None) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    assert task
    task.cancel()


async def _send_all_but_the_end(reply: Reply, send: Send, lease: Lease) -> None:
    """Send the answer, making its JSON as fast as the client takes it, so that it is never text all at once."""
    chunks = _chunks(reply.pieces)
    first, headers = next(chunks), dict(reply.headers)
    if len(first) < CHUNK_BYTES:
        headers["content-length"] = str(len(first))
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
    try:
        async with lease.waiting_on_client():  # The connection has the time limit.
            for chunk in chain([first], chunks):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                lease.note_progress()
                if len(chunk) == CHUNK_BYTES:
                    await asyncio.sleep(0)  # Other requests go on meanwhile.
    except Refusal:
        raise asyncio.CancelledError from None  # It is too late for another status.


def _chunks(pieces: Iterable[str | memoryview]) -> Iterator[bytes]:
    """Regroup pieces into chunks, all of which are full but the last."""
    chunk = bytearray()
    for piece in pieces:
        rest = memoryview(piece.encode()) if isinstance(piece, str) else piece
        while (room := CHUNK_BYTES - len(chunk)) <= len(rest):
            yield bytes(chunk) + rest[:room]
            chunk, rest = bytearray(), rest[room:]
        chunk += rest
    yield bytes(chunk)
