"""One HTTP request for inference, from its headers to the end of its answer, all under one lease."""

from __future__ import annotations

import asyncio
import mmap
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tightrope.serving.limits import CHUNK_BYTES
from tightrope.serving.refusal import Refusal
from tightrope.serving.request_memory import Lease
from tightrope.serving.rest import Reply
from tightrope.serving.served import Served
from tightrope.serving.service import RequestContext, Service


@dataclass(frozen=True, slots=True)
class Exchange:
    """A request whose body has arrived."""

    service: Service
    http: Request
    body: bytearray
    lease: Lease
    counted: RequestContext

    def find(self, name: str, wanted_version: str = "") -> Served:
        """Give the pipeline that the request is for."""
        served = self.service.find(name, wanted_version)
        self.counted.name = served.name
        return served


@dataclass(frozen=True, slots=True)
class StreamedReply:
    """An answer that is sent as it is made. Its status waits for its first piece, so it can be refused until then."""

    pieces: AsyncGenerator[str | bytes]
    content_type: str
    last_words: Callable[[Refusal], str] | None = None  # For a later failure. Without them, the connection is cut.


class InferenceEndpoint:
    """The endpoint that admits a request, reads its body, has `answer` run it, and sends the reply."""

    def __init__(self, service: Service, answer: Callable[[Exchange], Awaitable[Reply | StreamedReply]]) -> None:
        self._service = service
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        # Cancelled when the client leaves, or when draining has taken too long. Either way nothing more is sent.
        with suppress(asyncio.CancelledError), service.counted("http") as counted:
            answer_bytes = 0  # Unknown as yet, if it is the body that names the pipeline.
            if request.path_params:
                answer_bytes = service.answer_bytes(service.find(**request.path_params))
                counted.name = request.path_params["name"]
            if request.headers.get("content-encoding", "identity").lower() != "identity":
                raise Refusal("compressed requests are not taken; send it as it is", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            length = stated_length(request, "content-length") or 0
            service.check_size(length)
            with await service.admit(_bytes_to_run(length, answer_bytes)) as lease:
                body = await self._read(request, length, answer_bytes, lease)
                watcher = asyncio.create_task(_cancel_on_disconnect(receive, asyncio.current_task()))
                try:
                    reply = await self._answer(Exchange(service, request, body, lease, counted))
                    if isinstance(reply, StreamedReply):
                        await _stream_all_but_the_end(reply, send, lease, counted)
                    else:
                        await _send_all_but_the_end(reply, send, lease)
                finally:
                    watcher.cancel()
                await send({"type": "http.response.body"})

    async def _read(self, request: Request, stated_bytes: int, answer_bytes: int, lease: Lease) -> bytearray:
        """Read the body, reserving its bytes as they arrive. A chunked body states no length."""
        service = self._service
        # A mapping takes memory only where it is written, and a growing bytearray would leave copies in the heap.
        with mmap.mmap(-1, service.limits.largest_body) as arrived:
            try:
                async with lease.waiting_on_client(service.limits.client_seconds):
                    async for chunk in request.stream():
                        size = arrived.tell() + len(chunk)
                        service.check_size(size)
                        await lease.grow_to(size, _bytes_to_run(max(size, stated_bytes), answer_bytes))
                        arrived.write(chunk)
            except TimeoutError:
                raise service.too_slow() from None
            except ClientDisconnect:
                raise asyncio.CancelledError from None
            needed_bytes = _bytes_to_run(arrived.tell(), answer_bytes)
            await lease.grow_to(needed_bytes, needed_bytes)
            with memoryview(arrived) as view:
                return bytearray(view[: arrived.tell()])


def stated_length(request: Request, header: str) -> int | None:
    """Read a header that states a number of bytes, if the request has it."""
    if (text := request.headers.get(header)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise Refusal(f"the header {header} must be a number of bytes")
    return int(text)


def _bytes_to_run(body_bytes: int, answer_bytes: int) -> int:
    """Give the memory that a request needs for its body, the decoded form of that, and its answer."""
    return 2 * body_bytes + answer_bytes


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
    await _send_headers(headers, send)
    await _send_chunks(chain([first], chunks), send, lease)


async def _stream_all_but_the_end(reply: StreamedReply, send: Send, lease: Lease, counted: RequestContext) -> None:
    async with aclosing(reply.pieces) as pieces:
        first = await anext(pieces, b"")
        # The last header asks nginx not to hold the pieces back.
        headers = {"content-type": reply.content_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        await _send_headers(headers, send)
        await _send_chunks(_chunks([first]), send, lease)
        try:
            async for piece in pieces:
                await _send_chunks(_chunks([piece]), send, lease)
        except Refusal as refusal:
            counted.late_status = refusal.status
            if reply.last_words is None:
                raise asyncio.CancelledError from None
            await _send_chunks(_chunks([reply.last_words(refusal)]), send, lease)


async def _send_headers(headers: Mapping[str, str], send: Send) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _send_chunks(chunks: Iterable[bytes], send: Send, lease: Lease) -> None:
    try:
        async with lease.waiting_on_client():  # The connection has the time limit.
            for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                lease.note_progress()
                if len(chunk) == CHUNK_BYTES:
                    await asyncio.sleep(0)  # Other requests go on meanwhile.
    except Refusal:
        raise asyncio.CancelledError from None  # It is too late for another status.


def _chunks(pieces: Iterable[str | bytes | memoryview]) -> Iterator[bytes]:
    """Regroup pieces into chunks, all of which are full but the last."""
    chunk = bytearray()
    for piece in pieces:
        rest = memoryview(piece.encode() if isinstance(piece, str) else piece)
        while (room := CHUNK_BYTES - len(chunk)) <= len(rest):
            yield bytes(chunk) + rest[:room]
            chunk, rest = bytearray(), rest[room:]
        chunk += rest
    yield bytes(chunk)
