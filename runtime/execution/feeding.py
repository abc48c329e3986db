"""`map`: keeps the lanes fed a bounded way ahead, and gives finished tasks back in order.

Each item that is read ahead reserves room for its input and its planned result. A result that turns out larger takes
more. If waiting results then leave a later item too little room, that item runs again when its turn comes, and any
large results behind it are dropped and computed again, so that whether an item fits never depends on its neighbours.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.scheduler import Scheduler
from tightrope.runtime.execution.snapshots import may_be_refilled, snapshot, snapshot_bytes
from tightrope.runtime.execution.task import Task
from tightrope.runtime.memory.pool import Pool
from tightrope.runtime.memory.reservation import Reservation
from tightrope.schemas.errors import TightropeError

_END = object()
_LEAST_AHEAD = 6  # For each lane, so that one slow item does not leave the others idle.


@dataclass(slots=True)
class _Entry:
    """One item between the source and the reader of results."""

    task: Task
    inputs: Mapping[str, Any]  # They are kept in case the item must run again.
    reservation: Reservation
    input_bytes: int = 0
    planned_result_bytes: int = 0
    is_submitted: bool = False
    is_borrowed: bool = False  # There was no room for a copy, so the source must not go on until it is done.

    @property
    def extra_bytes(self) -> int:
        """Its result is this much larger than planned."""
        return self.task.result_bytes - self.planned_result_bytes


class Feed:
    """One call of `map`. A collection is read on the caller's thread; anything else may block, so it gets its own."""

    def __init__(
        self, pipeline: LoadedPipeline, scheduler: Scheduler, pool: Pool, make_task: Callable[[Any], Task]
    ) -> None:
        self._pipeline = pipeline
        self._scheduler = scheduler
        self._pool = pool
        self._make_task = make_task
        self._changed = threading.Condition()
        self._ahead: deque[_Entry] = deque()
        self._held_back: _Entry | None = None  # It has been read, but there was no room for it.
        self._is_bulk = True
        self._copies_inputs = True
        self._has_unsubmitted = False
        self._is_retrying = False
        self._reader_has_large_result = False
        self._is_exhausted = False  # No more items will be read.
        self._failure: BaseException | None = None

    def results(self, items: Iterable[Any]) -> Generator[Task]:
        """Give a finished task for each item, in order. Closing the generator cancels the rest."""
        source = iter(items)
        is_inline = isinstance(items, Collection)
        self._is_bulk = not isinstance(items, Collection) or len(items) > 1
        self._copies_inputs = may_be_refilled(items)
        if not is_inline:
            threading.Thread(
                target=self._read_on_this_thread, args=(source,), name="tightrope-feed", daemon=True
            ).start()
        try:
            while entry := self._next_finished(source if is_inline else None):
                try:
                    yield entry.task
                finally:
                    entry.reservation.release()  # Until the reader asks for the next result, it has this one in hand.
                    del entry
            if self._failure:
                raise self._failure
        finally:
            self._cancel_the_rest()

    def _next_finished(self, inline_source: Iterator[Any] | None) -> _Entry | None:
        with self._changed:
            self._reader_has_large_result = False
            if inline_source:
                self._read_inline(inline_source)
            self._submit_waiting()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ahead or self._is_exhausted)
            if not self._ahead:
                return None
            entry = self._ahead[0]
        entry.task.wait()
        if entry.task.was_crowded and not entry.task.is_ordered:
            self._run_again_alone(entry)
        with self._changed:
            self._ahead.popleft()
            self._reader_has_large_result = entry.extra_bytes > 0
            entry.inputs = {}
            entry.reservation.shrink_to(entry.extra_bytes)
            self._changed.notify_all()
        return entry

    # Reading the source.

    def _wants_more(self) -> bool:
        if self._is_exhausted or (self._ahead and self._ahead[-1].is_borrowed):
            return False
        pipeline = self._pipeline
        return len(self._ahead) < pipeline.bound.lanes * max(2 * pipeline.window_size, _LEAST_AHEAD)

    def _read_inline(self, source: Iterator[Any]) -> None:
        while self._wants_more():
            if self._held_back is None:
                item = next(source, _END)
                if item is _END:
                    self._is_exhausted = True
                    return
                self._held_back = self._entry_for(item)
            if not self._add(self._held_back):
                return
            self._held_back = None

    def _read_on_this_thread(self, source: Iterator[Any]) -> None:
        try:
            for item in source:
                entry = self._entry_for(item)
                del item
                with self._changed:
                    while not self._is_exhausted and not self._add(entry):
                        self._changed.wait()
                    del entry
                    self._submit_waiting()
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_exhausted or self._wants_more())
                    if self._is_exhausted:
                        return
        except BaseException as error:
            self._failure = error
        finally:
            with self._changed:
                self._is_exhausted = True
                self._changed.notify_all()

    def _entry_for(self, item: Any) -> _Entry:
        """Give an entry for an item. One that is an error, or cannot be a task, is finished already."""
        reservation = Reservation(self._pool, is_queued=True)
        try:
            if isinstance(item, TightropeError):
                raise item
            task = self._make_task(item)
        except TightropeError as error:
            failed = Task(self._pipeline, {})
            failed.fail(error.with_traceback(None))
            failed.finish()
            return _Entry(failed, {}, reservation, is_submitted=True)
        task.is_bulk, task.reservation = self._is_bulk, reservation
        return _Entry(task, task.inputs, reservation)

    def _add(self, entry: _Entry) -> bool:
        """Append the entry if there is room for it, and say whether it was. The first always goes."""
        if not entry.is_submitted:
            input_bytes = sum(map(snapshot_bytes, entry.inputs.values())) if self._copies_inputs else 0
            result_bytes = self._pipeline.bound.plan.sizes.output_bytes
            if entry.reservation.grow_if_spare(input_bytes + result_bytes):
                entry.input_bytes = input_bytes
                entry.task.result_bytes = entry.planned_result_bytes = result_bytes
                if self._copies_inputs:
                    entry.task.inputs = entry.inputs = {name: snapshot(value) for name, value in entry.inputs.items()}
            elif self._ahead:
                return False
            else:
                entry.is_borrowed = True
            self._has_unsubmitted = True
        self._ahead.append(entry)
        return True

    # Submitting.

    def _submit_waiting(self) -> None:
        if not self._has_unsubmitted or self._is_retrying:
            return
        entries = [entry for entry in self._ahead if not entry.is_submitted]
        self._has_unsubmitted = False
        if entries and entries[0].task.is_ordered:
            # An item of a stream cannot run again out of turn, so it does not start while large results wait.
            earlier = (entry for entry in self._ahead if entry.is_submitted)
            may_start = all(entry.task.is_done and not entry.extra_bytes for entry in earlier)
            may_start = may_start and not self._reader_has_large_result
            self._has_unsubmitted = len(entries) > 1 or not may_start
            entries = entries[:1] if may_start else []
        for entry in entries:
            entry.is_submitted = True
            if entry.task.is_ordered:
                entry.task.on_done = self._submit_next_of_stream
        self._submit([entry.task for entry in entries])

    def _submit_next_of_stream(self, _: Task) -> None:
        with self._changed:
            self._submit_waiting()

    def _submit(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        try:
            self._scheduler.submit(tasks)
        except TightropeError as error:  # The pipeline has been closed.
            self._failure, self._is_exhausted = error, True
            for task in tasks:
                task.fail(error)
                task.finish()

    def _run_again_alone(self, first: _Entry) -> None:
        """Run the first entry again, with no waiting results of this feed in its way."""
        with self._changed:
            self._is_retrying = True
            later = [entry for entry in self._ahead if entry is not first and entry.is_submitted and entry.inputs]
        for entry in reversed(later):  # From the back, so that none starts meanwhile.
            if entry.task.is_done or not self._scheduler.withdraw(entry.task):
                entry.task.wait()
                if not entry.extra_bytes:
                    continue
                self._scheduler.withdraw(entry.task)
            self._renew(entry)
        self._scheduler.withdraw(first.task)
        self._renew(first)
        first.is_submitted = first.task.runs_alone = True
        self._submit([first.task])
        first.task.wait()
        with self._changed:
            self._is_retrying = False
            self._has_unsubmitted = True

    def _renew(self, entry: _Entry) -> None:
        """Give the entry a fresh task for the same inputs, and drop any result that it has."""
        task = Task(self._pipeline, entry.inputs)
        task.is_bulk, task.reservation, task.result_bytes = self._is_bulk, entry.reservation, entry.planned_result_bytes
        entry.task, entry.is_submitted = task, False
        entry.reservation.shrink_to(entry.input_bytes + entry.planned_result_bytes)

    def _cancel_the_rest(self) -> None:
        with self._changed:
            self._is_exhausted = True
            entries, self._ahead = self._ahead, deque()
            self._changed.notify_all()
        for entry in reversed(entries):  # From the back, so that none starts meanwhile.
            # A task that is concluding may still add to its reservation, so that is released after it too.
            entry.task.on_done = _release_reservation
            self._scheduler.cancel(entry.task)
            entry.reservation.release()


def _release_reservation(task: Task) -> None:
    if task.reservation:
        task.reservation.release()
