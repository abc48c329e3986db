"""Windows that have gone back into the queue between two turns, so that a long answer does not hold a lane.

Such a window gives up its claims. What it carries stays counted, as reservations, and it goes on where it stopped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.task import Task
from tightrope.runtime.execution.window import Window
from tightrope.runtime.memory.reservation import Reservation


@dataclass(frozen=True, slots=True)
class Suspended:
    """A window between turns, and the room for its values in each place."""

    window: Window
    reservations: Mapping[str, Reservation]

    def bytes_in(self, place: str) -> int:
        return self.reservations[place].nbytes if place in self.reservations else 0


def suspend(window: Window) -> Suspended:
    """Turn the window's claims into reservations. The caller must not hold the pool's lock."""
    reservations = {}
    for place, claim in window.claims.items():
        reservations[place] = Reservation(claim.pool)
        claim.transfer(claim.used, reservations[place])
        claim.close()
    return Suspended(window, reservations)


class SuspendedWindows:
    """They are known by their first tasks, which rank them among the queued ones. Use it under the pool's lock."""

    def __init__(self) -> None:
        self._by_task: dict[Task, Suspended] = {}

    def __bool__(self) -> bool:
        return bool(self._by_task)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._by_task)

    def add(self, suspended: Suspended) -> None:
        self._by_task[suspended.window.tasks[0]] = suspended

    def get(self, first: Task) -> Suspended | None:
        return self._by_task.get(first)

    def remove(self, first: Task) -> Suspended:
        return self._by_task.pop(first)

    def windows(self, pipeline: LoadedPipeline | None = None) -> list[Window]:
        """Give the windows of one pipeline, or of all."""
        return [entry.window for task, entry in self._by_task.items() if pipeline in (None, task.pipeline)]
