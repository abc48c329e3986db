"""Waiting tasks: higher priority first, first in first out within a level, and aged so that none starves."""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator

from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.task import Task

SECONDS_PER_LEVEL = 30.0  # Waiting this long is worth one level of priority.

_Entry = tuple[tuple[float, int], Task]


class TaskQueue:
    """A heap of tasks for each pipeline, to be used under the pool's lock. A stream has one task in it at a time.

    Removing a task from the middle of a heap takes linear time, so its entry is left there and skipped later.
    """

    def __init__(self) -> None:
        self._heaps: dict[LoadedPipeline, list[_Entry]] = {}
        self._lengths: Counter[LoadedPipeline] = Counter()  # Without the entries that are to be skipped.
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def length(self, pipeline: LoadedPipeline) -> int:
        return self._lengths[pipeline]

    def rank_now(self, task: Task) -> tuple[float, int]:
        """Give the place of a task that arrives now. All age at one rate, so their order never changes."""
        return time.monotonic() / SECONDS_PER_LEVEL - task.priority, next(self._arrivals)

    def put(self, task: Task) -> None:
        task.rank = self.rank_now(task)
        if task.stream and task.stream.is_busy:
            task.stream.waiting[task] = None
            return
        if task.stream:
            task.stream.is_busy = True
        self._push(task)

    def put_first(self, task: Task) -> None:
        """Put a task that must start again in front of all others."""
        task.rank = (-math.inf, next(self._arrivals))
        self._push(task)

    def let_next_in(self, task: Task) -> None:
        """Queue the next task of this one's stream, now that this one is over."""
        if task.stream and task.stream.waiting:
            following = next(iter(task.stream.waiting))
            del task.stream.waiting[following]
            self._push(following)
        elif task.stream:
            task.stream.is_busy = False

    def firsts(self) -> list[Task]:
        """Give each pipeline's first task, in the order in which they should run."""
        return [task for _, task in sorted(heap[0] for heap in self._heaps.values())]

    def take(self, first: Task, most: int) -> list[Task]:
        """Take this task, and those behind it that can share its window without slowing it to their level."""
        taken = [first]
        self._pop(first)
        while len(taken) < most and (heap := self._heaps.get(first.pipeline)):
            _, task = heap[0]
            if task.priority != first.priority or task.runs_alone:
                break
            taken.append(task)
            self._pop(task)
        return taken

    def remove(self, task: Task) -> bool:
        """Take a task out if it is still waiting, and say whether it was."""
        if task.stream and task in task.stream.waiting:
            del task.stream.waiting[task]
            return True
        if not task.is_queued:
            return False
        self._pop(task)
        self.let_next_in(task)
        return True

    def drain(self, pipeline: LoadedPipeline) -> Iterator[Task]:
        """Take out all of a pipeline's tasks, but for those that wait behind a running task of their stream."""
        while heap := self._heaps.get(pipeline):
            _, task = heap[0]
            self.remove(task)
            yield task

    def _push(self, task: Task) -> None:
        task.is_queued = True
        self._lengths[task.pipeline] += 1
        heapq.heappush(self._heaps.setdefault(task.pipeline, []), (task.rank, task))

    def _pop(self, task: Task) -> None:
        """Mark the task as gone, and leave a task that is still queued at the top of its heap."""
        pipeline, heap = task.pipeline, self._heaps[task.pipeline]
        task.is_queued = False
        self._lengths[pipeline] -= 1
        if not self._lengths[pipeline]:
            del self._heaps[pipeline], self._lengths[pipeline]
        elif len(heap) > 2 * self._lengths[pipeline]:
            heap[:] = sorted(entry for entry in heap if entry[1].is_queued)
        else:
            while not heap[0][1].is_queued:
                heapq.heappop(heap)
