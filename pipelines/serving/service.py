"""What the server does, whichever transport a request came by."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar

from tightrope.events import Event
from tightrope.json_text import writable
from tightrope.nodes.generation.sampling import Usage
from tightrope.pipeline import Pipeline
from tightrope.schemas.errors import BudgetError, Busy, InputError, TightropeError, did_you_mean
from tightrope.schemas.values import Record, size_of
from tightrope.serving.backlog import Backlog
from tightrope.serving.limits import Limits
from tightrope.serving.messages import Scheduling
from tightrope.serving.metrics import Metrics
from tightrope.serving.refusal import TOO_LARGE, Refusal, overloaded, server_fault
from tightrope.serving.request_memory import Lease, RequestMemory
from tightrope.serving.sequences import Sequences
from tightrope.serving.served import VERSION, Served

_T = TypeVar("_T")
_LEVELS = 10
_CLIENT_LEFT = 499  # As proxies log it.
_SHUTTING_DOWN = "the server is shutting down"
_log = logging.getLogger("tightrope")


@dataclass(slots=True)
class RequestContext:
    """What the metrics need to know of one request."""

    name: str = ""  # The pipeline, once it is known.
    late_status: int | None = None  # Of a failure that came after the answer had begun.


@dataclass(slots=True)
class ItemOptions:
    """What is wanted of one item, as `submit` takes it."""

    outputs: Sequence[str]
    sampling: Mapping[str, Any] | None = None
    on_partial: Callable[[Event], None] | None = None
    usage: Sequence[Usage] = field(default=(), init=False)  # It is filled in when the item has finished.


class Service:
    """The pipelines, and the limits, sequences and metrics that both transports share."""

    def __init__(self, limits: Limits, token: str | None, trim_heap: Callable[[], None]) -> None:
        self.limits = limits
        self.served: dict[str, Served] = {}
        self._backlogs: dict[str, Backlog] = {}
        self.memory = RequestMemory(limits, trim_heap)
        self._sequences = Sequences(limits, self.memory)
        self.metrics = Metrics(self.served, self.memory, self._sequences, limits.budget)
        self.token = token
        self.is_draining = False
        self.metadata = {
            "name": "tightrope",
            "version": version("tightrope"),
            "extensions": ["binary_tensor_data", "schedule_policy", "sequence", "sequence(string_id)"],
        }

    def add(self, pipelines: Mapping[str, Pipeline]) -> None:
        """Start to serve these pipelines, by these names, in place of any that have those names."""
        for name, pipeline in pipelines.items():
            self.served[name] = Served(name, pipeline)
            self._backlogs.setdefault(name, Backlog(name, self.limits, self._backlogs.values()))
            self._sequences.end_those_unfit_for(self.served[name])

    def note_progress(self, name: str) -> None:
        """Note that a pipeline is not stalled, though it has finished no item."""
        self._backlogs[name].note_progress()

    def is_ready(self) -> bool:
        """Say whether every pipeline is ready, which is what the protocol means by a ready server."""
        return not self.is_draining and not any(self.trouble_with(name) for name in self.served)

    def trouble_with(self, name: str) -> str | None:
        """Say why a pipeline is not ready, or give None if it is."""
        return _SHUTTING_DOWN if self.is_draining else self._backlogs[name].trouble()

    def shed_load(self) -> None:
        """Keep stalled pipelines from crowding out the others. Call it several times a second."""
        for backlog in self._backlogs.values():
            backlog.shed()

    def authorize(self, header: str) -> None:
        """Raise Refusal unless this Authorization header carries the server's token."""
        scheme, _, given = header.partition(" ")
        if self.token is None:
            return
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
            raise Refusal("send the server's token, as `Authorization: Bearer TOKEN`", HTTPStatus.UNAUTHORIZED)

    def find(self, name: str, wanted_version: str = "") -> Served:
        if name not in self.served:
            name = name[:100]
            raise Refusal(f"there is no pipeline {name!r}{did_you_mean(name, self.served)}", HTTPStatus.NOT_FOUND)
        if wanted_version not in ("", VERSION):
            raise Refusal(f"{name} has only version {VERSION}", HTTPStatus.NOT_FOUND)
        return self.served[name]

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.limits.largest_body:
            message = f"a request may have at most {self.limits.largest_body:,} bytes; --request-memory raises that"
            raise Refusal(message, TOO_LARGE)

    def answer_bytes(self, served: Served) -> int:
        """Give the bytes to reserve for an answer at the start, so that work is seldom done for one with no room."""
        return min(served.answer_bytes, self.limits.largest_body)

    async def admit(self, expected_bytes: int) -> Lease:
        """Take a slot for a request that will need `expected_bytes`, or raise Refusal."""
        if self.is_draining:
            raise Refusal(_SHUTTING_DOWN, HTTPStatus.SERVICE_UNAVAILABLE)
        return await self.memory.admit(expected_bytes)

    def too_slow(self) -> Refusal:
        """Make the refusal for a client that took too long to send its request."""
        message = f"the request did not arrive within {self.limits.client_seconds:g} s"
        return Refusal(message, HTTPStatus.REQUEST_TIMEOUT)

    @contextmanager
    def counted(self, protocol: str) -> Iterator[RequestContext]:
        """Count one inference request in the metrics, however it ends."""
        request, started, status = RequestContext(), time.perf_counter(), 500
        try:
            yield request
            status = 200
        except Refusal as refusal:
            status = refusal.status
            _log.debug("%s: %d: %s", request.name or protocol, status, refusal)
            raise
        except asyncio.CancelledError:
            status = _CLIENT_LEFT
            raise
        finally:
            status = request.late_status or status
            self.metrics.count(request.name, protocol, status, time.perf_counter() - started)

    async def infer(
        self,
        served: Served,
        item: dict[str, Any],
        scheduling: Scheduling,
        lease: Lease,
        encode: Callable[[Record], _T],
        options: ItemOptions,
    ) -> _T:
        """Run one item and encode its result, which the lease then covers.

        It empties `item`, which must be all that is left of the request's body.
        """
        backlog = self._backlogs[served.name]
        lease.resize(size_of(item) + self.answer_bytes(served))
        backlog.require_room(lease)
        with self._sequences.using(served, scheduling) as runner:
            try:
                future = runner.submit(
                    item,
                    priority=_runtime_priority(scheduling.priority),
                    outputs=None if len(options.outputs) == len(served.outputs) else options.outputs,
                    sampling=options.sampling,
                    on_partial=options.on_partial,
                )
            except TightropeError as error:
                raise self._refusal_for(error, backlog) from None
            item.clear()
            try:
                await backlog.wait_for(future, scheduling.timeout, lease)
                failure = future.exception()
                if failure is None:
                    backlog.note_success()
                    options.usage = future.usage
                    return _encoded(future.result(), lease, encode)
            except Refusal as refusal:
                refusal.may_have_run = True
                raise
            raise self._refusal_for(failure, backlog)

    def _refusal_for(self, error: BaseException, backlog: Backlog) -> Refusal:
        if isinstance(error, InputError):
            return Refusal(str(error))
        if isinstance(error, BudgetError):
            return Refusal(str(self.limits.restated(error)), TOO_LARGE)
        if isinstance(error, Busy):
            return overloaded("its queue is full")
        backlog.note_fault()
        return server_fault(error)


def _runtime_priority(level: int) -> int:
    """The protocol counts down to its first level, 1, and has 0 for the default. The runtime counts up."""
    return max(0, _LEVELS - level) if level else 0


def _encoded(result: Record, lease: Lease, encode: Callable[[Record], _T]) -> _T:
    checked = writable(result)  # Once an answer has begun, its status cannot change.
    if isinstance(checked, TightropeError):
        raise server_fault(checked)
    lease.resize(size_of(result))
    return encode(result)
