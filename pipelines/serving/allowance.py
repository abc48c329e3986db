"""The memory that requests share. Each takes its bytes before it allocates them. Use it on the event loop only."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterable
from typing import Self

from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.units import KiB, format_size
from tightrope.serving.limits import Limits
from tightrope.serving.refusal import TOO_LARGE, Refusal, overloaded

_REQUEST_BYTES = 32 * KiB  # Its tasks, futures and records.
_PATIENCE_SECONDS = 2


class Allowance:
    def __init__(self, limits: Limits) -> None:
        self.capacity = limits.request_memory
        self.held = 0
        self.requests = 0
        self._limits = limits
        self._litter = 0
        self._freed = asyncio.Event()

    async def admit(self, nbytes: int) -> Lease:
        """A lease for one request. It waits a moment for room, so that a burst is not turned away."""
        if self.requests >= self._limits.most_requests:
            raise overloaded(f"{self.requests} requests are under way")
        lease = Lease(self, is_request=True)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while self.held + nbytes + _REQUEST_BYTES > self.capacity:
                    self._freed.clear()
                    await self._freed.wait()
            lease.resize(nbytes)
        except BaseException as error:
            lease.close()
            if isinstance(error, TimeoutError):
                raise self._full() from None
            raise
        return lease

    def change(self, before: int, after: int, *, was_used: bool) -> None:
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
            self._litter += was_used * (before - after)
            self._freed.set()
        elif self._litter > self._limits.litter:  # Only by now has the last request let go of its objects.
            gc.collect()
            trim_heap(0)
            self._litter = 0

    def _full(self) -> Refusal:
        return overloaded(f"other requests hold the {format_size(self.capacity)} that they share")


class Lease:
    def __init__(self, allowance: Allowance, *, is_request: bool = False) -> None:
        self.nbytes = 0
        self._allowance = allowance
        self._is_request = is_request
        self._held = 0
        self._holders = 1
        allowance.requests += is_request

    def resize(self, nbytes: int, *, was_used: bool = True) -> None:
        """Raises Refusal if there is no room. `was_used` says whether what is given up was ever allocated."""
        self._allowance.change(self._held, nbytes + _REQUEST_BYTES, was_used=was_used)
        self.nbytes, self._held = nbytes, nbytes + _REQUEST_BYTES

    def add(self, nbytes: int) -> None:
        self.resize(self.nbytes + nbytes)

    def collect(self, pieces: Iterable[str]) -> bytearray:
        """Text of unknown length, paid for as it grows."""
        text, paid = bytearray(), 0
        for piece in pieces:
            text += piece.encode()
            if len(text) > paid:
                self.add(len(text) * 5 // 4 - paid)  # A bytearray allocates an eighth ahead.
                paid = len(text) * 5 // 4
        return text

    def keep_until(self, event: asyncio.Future[object]) -> None:
        self._holders += 1
        event.add_done_callback(lambda _: self.close())

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._allowance.change(self._held, 0, was_used=True)
            self._allowance.requests -= self._is_request

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
