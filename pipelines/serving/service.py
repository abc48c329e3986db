"""What the server does, whichever transport a request came by."""

from __future__ import annotations

import asyncio
import concurrent.futures
import hmac
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar

from tightrope.schemas.errors import BudgetError, Busy, InputError, TightropeError, did_you_mean
from tightrope.schemas.values import Record, size_of
from tightrope.serving.allowance import Allowance, Lease
from tightrope.serving.limits import Limits
from tightrope.serving.messages import Scheduling
from tightrope.serving.metrics import Metrics
from tightrope.serving.refusal import TOO_LARGE, Refusal, overloaded
from tightrope.serving.sequences import Sequences
from tightrope.serving.served import VERSION, Served

_T = TypeVar("_T")
_LEVELS = 10
_CLIENT_LEFT = 499  # As proxies log it.
_log = logging.getLogger("tightrope")


@dataclass(slots=True)
class RequestContext:
    name: str = ""  # The pipeline, once it is known.


class Service:
    def __init__(self, limits: Limits, token: str | None) -> None:
        self.limits = limits
        self.served: dict[str, Served] = {}
        self.allowance = Allowance(limits)
        self._sequences = Sequences(limits, self.allowance)
        self.metrics = Metrics(self.served, self.allowance, self._sequences, limits.budget)
        self.token = token
        self.is_draining = False
        self.metadata = {
            "name": "tightrope",
            "version": version("tightrope"),
            "extensions": ["binary_tensor_data", "schedule_policy", "sequence", "sequence(string_id)"],
        }

    def authorize(self, header: str) -> None:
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
        """Held from the start, so that work is seldom done for an answer that then has no room."""
        return min(served.answer_bytes, self.limits.largest_body)

    async def admit(self, nbytes: int) -> Lease:
        if self.is_draining:
            raise Refusal("the server is shutting down", HTTPStatus.SERVICE_UNAVAILABLE)
        return await self.allowance.admit(nbytes)

    def too_slow(self) -> Refusal:
        message = f"the request did not arrive within {self.limits.client_seconds:g} s"
        return Refusal(message, HTTPStatus.REQUEST_TIMEOUT)

    @contextmanager
    def counted(self, protocol: str) -> Iterator[RequestContext]:
        visit, started, status = RequestContext(), time.perf_counter(), 500
        try:
            yield visit
            status = 200
        except Refusal as refusal:
            status = refusal.status
            _log.debug("%s: %d: %s", visit.name or protocol, status, refusal)
            raise
        except asyncio.CancelledError:
            status = _CLIENT_LEFT
            raise
        finally:
            self.metrics.count(visit.name, protocol, status, time.perf_counter() - started)

    async def infer(
        self, served: Served, item: dict[str, Any], defaults: Scheduling, lease: Lease, encode: Callable[[Record], _T]
    ) -> _T:
        """It empties `item`, which must be all that is left of the body. The lease then covers the result."""
        lease.resize(size_of(item) + self.answer_bytes(served))
        with self._sequences.using(served, defaults) as runner:
            try:
                future = runner.submit(item, priority=max(0, _LEVELS - (defaults.priority or _LEVELS)))
            except TightropeError as error:
                raise self._refusal_for(error) from None
            item.clear()
            try:
                await _finished(future, defaults.timeout, lease)
                if (failure := future.exception()) is None:
                    lease.resize(size_of(future.result()))
                    return encode(future.result())
            except Refusal as refusal:
                refusal.may_have_run = True
                raise
            raise self._refusal_for(failure)

    def _refusal_for(self, error: BaseException) -> Refusal:
        if isinstance(error, InputError):
            return Refusal(str(error))
        if isinstance(error, BudgetError):
            return Refusal(str(self.limits.restated(error)), TOO_LARGE)
        if isinstance(error, Busy):
            return overloaded("its queue is full")
        is_known = isinstance(error, TightropeError)
        _log.error("%s", error, exc_info=None if is_known else error)
        return Refusal(str(error) if is_known else "the server failed; see its log", HTTPStatus.INTERNAL_SERVER_ERROR)


async def _finished(future: concurrent.futures.Future[Record], microseconds: int, lease: Lease) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    try:
        async with asyncio.timeout(microseconds / 1e6 or None):
            await done.wait()
    except TimeoutError:
        if not future.done():
            message = f"there was no answer within the request's timeout of {microseconds:,} microseconds"
            raise Refusal(message, HTTPStatus.GATEWAY_TIMEOUT) from None
    finally:
        if future.cancel():  # A step that cannot be interrupted still holds the inputs; `wait` returns after it.
            lease.keep_until(loop.run_in_executor(None, concurrent.futures.wait, [future]))
