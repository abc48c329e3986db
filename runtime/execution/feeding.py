"""`map`: keeps the lanes fed a bounded way ahead, and gives finished tasks back in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.scheduler import Scheduler
from tightrope.runtime.execution.task import Task
from tightrope.runtime.memory.pool import Pool
from tightrope.runtime.planning.fit import output_bytes
from tightrope.schemas.errors import TightropeError

_END = object()
_LEAST_AHEAD = 6  # For each lane, so that one slow item does not leave the others idle.


class Feed:
    """A collection is read on the caller's thread. Anything else may block, so it gets a thread of its own."""

    def __init__(
        self, program: LoadedPipeline, scheduler: Scheduler, pool: Pool, make_task: Callable[[Any], Task]
    ) -> None:
        self._program = program
        self._scheduler = scheduler
        self._pool = pool
        self._make_task = make_task
        self._changed = threading.Condition()
        # Each with the bytes that it takes from the queue's allowance, and those lent to it by the pool.
        self._ahead: deque[tuple[Task | TightropeError, int, int]] = deque()
        self._held_back: Task | TightropeError | None = None  # Read already, but there was no room for it.
        self._allowance_used = 0
        self._is_over = False
        self._failure: BaseException | None = None

    def results(self, items: Iterable[Any]) -> Generator[Task | TightropeError]:
        source = iter(items)
        is_inline = isinstance(items, Collection)
        is_bulk = not isinstance(items, Collection) or len(items) > 1
        if not is_inline:
            threading.Thread(target=self._pull, args=(source,), name="tightrope-feed", daemon=True).start()
        try:
            while True:
                with self._changed:
                    if is_inline:
                        self._top_up(source, is_bulk)
                    self._changed.wait_for(lambda: self._ahead or self._is_over)
                    if not self._ahead:
                        break
                    entry = self._ahead[0][0]
                if isinstance(entry, Task):
                    entry.wait()
                with self._changed:
                    self._let_go()
                yield entry
            if self._failure:
                raise self._failure
        finally:
            with self._changed:
                self._is_over = True
                for entry, _, _ in reversed(self._ahead):  # From the back, so that none starts meanwhile.
                    if isinstance(entry, Task):
                        self._scheduler.cancel(entry)
                while self._ahead:
                    self._let_go()
                self._changed.notify_all()

    def _let_go(self) -> None:
        _, allowed, lent = self._ahead.popleft()
        self._allowance_used -= allowed
        if lent:
            self._pool.lend(-lent)
        self._changed.notify_all()

    def _wants_more(self) -> bool:
        return len(self._ahead) < self._program.lanes * max(2 * self._program.window, _LEAST_AHEAD)

    def _took(self, entry: Task | TightropeError, input_bytes: int) -> bool:
        """The first always goes: an item's own window pays for its result."""
        nbytes = input_bytes + output_bytes(self._program.plan.priced)
        if self._allowance_used + nbytes <= self._program.layout.queue_bytes:
            self._allowance_used += nbytes
            self._ahead.append((entry, nbytes, 0))
        elif self._pool.lend(nbytes):
            self._ahead.append((entry, 0, nbytes))
        elif not self._ahead:
            self._ahead.append((entry, 0, 0))
        else:
            return False
        return True

    def _entry(self, item: Any, is_bulk: bool) -> Task | TightropeError:
        try:
            if isinstance(item, TightropeError):
                return item
            task = self._make_task(item)
        except TightropeError as error:
            return error
        task.is_bulk = is_bulk
        return task

    def _top_up(self, source: Iterator[Any], is_bulk: bool) -> None:
        tasks = []
        while not self._is_over and self._wants_more():
            if (entry := self._held_back) is None:
                if (item := next(source, _END)) is _END:
                    self._is_over = True
                    break
                entry = self._entry(item, is_bulk)
            self._held_back = None if self._took(entry, 0) else entry
            if self._held_back is not None:
                break
            if isinstance(entry, Task):
                tasks.append(entry)
        self._scheduler.submit(tasks)

    def _pull(self, source: Iterator[Any]) -> None:
        try:
            for item in source:
                entry = self._entry(item, is_bulk=True)
                arrays = _reusable_arrays(entry)
                nbytes = sum(each.nbytes for each in arrays.values())
                with self._changed:
                    while not self._is_over and not self._took(entry, nbytes):
                        self._changed.wait()
                    if self._is_over:
                        return
                    if isinstance(entry, Task):
                        entry.inputs = {**entry.inputs, **{name: each.copy() for name, each in arrays.items()}}
                        try:
                            self._scheduler.submit([entry])
                        except TightropeError as error:
                            entry.fail(error)
                            entry.finish()
                            raise
                    del item, entry, arrays
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_over or self._wants_more())
                    if self._is_over:
                        return
        except BaseException as error:
            self._failure = error
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()


def _reusable_arrays(entry: Task | TightropeError) -> dict[str, np.ndarray]:
    """A camera may fill the same buffer again as soon as it is asked for the next frame."""
    inputs = entry.inputs if isinstance(entry, Task) else {}
    return {name: each for name, each in inputs.items() if isinstance(each, np.ndarray) and each.flags.writeable}
