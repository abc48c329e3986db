"""The memory that requests share. Each reserves its bytes before it allocates them. Use it on the event loop only.

The runtime sets the whole of it aside when the server starts, and this module shares it out.

An upload holds only the bytes that have arrived, so a client that states a length and sends nothing costs nothing.
It may take more only while all that it still needs is free. So the upload that grew last can always finish, and
uploads never wait for each other in a circle.
"""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Self

from tightrope.schemas.units import KiB, format_size
from tightrope.serving.limits import Limits
from tightrope.serving.refusal import TOO_LARGE, Refusal, overloaded

_RECORD_BYTES = 32 * KiB  # One request's tasks, futures and records.
_PATIENCE_SECONDS = 2.0  # How long one request waits for room, in all.
_STALLED_SECONDS = 1.0  # A client that has been silent for this long loses its memory to a request that needs it.
_LEAST_WORTH_TAKING_BYTES = 256 * KiB
_POLL_SECONDS = 0.25


class RequestMemory:
    """The bytes and the request slots that all clients share."""

    def __init__(self, limits: Limits, trim_heap: Callable[[], None]) -> None:
        self.capacity = limits.request_memory
        self.held = 0
        self._requests: dict[Lease, None] = {}  # Oldest first.
        self._limits = limits
        self._trim_heap = trim_heap
        self._freed_heap_bytes = 0
        self._freed = asyncio.Event()

    @property
    def requests(self) -> int:
        """How many requests are under way, including those that wait for room."""
        return len(self._requests)

    async def admit(self, expected_bytes: int) -> Lease:
        """Take a slot for one request, once `expected_bytes` are free. Those bytes are not reserved yet."""
        if self.requests >= self._limits.most_requests:
            raise overloaded(f"{self.requests} requests are under way")
        lease = Lease(self)
        self._requests[lease] = None
        try:
            await lease.grow_to(0, expected_bytes)
        except BaseException:
            lease.close()
            raise
        return lease

    async def wait_for_room(self, nbytes: int, seconds: float) -> None:
        """Wait until `nbytes` are free, so that a burst is not turned away. Raises Refusal after `seconds`."""
        deadline = time.monotonic() + seconds
        while self.held + nbytes > self.capacity:
            if time.monotonic() >= deadline:
                raise self._full()
            self._drop_a_stalled_client()
            self._freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._freed.wait()

    def change(self, before: int, after: int, *, was_used: bool) -> None:
        """Change one holder's bytes, or raise Refusal. `was_used` says whether what it gives up was ever allocated."""
        if after > self.capacity:
            message = (
                f"this request or its answer takes more than the {format_size(self.capacity)} that requests share; "
                "use binary tensors, or start the server with a larger --request-memory"
            )
            raise Refusal(message, TOO_LARGE)
        if self.held + after - before > self.capacity:
            raise self._full()
        self.held += after - before
        if after < before:
            if was_used:
                self._freed_heap_bytes += before - after
            self._freed.set()
        elif self._freed_heap_bytes > self._limits.most_freed_heap_bytes:
            # Not when the bytes are released: the request that held them still had its objects then.
            gc.collect()
            self._trim_heap()
            self._freed_heap_bytes = 0

    def free_slot(self, lease: Lease) -> None:
        self._requests.pop(lease, None)

    def _drop_a_stalled_client(self) -> None:
        """Drop the newest. gRPC does not show a message's progress, so the oldest may only be slow, and must finish."""
        for lease in reversed(self._requests):
            if lease.nbytes >= _LEAST_WORTH_TAKING_BYTES and lease.silent_seconds > _STALLED_SECONDS:
                lease.drop_client()
                return

    def _full(self) -> Refusal:
        return overloaded(f"other requests hold the {format_size(self.capacity)} that they share")


class Lease:
    """The bytes that one request or sequence holds. Closing it releases them."""

    def __init__(self, memory: RequestMemory) -> None:
        self.nbytes = 0
        self._memory = memory
        self._held = 0  # With the request's own records.
        self._holders = 1
        self._patience_seconds = _PATIENCE_SECONDS
        self._client_deadline: asyncio.Timeout | None = None
        self._silent_since: float | None = None
        self._was_dropped = False

    def resize(self, nbytes: int, *, was_used: bool = True) -> None:
        """Hold exactly `nbytes`, or raise Refusal. `was_used` says whether what is given up was ever allocated."""
        self._memory.change(self._held, nbytes + _RECORD_BYTES, was_used=was_used)
        self.nbytes, self._held = nbytes, nbytes + _RECORD_BYTES

    def add(self, nbytes: int) -> None:
        self.resize(self.nbytes + nbytes)

    async def grow_to(self, nbytes: int, final_bytes: int) -> None:
        """Hold `nbytes`, first waiting until there would be room to go on to `final_bytes`."""
        started = time.monotonic()
        self._silent_since = None  # This wait is not the client's doing.
        await self._memory.wait_for_room(final_bytes + _RECORD_BYTES - self._held, self._patience_seconds)
        self._patience_seconds -= time.monotonic() - started
        self.note_progress()
        self.resize(nbytes)

    def collect(self, pieces: Iterable[str | bytes]) -> bytearray:
        """Join text or a file of unknown length, reserving its bytes as it grows."""
        text, reserved = bytearray(), 0
        for piece in pieces:
            text += piece.encode() if isinstance(piece, str) else piece
            if len(text) > reserved:
                wanted = len(text) * 5 // 4  # A bytearray allocates an eighth ahead.
                self.add(wanted - reserved)
                reserved = wanted
        return text

    @asynccontextmanager
    async def waiting_on_client(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Mark a wait for the client to send or take bytes. It raises TimeoutError after `seconds`.

        It raises Refusal sooner if the client is silent while another request needs the memory.
        """
        try:
            async with asyncio.timeout(seconds) as self._client_deadline:
                self._silent_since = time.monotonic()
                yield
        except TimeoutError:
            if not self._was_dropped:
                raise
            message = "the client stalled while other requests needed the memory that it held"
            raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from None
        finally:
            self._client_deadline = self._silent_since = None

    def note_progress(self) -> None:
        """Note that the client has just sent or taken some bytes."""
        if self._client_deadline:
            self._silent_since = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        """How long the client has kept the server waiting for its next bytes; 0 if the server is not waiting."""
        return 0 if self._silent_since is None else time.monotonic() - self._silent_since

    def drop_client(self) -> None:
        """End the current wait for the client."""
        if self._client_deadline and not self._client_deadline.expired():
            self._was_dropped = True
            self._client_deadline.reschedule(0)

    def retain(self) -> None:
        """Keep the bytes and the slot until `close` has been called once more."""
        self._holders += 1

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._memory.change(self._held, 0, was_used=True)
            self._memory.free_slot(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
