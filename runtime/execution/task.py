"""One item on its way through a pipeline."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightrope.runtime.execution.loaded import LoadedPipeline

_NO_NAMES: frozenset[str] = frozenset()


class StreamState:
    """What one stream's last item left. Its items run one at a time, in the order given."""

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.waiting: deque[Task] = deque()
        self.is_busy = False


class Task:
    __slots__ = (
        "_done",
        "alone",
        "error",
        "inputs",
        "is_bulk",
        "is_live",
        "is_running",
        "nbytes",
        "on_device",
        "on_done",
        "outputs",
        "owner",
        "priority",
        "program",
        "rank",
        "restarts",
        "stop",
        "stream",
    )

    def __init__(
        self,
        program: LoadedPipeline,
        inputs: Mapping[str, Any],
        *,
        stream: StreamState | None = None,
        priority: int = 0,
        is_bulk: bool = False,
        owner: object = None,
    ) -> None:
        self.program = program
        self.inputs = inputs
        self.stream = stream
        self.priority = priority
        self.is_bulk = is_bulk  # More are expected behind it.
        self.owner = owner  # Kept alive until the task is done.
        self.nbytes = 0  # What it counts for in the queue.
        self.rank = (0.0, 0)
        self.is_live = True  # Its rows take part in steps.
        self.is_running = False
        self.alone = False  # It was too large for company, and runs again with the budget to itself.
        self.restarts = False
        self.stop: Callable[[], None] | None = None  # Stops the engine, if it is working only for dead tasks.
        self.on_done: Callable[[Task], None] | None = None
        self.on_device: frozenset[str] = _NO_NAMES  # The outputs that are not to be copied to the host.
        self.outputs: dict[str, Any] = {}
        self.error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        self.is_live = False

    def cancel(self) -> None:
        self.fail(CancelledError())
        if stop := self.stop:
            stop()

    def finish(self) -> None:
        self.inputs, self.owner = {}, None
        self._done.release()
        on_done, self.on_done = self.on_done, None  # Or a cycle would keep the outputs until the next collection.
        if on_done:
            on_done(self)

    def wait(self) -> None:
        with self._done:
            pass
