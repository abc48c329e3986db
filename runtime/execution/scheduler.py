"""Lanes: threads that each take a window from the queue when its claims fit, and run it.

A window whose op has not returned for a while has *stalled*. If another pipeline is waiting, a stalled window keeps
only the memory that it holds and no longer counts as a lane, so that one stuck Python call stops only its own pipeline.

A window that runs turn after turn is *suspended* between two of them if others are waiting, and queues behind those.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from tightrope.runtime.execution.loaded import BoundPlan, LoadedPipeline, SessionSet
from tightrope.runtime.execution.queue import TaskQueue
from tightrope.runtime.execution.steps import run_window
from tightrope.runtime.execution.task import Task
from tightrope.runtime.execution.turns import SuspendedWindows, suspend
from tightrope.runtime.execution.window import Window
from tightrope.runtime.memory.claim import Claim
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.system.cores import keep_to
from tightrope.schemas.errors import Busy, PipelineError
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import format_size

_STALL_SECONDS = 1.0
_WATCH_SECONDS = 0.25
_LEAST_LANE_SECONDS = 0.05  # Changing places after every quick turn would cost more than the turns do.

_this_thread = threading.local()


def _follows(task: Task, begun: Task) -> bool:
    """Say whether the task comes later in a `map`. Its results are read in order, so taking turns gains nothing."""
    return task.is_bulk and begun.is_bulk and task.pipeline is begun.pipeline and task.serial > begun.serial


class Scheduler:
    """The queue of one runtime, and the lanes that work through it. All its state is under the pool's lock."""

    def __init__(self, memory: MemoryManager, most_pending: int, most_pending_bytes: int) -> None:
        self._memory = memory
        self._lock = memory.lock
        self._mutex = memory.lock.mutex
        self._changed = memory.lock.changed
        self._most_pending = most_pending
        self._most_pending_bytes = most_pending_bytes
        self._queue = TaskQueue()
        self._suspended = SuspendedWindows()
        self._running: list[Window] = []
        self._stalled = 0  # How many of the running windows have stalled.
        self._threads: list[threading.Thread] = []
        self._watchdog: threading.Thread | None = None
        self._pauses = 0
        self._has_pinned_a_lane = False
        self._closed = threading.Event()
        self._pending_bytes = 0
        self.pending = 0  # The tasks that have been submitted and have not finished.
        self.lanes = 1

    def is_in_a_window(self) -> bool:
        """Say whether the calling thread is running a node, and so must not wait for this scheduler."""
        return getattr(_this_thread, "scheduler", None) is self

    def submit(self, tasks: Sequence[Task], *, is_bounded: bool = False) -> None:
        """Queue tasks. Only bounded ones can raise Busy: callers that wait for their results bound themselves."""
        with self._mutex:
            for task in tasks:
                if task.pipeline.is_closed:
                    raise PipelineError("the pipeline is closed")
                if is_bounded:
                    self._refuse_if_full(task)
                self.pending += 1
                self._pending_bytes += task.input_bytes
                if task.runs_alone:
                    self._queue.put_first(task)
                else:
                    self._queue.put(task)
            self._wake_lanes()

    def run_here(self, task: Task) -> bool:
        """Run a task on the caller's thread if it could start at once, and say whether it did."""
        with self._mutex:
            if self._queue or self._suspended or (task.stream and task.stream.is_busy):
                return False
            if not self._has_free_lane() or self._must_be_passed(task) or not self._has_room_for(task):
                return False
            window = self._open_window([task])
            self.pending += 1
            if task.stream:
                task.stream.is_busy = True
        self._run(window)
        return True

    def cancel(self, task: Task) -> None:
        with self._mutex:
            task.cancel()
            was_waiting = self._queue.remove(task)
            if was_waiting:
                self._count_off(task)
                self._changed.notify_all()
        if was_waiting:
            task.finish()

    def withdraw(self, task: Task) -> bool:
        """Forget a task that is waiting or done, as if it had never been submitted. Returns False if it is running."""
        with self._mutex:
            if self._queue.remove(task):
                self.pending -= 1
                return True
            if task.is_done:
                task.pipeline.count_items(-1, -(task.error is not None))
            return task.is_done

    def retire(self, pipeline: LoadedPipeline) -> None:
        """Cancel all of a pipeline's work, and wait until its windows have ended."""
        with self._mutex:
            pipeline.is_closed = True
            for window in (*self._running, *self._suspended.windows()):
                if window.pipeline is pipeline:
                    for task in window.tasks:
                        task.cancel()
            dropped = list(self._queue.drain(pipeline))
            self._changed.wait_for(lambda: not pipeline.running and not self._suspended.windows(pipeline))
            dropped += self._queue.drain(pipeline)
            for task in dropped:
                task.cancel()
                self._count_off(task)
            self._changed.notify_all()
        for task in dropped:
            task.finish()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the running windows end or stall, and start no others until the block ends."""
        try:
            with self._mutex:
                self._pauses += 1
                if self._running:
                    self.watch_for_stalls()
                    self._changed.notify_all()
                self._changed.wait_for(lambda: len(self._running) == self._stalled)
            yield
        finally:
            with self._mutex:
                self._pauses -= 1
                self._wake_lanes()

    def plans_in_use(self) -> list[BoundPlan]:
        with self._mutex:
            return [window.bound for window in (*self._running, *self._suspended.windows())]

    def running_seconds(self, pipeline: LoadedPipeline) -> float:
        """Give how long the pipeline's oldest window has been running without ending a turn, or 0 if none is."""
        with self._mutex:
            starts = [window.last_turn_ended for window in self._running if window.pipeline is pipeline]
        return perf_counter() - min(starts) if starts else 0.0

    def watch_for_stalls(self) -> None:
        """Start the thread that looks for stalled windows. A runtime with one pipeline has no need of it."""
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=self._watch, name="tightrope-watchdog", daemon=True)
            self._watchdog.start()

    def close(self) -> None:
        with self._mutex:
            self._closed.set()
            self._changed.notify_all()
        for thread in (*self._threads, self._watchdog):
            if thread and thread is not threading.current_thread():
                thread.join()

    def _refuse_if_full(self, task: Task) -> None:
        if self.pending >= self._most_pending:
            raise Busy(f"{self.pending} items are pending; wait for some, or raise `max_pending`")
        if self._pending_bytes and self._pending_bytes + task.input_bytes > self._most_pending_bytes:
            pending = format_size(self._pending_bytes)
            raise Busy(f"{pending} of inputs are pending; wait for some, or raise `max_pending_bytes`")

    def _count_off(self, task: Task) -> None:
        self.pending -= 1
        self._pending_bytes -= task.input_bytes
        task.pipeline.count_items(1, task.error is not None)

    # Lanes.

    def _wake_lanes(self) -> None:
        wanted = self.lanes + len(self._running) - self._working_windows()
        while len(self._threads) < min(wanted, self.pending):
            self._threads.append(threading.Thread(target=self._lane, name="tightrope-lane", daemon=True))
            self._threads[-1].start()
        self._changed.notify_all()

    def _lane(self) -> None:
        while True:
            with self._mutex:
                while (window := self._next_window()) is None:
                    if self._closed.is_set():
                        return
                    self._changed.wait()
            if window.graph.cores or self._has_pinned_a_lane:
                self._has_pinned_a_lane = True
                keep_to(window.graph.cores)
            self._run(window)
            del window  # An idle lane must not keep its last results alive.

    def _run(self, window: Window) -> None:
        outer = getattr(_this_thread, "scheduler", None)
        _this_thread.scheduler = self
        has_ended = True
        try:
            has_ended = run_window(window, self._gives_way)
        finally:
            _this_thread.scheduler = outer
            if has_ended:
                self._finish(window)
        if not has_ended:
            self._suspend(window)

    def _finish(self, window: Window) -> None:
        with self._mutex:
            finished = self._close_window(window)
        for task in finished:
            task.finish()

    # Turns.

    def _gives_way(self, window: Window) -> bool:
        """Say whether a window that is between turns should go back into the queue."""
        window.last_turn_ended = perf_counter()
        lock = self._lock
        is_in_the_way = self._pauses or lock.a_claim_is_waiting or lock.waiting_reservations
        if window.runs_alone or not (is_in_the_way or self._queue or self._suspended):
            return False
        if window.last_turn_ended - window.on_lane_since < _LEAST_LANE_SECONDS:
            return False
        with self._mutex:
            own, waiting = window.tasks[0], self._waiting()
            if any(task.runs_alone for task in waiting):  # It starts only when all that has begun has ended.
                return False
            rank = self._queue.rank_now(own)
            ahead = [task for task in waiting if self._order(task) < (True, rank) and not _follows(task, own)]
            if not (is_in_the_way or ahead):
                return False
            # What it carries must leave room to run an item, once the window that takes its place has its own back.
            successor = self._suspended.get(ahead[0]) if ahead else None
            return all(
                not claim.used or claim.used - (successor.bytes_in(place) if successor else 0) <= claim.pool.reservable
                for place, claim in window.claims.items()
            )

    def _suspend(self, window: Window) -> None:
        suspended = suspend(window)
        with self._mutex:
            self._running.remove(window)
            window.pipeline.running -= 1
            window.tasks[0].rank = self._queue.rank_now(window.tasks[0])
            self._suspended.add(suspended)
            self._wake_lanes()

    def _carry_on(self, first: Task) -> Window:
        suspended = self._suspended.remove(first)
        window = suspended.window
        window.claims = self._claims_for(window.bound, window.sessions)
        for place, reservation in suspended.reservations.items():
            window.claims[place].take_over(reservation)
        window.on_lane_since = window.last_turn_ended = perf_counter()
        window.pipeline.running += 1
        self._running.append(window)
        return window

    def _waiting(self) -> list[Task]:
        """Give each pipeline's first task and each suspended window's, in the order in which they should run."""
        firsts = self._queue.firsts()
        return sorted([*firsts, *self._suspended], key=self._order) if self._suspended else firsts

    def _order(self, task: Task) -> tuple[bool, tuple[float, int]]:
        """A suspended window whose tasks were all cancelled comes first, since it has only memory to give back."""
        suspended = self._suspended.get(task)
        return not suspended or any(other.is_live for other in suspended.window.tasks), task.rank

    # Admission.

    def _working_windows(self) -> int:
        """Count the windows that take up a lane. One that waits for a stalled window's memory is as good as stalled."""
        if not self._stalled:
            return len(self._running)
        return len(self._running) - self._stalled - self._lock.a_claim_is_waiting

    def _has_free_lane(self) -> bool:
        if self._pauses or self._working_windows() >= self.lanes:
            return False
        if self._lock.a_claim_is_waiting and not self._stalled:
            return False
        return not self._running or self._stalled > 0 or not self._running[0].runs_alone

    def _next_window(self) -> Window | None:
        if not (self._queue or self._suspended) or not self._has_free_lane():
            return None
        for first in self._waiting():
            if self._must_be_passed(first):
                continue
            # A task that waits for memory is not overtaken, or smaller ones could starve it.
            if not self._has_room_for(first):
                return None
            if self._suspended.get(first):
                return self._carry_on(first)
            return self._open_window(self._queue.take(first, self._window_size(first)))
        return None

    def _must_be_passed(self, task: Task) -> bool:
        """Say whether the task cannot start however long other pipelines hold back, so that they may go first."""
        pipeline = task.pipeline
        if pipeline.running >= pipeline.bound.lanes:
            return True
        if self._suspended.get(task):
            return False
        if pipeline.is_closed or any(_follows(task, first) for first in self._suspended):
            return True
        if task.runs_alone:
            return bool(self._stalled or self._memory.child_room.nbytes or self._suspended)
        if not self._stalled:
            return False
        least = pipeline.bound.plan.least
        is_short = any(pool.room() < least.get(place, 0) for place, pool in self._memory.pools.items())
        return is_short and not self._working_windows()

    def _has_room_for(self, task: Task) -> bool:
        """Say whether the task's window fits beside those that are working. With none, it takes what there is."""
        if not self._working_windows():
            return True
        if task.runs_alone:
            return False
        pipeline, pools = task.pipeline, self._memory.pools
        bound = pipeline.bound
        if pipeline.running and not pipeline.has_opened and bound.lanes * bound.plan.opening > pools[HOST].spare:
            return False  # The first window opens the sessions, and needs the others' room for that.
        staying, claims = bound.lane_sessions.staying, bound.plan.claims
        if suspended := self._suspended.get(task):
            claims = {place: nbytes - suspended.bytes_in(place) for place, nbytes in claims.items()}
        return all(pool.room(staying.get(place, frozenset())) >= claims.get(place, 0) for place, pool in pools.items())

    def _window_size(self, first: Task) -> int:
        pipeline = first.pipeline
        if first.runs_alone:
            return 1
        # What is queued is shared between the lanes, so that they finish together.
        size = min(pipeline.window_size, math.ceil(self._queue.length(pipeline) / pipeline.bound.lanes))
        if size == 1:
            return 1
        plan, room = pipeline.bound.plan, self._memory.pools[HOST].room()
        claim, least = plan.claims[HOST], plan.least[HOST]
        if room >= claim:
            return size
        # Reservations have taken some of the planned room, so the window narrows in proportion.
        fitting = (plan.batch_sizes.window - 1) * (room - least) // max(1, claim - least)
        return min(size, 1 + max(0, fitting))

    def _open_window(self, tasks: list[Task]) -> Window:
        first, pipeline = tasks[0], tasks[0].pipeline
        is_alone = first.runs_alone or not (self._running or self._queue or self._suspended)
        sessions = pipeline.sessions_for_window(is_bulk=first.is_bulk, is_alone=is_alone)
        claims = self._claims_for(pipeline.bound, sessions)
        window = Window(pipeline, tasks, claims, sessions, self._memory, self._resume, self._has_suspended_windows)
        pipeline.running += 1
        self._running.append(window)
        return window

    def _claims_for(self, bound: BoundPlan, sessions: SessionSet) -> dict[str, Claim]:
        limits = bound.plan.claims
        return {
            place: Claim(pool, limits.get(place, 0), sessions.staying.get(place, frozenset()), sessions.cycle)
            for place, pool in self._memory.pools.items()
        }

    def _has_suspended_windows(self) -> bool:
        """Say, for a window that has the only claim, whether others are suspended or about to be."""
        return bool(self._suspended) or len(self._running) > 1

    def _close_window(self, window: Window) -> list[Task]:
        """Queue the window's tasks that must start again, and give the others."""
        self._running.remove(window)
        window.pipeline.running -= 1
        self._stalled -= window.has_stalled
        finished = []
        for task in window.tasks:
            if task.restarts and task.error is None:
                task.restarts = False
                task.is_live = task.runs_alone = True
                self._queue.put_first(task)
            else:
                self._queue.let_next_in(task)
                self._count_off(task)
                finished.append(task)
        lock = self._lock
        if self._queue or self._suspended:
            self._wake_lanes()
        elif self._pauses or lock.a_claim_is_waiting or lock.waiting_reservations or window.pipeline.is_closed:
            self._changed.notify_all()
        return finished

    # Stalls.

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            with self._mutex:
                self._changed.wait_for(lambda: self._queue or self._suspended or self._pauses or self._closed.is_set())
                self._find_stalls()

    def _find_stalls(self) -> None:
        waiting = {task.pipeline for task in self._waiting()}
        for window in self._running:
            is_in_the_way = self._pauses or waiting - {window.pipeline}
            if is_in_the_way and window.stall_if_slower_than(_STALL_SECONDS):
                self._stalled += 1
        if self._stalled:
            self._wake_lanes()

    def _resume(self, window: Window) -> None:
        """Give a stalled window whose op has returned its room back. It must not allocate while a plan is installed."""
        with self._mutex:
            self._changed.wait_for(lambda: not (window.has_stalled and self._pauses))
            if window.has_stalled:
                window.has_stalled = False
                self._stalled -= 1
                for claim in window.claims.values():
                    claim.widen()
