"""Waiting tasks: higher priority first, first in first out within a level, and aged so that none starves."""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tightrope.runtime.execution.task import Task

if TYPE_CHECKING:
    from tightrope.runtime.execution.loaded import LoadedPipeline

SECONDS_PER_LEVEL = 30.0  # Waiting this long is worth one level of priority.


class Queue:
    """Use it under the ledger's lock."""

    def __init__(self) -> None:
        self._heaps: dict[LoadedPipeline, list[tuple[tuple[float, int], Task]]] = {}
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def length(self, program: LoadedPipeline) -> int:
        return len(self._heaps.get(program, ()))

    def put(self, task: Task) -> None:
        # All age at one rate, so their order never changes and a heap can hold it.
        task.rank = (time.monotonic() / SECONDS_PER_LEVEL - task.priority, next(self._arrivals))
        if task.stream and task.stream.is_busy:
            task.stream.waiting.append(task)
            return
        if task.stream:
            task.stream.is_busy = True
        self.put_back(task)

    def put_back(self, task: Task) -> None:
        heapq.heappush(self._heaps.setdefault(task.program, []), (task.rank, task))

    def left(self, task: Task) -> None:
        """The task is over, so the next of its stream may go."""
        if task.stream and task.stream.waiting:
            self.put_back(task.stream.waiting.popleft())
        elif task.stream:
            task.stream.is_busy = False

    def first(self) -> Task | None:
        return min((heap[0] for heap in self._heaps.values()), default=(None, None))[1]

    def take(self, most: int) -> list[Task]:
        """The first task, and those behind it that can share its window without slowing it to their level."""
        first = self.first()
        assert first
        heap = self._heaps[first.program]
        taken = [heapq.heappop(heap)[1]]
        while heap and len(taken) < most and heap[0][1].priority == first.priority and not heap[0][1].alone:
            taken.append(heapq.heappop(heap)[1])
        if not heap:
            del self._heaps[first.program]
        return taken

    def remove(self, task: Task) -> bool:
        if task.stream and task in task.stream.waiting:
            task.stream.waiting.remove(task)
            return True
        heap = self._heaps.get(task.program, [])
        if (task.rank, task) not in heap:
            return False
        heap.remove((task.rank, task))
        heapq.heapify(heap)
        if not heap:
            del self._heaps[task.program]
        self.left(task)
        return True

    def drain(self, program: LoadedPipeline) -> Iterator[Task]:
        while heap := self._heaps.pop(program, None):
            for _, task in heap:
                yield task
                self.left(task)
