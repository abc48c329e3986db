"""One pipeline's unfinished items, and what they say of its health. Use it on the event loop only.

Health is judged by what clients see: a pipeline that has work and finishes none of it is stalled, whatever the cause.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from tightrope.schemas.values import Record
from tightrope.serving.limits import Limits
from tightrope.serving.refusal import Refusal, overloaded
from tightrope.serving.request_memory import Lease

_CROWDING_SECONDS = 1.0  # Stalled for this long, pipelines must leave half of the server to the others.
_FAULTS_IN_A_ROW = 3
_FAULT_MEMORY_SECONDS = 10.0  # A server that is not ready gets no requests, so none could show that it has recovered.
_POLL_SECONDS = 0.02

ItemFuture = concurrent.futures.Future[Record]


@dataclass(slots=True)
class _Waiter:
    lease: Lease
    woken: asyncio.Event
    is_shed: bool = False


class Backlog:
    """The items that one pipeline has been given and has not finished, including cancelled ones that still run."""

    def __init__(self, name: str, limits: Limits, all_backlogs: Collection[Backlog]) -> None:
        """`all_backlogs` has one for each pipeline that is served, including this one."""
        self._name = name
        self._limits = limits
        self._all_backlogs = all_backlogs
        self._items: dict[ItemFuture, _Waiter] = {}  # Oldest first.
        self._last_progress = 0.0
        self._faults = 0
        self._last_fault = 0.0

    @property
    def stalled_seconds(self) -> float:
        """How long the pipeline has had work without finishing any."""
        return time.monotonic() - self._last_progress if self._items else 0

    def trouble(self) -> str | None:
        """Say why the pipeline is not ready, or give None if it is."""
        if self.stalled_seconds > self._limits.stuck_seconds:
            return f"{self._name} has finished none of its items for {self.stalled_seconds:.0f} s"
        if self._faults >= _FAULTS_IN_A_ROW and time.monotonic() - self._last_fault < _FAULT_MEMORY_SECONDS:
            return f"the last {self._faults} items of {self._name} failed through a fault of the server"
        return None

    def note_progress(self) -> None:
        """Note that the pipeline is not stalled, though it has finished no item."""
        self._last_progress = time.monotonic()

    def note_success(self) -> None:
        self._faults = 0

    def note_fault(self) -> None:
        """Count an item that failed through no fault of its client."""
        self._faults += 1
        self._last_fault = time.monotonic()

    def require_room(self, lease: Lease) -> None:
        """Raise Refusal if one more item would make a stalled pipeline crowd out the others."""
        if self._is_crowding([lease, *self._leases()]):
            raise self._crowded()

    def shed(self) -> None:
        """Refuse the newest requests of a stalled pipeline, until it holds no more than its share of the server."""
        for waiter in reversed(self._items.values()):
            if not self._is_crowding(self._leases()):
                return
            waiter.is_shed = True
            waiter.woken.set()

    async def wait_for(self, future: ItemFuture, timeout_microseconds: int, lease: Lease) -> None:
        """Wait until a submitted item is done. If the wait ends any other way, the item is cancelled."""
        loop, waiter = asyncio.get_running_loop(), _Waiter(lease, asyncio.Event())
        if not self._items:
            self._last_progress = time.monotonic()
        self._items[future] = waiter

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(waiter.woken.set)

        future.add_done_callback(wake)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_microseconds / 1e6 or None):
                    await waiter.woken.wait()
        finally:
            if future.cancel():
                lease.retain()
                self._release_once_stopped(future)
            else:
                del self._items[future]
                self._last_progress = time.monotonic()
        if future.cancelled() and waiter.is_shed:
            raise self._crowded()
        if future.cancelled():
            message = f"there was no answer within the request's timeout of {timeout_microseconds:,} microseconds"
            raise Refusal(message, HTTPStatus.GATEWAY_TIMEOUT)

    def _release_once_stopped(self, future: ItemFuture) -> None:
        """A step that cannot be interrupted still holds a cancelled item's inputs. Only `wait` tells when it ends."""
        if concurrent.futures.wait([future], timeout=0).done:
            self._items.pop(future).lease.close()
        else:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._release_once_stopped, future)

    def _leases(self) -> list[Lease]:
        return [waiter.lease for waiter in self._items.values() if not waiter.is_shed]

    def _is_crowding(self, leases: list[Lease]) -> bool:
        """Say whether these are too many for this pipeline. Those that are stalled divide one half between them."""
        if len(self._all_backlogs) < 2 or len(leases) < 2 or self.stalled_seconds < _CROWDING_SECONDS:
            return False
        stalled = sum(backlog.stalled_seconds >= _CROWDING_SECONDS for backlog in self._all_backlogs)
        has_too_many = len(leases) * stalled > self._limits.most_stalled_requests
        holds_too_much = sum(lease.nbytes for lease in leases) * stalled > self._limits.request_memory // 2
        return has_too_many or holds_too_much

    def _crowded(self) -> Refusal:
        refusal = overloaded(f"{self._name} has finished none of its items for {self.stalled_seconds:.0f} s")
        refusal.closes_connection = True  # Connections are limited too.
        return refusal
