"""Lanes: threads that each take a window from the queue when its claims fit, and run it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.queue import Queue
from tightrope.runtime.execution.task import Task
from tightrope.runtime.execution.window import Window
from tightrope.runtime.memory.claim import admit
from tightrope.runtime.memory.pool import Pool, PoolLock
from tightrope.runtime.system.cores import keep_to
from tightrope.schemas.errors import Busy, PipelineError
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import format_size

_this_thread = threading.local()


def is_in_a_window(scheduler: Scheduler) -> bool:
    return getattr(_this_thread, "scheduler", None) is scheduler


class Scheduler:
    def __init__(self, ledger: PoolLock, pools: Mapping[str, Pool], most_pending: int, most_pending_bytes: int) -> None:
        self._ledger = ledger
        self._changed = ledger.changed
        self._pools = pools
        self._most_pending = most_pending
        self._most_pending_bytes = most_pending_bytes
        self._queue = Queue()
        self._running: list[Window] = []
        self._threads: list[threading.Thread] = []
        self._pauses = 0
        self._has_pinned = False
        self._is_closed = False
        self.lanes = 1
        self.pending = 0
        self._pending_bytes = 0

    def submit(self, tasks: Sequence[Task], *, bounded: bool = False) -> None:
        """Callers that wait, or that look ahead only so far, bound themselves."""
        with self._changed:
            for task in tasks:
                if task.program.is_closed:
                    raise PipelineError("the pipeline is closed")
                if bounded and self.pending >= self._most_pending:
                    raise Busy(f"{self.pending} items are pending; wait for some, or raise `max_pending`")
                if bounded and self._pending_bytes and self._pending_bytes + task.nbytes > self._most_pending_bytes:
                    pending = format_size(self._pending_bytes)
                    raise Busy(f"{pending} of inputs are pending; wait for some, or raise `max_pending_bytes`")
                self.pending += 1
                self._pending_bytes += task.nbytes
                self._queue.put(task)
            self._start_lanes()
            self._changed.notify_all()

    def run_here(self, task: Task) -> bool:
        """Run a quick task on the caller's thread if it could start at once. Waking a lane can take longer."""
        with self._changed:
            if self._queue or task.program.is_closed or (task.stream and task.stream.is_busy):
                return False
            if (window := self._admit(task, [task])) is None:
                return False
            self.pending += 1
            if task.stream:
                task.stream.is_busy = True
        self._run(window)
        return True

    def cancel(self, task: Task) -> None:
        with self._changed:
            task.cancel()
            if was_waiting := not task.is_running and self._queue.remove(task):
                self._count_off(task)
                self._changed.notify_all()
        if was_waiting:
            task.finish()

    def retire(self, program: LoadedPipeline) -> None:
        """Cancel all its work, and wait until the engines have let go."""
        with self._changed:
            program.is_closed = True
            for window in self._running:
                for task in window.tasks if window.program is program else ():
                    task.cancel()
            dropped = list(self._queue.drain(program))
            self._changed.wait_for(lambda: not program.running)
            dropped += self._queue.drain(program)
            for task in dropped:
                task.cancel()
                self._count_off(task)
            self._changed.notify_all()
        for task in dropped:
            task.finish()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No window runs inside the block."""
        try:
            with self._changed:
                self._pauses += 1
                self._changed.wait_for(lambda: not self._running)
            yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._start_lanes()
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start_lanes(self) -> None:
        while len(self._threads) < min(self.lanes, self.pending):
            self._threads.append(threading.Thread(target=self._lane, name="tightrope-lane", daemon=True))
            self._threads[-1].start()

    def _lane(self) -> None:
        while True:
            with self._changed:
                while (window := self._admit(self._queue.first())) is None:
                    if self._is_closed:
                        return
                    self._changed.wait()
            if window.program.cores or self._has_pinned:
                self._has_pinned = True
                keep_to(window.program.cores)
            self._run(window)
            del window

    def _admit(self, first: Task | None, tasks: list[Task] | None = None) -> Window | None:
        running = self._running
        if first is None or self._pauses or self._ledger.a_claim_is_waiting or len(running) >= self.lanes:
            return None
        program = first.program
        claims = program.plan.claims
        if running:
            if program.is_closed or first.alone or running[0].tasks[0].alone or program.running >= program.lanes:
                return None
            opening = 0 if program.has_opened else program.lanes * program.plan.opening
            if program.running and opening and opening > self._pools[HOST].spare:
                return None  # The first window opens the sessions, and needs the others' room for that.
            for place, pool in self._pools.items():
                if pool.room(program.crew.staying.get(place, frozenset())) < claims.get(place, 0):
                    return None
        if tasks is None:
            # Share what is queued between the lanes, so that they finish together.
            fair = -(-self._queue.length(program) // program.lanes)
            tasks = self._queue.take(1 if first.alone else min(program.window, fair))
        has_company = not first.alone and bool(running or self._queue)
        crew = program.solo if program.goes_solo(is_bulk=first.is_bulk, has_company=has_company) else program.crew
        admitted = {
            place: admit(pool, claims.get(place, 0), crew.staying.get(place, frozenset()), crew.cycle)
            for place, pool in self._pools.items()
        }
        for task in tasks:
            task.is_running = True
        program.running += 1
        running.append(Window(program, tasks, admitted, crew))
        return running[-1]

    def _run(self, window: Window) -> None:
        outer, _this_thread.scheduler = getattr(_this_thread, "scheduler", None), self
        try:
            window.run()
        finally:
            _this_thread.scheduler = outer
            finished = []
            with self._changed:
                self._running.remove(window)
                window.program.running -= 1
                for task in window.tasks:
                    task.is_running = False
                    if task.restarts and task.error is None:
                        task.restarts, task.is_live, task.alone = False, True, True
                        task.rank = (-float("inf"), id(task))
                        self._queue.put_back(task)
                        self._start_lanes()
                    else:
                        self._queue.left(task)
                        self._count_off(task)
                        finished.append(task)
                if self._queue or self._pauses or self._ledger.a_claim_is_waiting or window.program.is_closed:
                    self._changed.notify_all()
            for task in finished:
                task.finish()

    def _count_off(self, task: Task) -> None:
        self.pending -= 1
        self._pending_bytes -= task.nbytes
        task.program.stats.items += 1
        task.program.stats.failed += task.error is not None
