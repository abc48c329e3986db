"""One item on its way through a pipeline, and the stream that it may belong to."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import Any

from tightrope.nodes.generation.sampling import Request
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.partial import Sender
from tightrope.runtime.execution.selection import Selection
from tightrope.runtime.memory.reservation import Reservation

_NO_NAMES: frozenset[str] = frozenset()
_SERIALS = itertools.count()


class StreamState:
    """What one stream's last item left for the next. Its items run one at a time, in the order given."""

    def __init__(self, reservations: Mapping[str, Reservation], planned_bytes: Mapping[str, int]) -> None:
        self.values: dict[int, Any] = {}  # By slot.
        self.reservations = reservations  # By place, for the values.
        self.planned_bytes = planned_bytes  # By place: the part of the values that the plan has room for already.
        self.waiting: dict[Task, None] = {}  # The tasks behind the one that is queued or running.
        self.is_busy = False
        self.is_closed = False

    def close(self) -> None:
        """Release its memory, once the items that were submitted have finished."""
        self.is_closed = True
        self.release_if_done()

    def release_if_done(self) -> None:
        if self.is_closed and not self.is_busy:
            for reservation in self.reservations.values():
                reservation.release()


class Task:
    """One item: its inputs, its place in the queue, and in the end its outputs or its error."""

    __slots__ = (
        "_done",
        "error",
        "input_bytes",
        "inputs",
        "is_bulk",
        "is_done",
        "is_live",
        "is_ordered",
        "is_queued",
        "on_device",
        "on_done",
        "outputs",
        "owner",
        "pipeline",
        "priority",
        "rank",
        "request",
        "reservation",
        "restarts",
        "result_bytes",
        "runs_alone",
        "selection",
        "sender",
        "serial",
        "stop_engine",
        "stream",
        "was_crowded",
    )

    def __init__(
        self,
        pipeline: LoadedPipeline,
        inputs: Mapping[str, Any],
        *,
        stream: StreamState | None = None,
        priority: int = 0,
        owner: object = None,
    ) -> None:
        self.pipeline = pipeline
        self.inputs = inputs
        self.stream = stream
        self.is_ordered = stream is not None
        self.priority = priority
        self.owner = owner  # It is kept alive until the task is done.
        self.on_device: frozenset[str] = _NO_NAMES  # These outputs are not to be copied to the host.
        self.on_done: Callable[[Task], None] | None = None
        self.selection: Selection | None = None  # It wants these values in place of the pipeline's outputs.
        self.sender: Sender | None = None  # It is set if someone waits for partial results.
        self.request: Request | None = None

        self.is_bulk = False  # More items are expected behind it.
        self.input_bytes = 0  # What it counts for against `max_pending_bytes`.
        self.reservation: Reservation | None = None  # It is set if the result may have to wait for its reader.
        self.result_bytes = 0  # How much of that reservation is for the result.

        self.serial = next(_SERIALS)  # It rises in the order in which tasks are made.
        self.rank = (0.0, 0)
        self.is_queued = False
        self.is_live = True  # Its rows take part in steps.
        self.restarts = False  # Its window had no room for it, so it goes back into the queue.
        self.runs_alone = False  # It runs with the budget to itself.
        self.stop_engine: Callable[[], None] | None = None  # It stops a run that no live task needs.

        self.outputs: dict[str, Any] = {}
        self.error: BaseException | None = None
        self.was_crowded = False  # It was refused while waiting results held memory.
        self.is_done = False
        self._done = threading.Lock()
        self._done.acquire()

    def begin_generating(self) -> Request:
        """Give what the task's generations share, for an attempt that is starting."""
        self.request = self.request or Request()
        self.request.begin_attempt()
        return self.request

    def fail(self, error: BaseException) -> None:
        """Take the task out of all further steps. The first error is the one that is reported."""
        if self.error is None:
            self.error = error
        self.is_live = False

    def cancel(self) -> None:
        self.fail(CancelledError())
        if stop := self.stop_engine:
            stop()

    def finish(self) -> None:
        """Let go of the inputs, and tell whoever is waiting. The caller must not hold the pool's lock."""
        if self.stream:
            self.stream.release_if_done()
        self.inputs, self.owner, self.stream, self.sender = {}, None, None, None
        self.is_done = True
        self._done.release()
        on_done, self.on_done = self.on_done, None  # Or a cycle would keep the outputs until the next collection.
        if on_done:
            on_done(self)

    def wait(self) -> None:
        with self._done:
            pass
