"""Streams, by the ids that clients give them. They are limited in number, and expire when idle."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tightrope.pipeline import server_stream
from tightrope.schemas.errors import BudgetError
from tightrope.schemas.units import format_size
from tightrope.serving.limits import Limits
from tightrope.serving.messages import Scheduling
from tightrope.serving.refusal import TOO_LARGE, Refusal, overloaded
from tightrope.serving.request_memory import Lease, RequestMemory
from tightrope.serving.served import Served
from tightrope.submitting import Submitter

_Key = tuple[str, str]


@dataclass(slots=True)
class _Sequence:
    served: Served
    stream: Submitter
    resources: ExitStack
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    """The open sequences of all pipelines. A sequence is what the protocol calls a stream."""

    def __init__(self, limits: Limits, memory: RequestMemory) -> None:
        self._limits = limits
        self._memory = memory
        self._open: dict[_Key, _Sequence] = {}
        self._state_bytes = 0

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def using(self, served: Served, scheduling: Scheduling) -> Iterator[Submitter]:
        """Give what one request runs on. No state is ever shared between requests that name no sequence."""
        if not scheduling.sequence_id and (scheduling.sequence_start or scheduling.sequence_end):
            raise Refusal("`sequence_start` and `sequence_end` need a `sequence_id` that is not 0 or empty")
        if not served.pipeline.stateful:
            yield served.pipeline
            return
        if not scheduling.sequence_id:
            sequence = self._new(served)
            with sequence.resources:
                yield sequence.stream
            return
        key = served.name, str(scheduling.sequence_id)
        sequence = self._start(key, served) if scheduling.sequence_start else self._find(key)
        sequence.users += 1
        if sequence.expiry:
            sequence.expiry.cancel()
        goes_on = False
        try:
            yield sequence.stream
            goes_on = not scheduling.sequence_end
        except Refusal as refusal:
            goes_on = not (refusal.may_have_run or scheduling.sequence_end)
            raise
        finally:
            sequence.users -= 1
            if not goes_on or self._open.get(key) is not sequence:
                self._end(key, sequence)
            elif not sequence.users:
                loop = asyncio.get_running_loop()
                sequence.expiry = loop.call_later(self._limits.stream_seconds, self._end, key, sequence)

    def end_those_unfit_for(self, served: Served) -> None:
        """End the sequences on an earlier version of this pipeline, if its inputs or outputs were different."""
        for key, sequence in list(self._open.items()):
            if sequence.served.name == served.name and not sequence.served.has_the_ports_of(served):
                self._end(key, sequence)

    def _find(self, key: _Key) -> _Sequence:
        if key not in self._open:
            raise Refusal(
                f"the sequence {key[1]!r} was never started, has ended, or was idle for "
                f"{self._limits.stream_seconds:g} s; start it with `sequence_start`"
            )
        return self._open[key]

    def _start(self, key: _Key, served: Served) -> _Sequence:
        if key in self._open:
            self._end(key, self._open[key])
        if len(self._open) >= self._limits.most_streams:
            raise overloaded(f"{len(self._open)} sequences are open, which is the limit")
        self._open[key] = self._new(served)
        return self._open[key]

    def _new(self, served: Served) -> _Sequence:
        """Open a stream whose state is counted in the requests' memory, or raise Refusal if there is no room."""
        capacity = self._limits.request_memory
        if served.state_bytes > self._limits.most_state_bytes:
            message = (
                f"the state of {served.name} takes {format_size(served.state_bytes)}, which leaves too little of the "
                f"{format_size(capacity)} that requests share; start the server with a larger --request-memory"
            )
            raise Refusal(message, TOO_LARGE)
        if self._state_bytes + served.state_bytes > self._limits.most_state_bytes:
            raise overloaded(f"there is no room for the state of another sequence beside the {len(self)} that are open")
        with ExitStack() as resources:
            resources.enter_context(Lease(self._memory)).resize(served.state_bytes)
            try:
                stream = resources.enter_context(server_stream(served.pipeline))
            except BudgetError as error:
                raise overloaded(str(error)) from None
            self._count_state(served.state_bytes)
            resources.callback(self._count_state, -served.state_bytes)
            return _Sequence(served, stream, resources.pop_all())

    def _count_state(self, nbytes: int) -> None:
        self._state_bytes += nbytes

    def _end(self, key: _Key, sequence: _Sequence) -> None:
        if self._open.get(key) is sequence:
            del self._open[key]
        if sequence.expiry:
            sequence.expiry.cancel()
        if not sequence.users:
            sequence.resources.close()
