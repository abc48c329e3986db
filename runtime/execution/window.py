"""A window: the tasks that one lane takes through a pipeline together, and the memory that they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from tightrope.nodes.base import Op
from tightrope.runtime.execution.failures import item_error, too_large
from tightrope.runtime.execution.loaded import LoadedPipeline, SessionSet, Tally
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.execution.task import Task
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.memory.work_block import WorkBlock
from tightrope.schemas.facts import HOST
from tightrope.schemas.values import size_of


class Window:
    """What the steps of one window share. Every value that a row keeps goes through here, and so into a claim."""

    def __init__(
        self,
        pipeline: LoadedPipeline,
        tasks: Sequence[Task],
        claims: Mapping[str, Claim],
        sessions: SessionSet,
        memory: MemoryManager,
        resume: Callable[[Window], None],
        others_are_suspended: Callable[[], bool],
    ) -> None:
        self.pipeline = pipeline
        self.bound = pipeline.bound
        self.graph = self.bound.plan.graph
        self.tasks = tasks
        self.claims = claims  # By place.
        self.sessions = sessions
        self.memory = memory
        self.runs_alone = tasks[0].runs_alone
        self.loop_width = 1 if self.runs_alone else self.bound.plan.batch_sizes.width
        self.started = perf_counter()
        self.on_lane_since = self.last_turn_ended = self.started
        self.progress: Iterator[None] | None = None  # Its steps, once they have begun.
        self.may_run_ahead = not self.runs_alone  # Its loops may start on lists that are still growing.
        self.tally = Tally()
        self.largest_work: dict[WorkBlock, int] = {}
        self.has_stalled = False
        self._resume = resume
        self._others_are_suspended = others_are_suspended
        self._is_running_ahead = False
        self._op_started: float | None = None

    @property
    def is_narrow(self) -> bool:
        """It has one row at a time, so starting its item again would find no more room."""
        return len(self.tasks) == 1 and self.loop_width == 1 and not self._is_running_ahead

    def claim_for(self, slot: int) -> Claim:
        return self.claims[self.graph.places.get(slot, HOST)]

    def keep(self, row: Row, slot: int, value: Any) -> None:
        """Put a value into a row's slot, in place of any that is there, and count it at its real size."""
        nbytes, claim = size_of(value), self.claim_for(slot)
        if slot in row.sizes:
            claim.release(row.sizes.pop(slot))
        claim.reserve(nbytes)
        row.values[slot] = value
        row.sizes[slot] = nbytes

    def free(self, rows: Iterable[Row], slots: Sequence[int]) -> None:
        for row in rows:
            for slot in slots:
                if row.selection and slot in row.selection.kept:
                    continue
                row.values.pop(slot, None)
                if nbytes := row.sizes.pop(slot, 0):
                    self.claim_for(slot).release(nbytes)

    def run_op(self, run: Callable[..., Any], args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Call an op. This is the one place where a window can be found to have stalled."""
        self._op_started = perf_counter()
        try:
            return run(*args, **named)
        finally:
            self._op_started = None
            if self.has_stalled:
                self._resume(self)

    @contextmanager
    def running_ahead(self, task: Task) -> Iterator[None]:
        """Run steps before their turn. If they find no room the task goes on without them, and they wait."""
        self._is_running_ahead = True
        try:
            yield
        finally:
            self._is_running_ahead = False
            if task.restarts:
                self.may_run_ahead = task.restarts = False
                task.is_live = True
                if task.error is not None:  # It has been cancelled meanwhile.
                    task.is_live = False

    def stall_if_slower_than(self, seconds: float) -> bool:
        """Narrow the claims if an op has been running for this long, and say whether it did. Hold the lock for it."""
        started = self._op_started
        if self.has_stalled or started is None or perf_counter() - started < seconds:
            return False
        # The flag is set before the second look, so an op that returns meanwhile either sees it or is seen.
        self.has_stalled = True
        if self._op_started != started:
            self.has_stalled = False
            return False
        for claim in self.claims.values():
            claim.narrow()
        return True

    def fail(self, task: Task, node: str, error: BaseException, op: Op | None = None) -> None:
        """End one task with an error from `node`. If it only ran short of room beside others, it starts again alone."""
        if not task.is_live:
            return
        if not isinstance(error, Shortage):
            task.fail(item_error(node, error, op))
        elif error.is_alone and self.is_narrow and not (self.memory.child_room.nbytes or self._others_are_suspended()):
            task.was_crowded = self.memory.pools[HOST].queue_overflow > 0
            task.fail(too_large(node, error, self.bound, self.memory, task.inputs))
        else:
            task.restarts = True
            task.is_live = False

    def note_time(self, name: str, started: float, kind: str = "step") -> None:
        """Record that a step, which began at `started`, has just ended."""
        ended = perf_counter()
        self.tally.seconds[name] = self.tally.seconds.get(name, 0.0) + ended - started
        if self.pipeline.observer:
            self.pipeline.observer(kind, name, started, ended)
