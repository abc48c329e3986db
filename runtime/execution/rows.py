"""A row is an item, or an element of one. Skipping, failing and cancelling all just take rows out of steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tightrope.runtime.execution.selection import Selection
from tightrope.runtime.execution.task import Task
from tightrope.runtime.graph.steps import Read, Step
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import type_of


class Row:
    """The values of one item or element, by slot."""

    __slots__ = ("elements_run", "selection", "sizes", "task", "values")

    def __init__(self, task: Task, values: dict[int, Any], selection: Selection | None = None) -> None:
        self.selection = selection  # Only the row of the item itself has one.
        self.elements_run: dict[int, int] = {}  # By a loop's output.
        self.task = task
        self.values = values
        self.sizes: dict[int, int] = {}  # Of the values that this row made, and so must release.

    def passes(self, guards: Sequence[int]) -> bool:
        """Say whether the row takes part in a step with these guards."""
        return self.task.is_live and (not guards or all(map(self.values.get, guards)))

    def takes_part_in(self, step: Step) -> bool:
        """Say whether the row passes the step's guards, and its item needs the step."""
        return self.passes(step.guards) and not (self.selection and step.writes[0] in self.selection.skipped)

    def get(self, read: Read) -> Any:
        return value_at(self.values, read)


def value_at(values: Mapping[int, Any], read: Read) -> Any:
    """Give the value that `read` refers to, or None if it or anything on the way to it is null."""
    value = values.get(read.slot)
    for part in read.path:
        if value is None:
            break
        value = _part_of(value, part)
    return value


def _part_of(value: Any, part: str | int) -> Any:
    """An index past the end is null, since how many things a model finds is up to the picture."""
    if isinstance(value, Mapping):
        if str(part) not in value:
            raise InputError(f"there is no field {str(part)!r} in {type_of(value)}")
        return value[str(part)]
    if isinstance(part, int) and isinstance(value, list | tuple):
        return value[part] if -len(value) <= part < len(value) else None
    if isinstance(part, int) and isinstance(value, np.ndarray) and value.ndim:
        return np.array(value[part]) if -len(value) <= part < len(value) else None
    raise InputError(f"there is no {part!r} in {type_of(value)}")
