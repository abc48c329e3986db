"""uvicorn's HTTP/1.1 connection, bounded in number, in what each buffers, and in how long a client may stall."""

from __future__ import annotations

import asyncio
import json
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from tightrope.serving.limits import CHUNK_BYTES, MOST_CONNECTIONS

_ERROR = json.dumps({"error": f"the server is busy: {MOST_CONNECTIONS} connections are open; try again shortly"})
_FULL = (
    "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    f"content-type: application/json\r\ncontent-length: {len(_ERROR)}\r\n\r\n{_ERROR}"
).encode()
_LINGER_SECONDS = 1


class HttpConnection(H11Protocol, asyncio.BufferedProtocol):
    """One client's connection. As a buffered protocol it chooses how much to read; asyncio would read 256 KiB."""

    _buffer = memoryview(bytearray(CHUNK_BYTES))  # Shared, since it is emptied as soon as it is filled.
    _turned_away: ClassVar[set[HttpConnection]] = set()

    def __init__(self, client_seconds: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._client_seconds = client_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._watched: object = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(CHUNK_BYTES)
        if len(self.connections) <= MOST_CONNECTIONS:
            self._watch(self._client_seconds)
            return
        self.connections.discard(self)
        self._turned_away.add(self)
        transport.write(_FULL)
        # Closing with the request unread would reset the connection before the client had seen the answer.
        self._watch(_LINGER_SECONDS if len(self._turned_away) <= MOST_CONNECTIONS else 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._turned_away.discard(self)
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self in self._turned_away:
            return
        if self.cycle and len(self.conn.trailing_data[0]) > CHUNK_BYTES:
            self.cycle.keep_alive = False  # Pipelined requests are piling up. A client sends again those unanswered.
            self.flow.pause_reading()
            return
        self.data_received(bytes(self._buffer[:nbytes]))
        if self.cycle and not self.cycle.response_complete and len(self.cycle.body) > CHUNK_BYTES:
            self.flow.pause_reading()  # Until the application asks for more.

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._watched is not self.cycle:
            self._watch(self._client_seconds)

    def on_response_complete(self) -> None:
        self._watch(self._client_seconds)
        super().on_response_complete()

    def _watch(self, seconds: float) -> None:
        """Drop the connection unless a new request has begun by then."""
        if self._timer:
            self._timer.cancel()
        self._watched = self.cycle
        self._timer = self.loop.call_later(seconds, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        if self.cycle is self._watched:
            self.transport.abort()
