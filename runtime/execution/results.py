"""The end of an item: its outputs go to the caller, and its next state to its stream."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tightrope.runtime.execution.rows import Row, value_at
from tightrope.runtime.execution.task import StreamState
from tightrope.runtime.execution.window import Window
from tightrope.runtime.graph.steps import Named, Read, State
from tightrope.runtime.memory.claim import Shortage
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import InputError
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import PhotoType, TensorType
from tightrope.schemas.values import Image, Record, Typed, size_of, type_of


def conclude(window: Window, row: Row) -> None:
    """Give a row's task its outputs. Whatever outlives the window moves from its claim into a reservation."""
    graph, task = window.graph, row.task
    state = _next_state(window, row) if graph.states else None
    if row.selection:
        outputs = {name: _selected(window, row, named) for name, named in row.selection.outputs.items()}
    else:
        outputs = {name: _exported(row.get(read)) for name, read in graph.outputs.items()}
    for name in task.on_device:
        key, read = graph.device_outputs[name]
        if (tensor := row.get(read)) is not None:
            outputs[name] = DeviceTensor(window.memory.work_blocks[key].backend, tensor)
    if task.reservation:
        slots = {read.slot for read in graph.outputs.values()}
        beyond_plan = sum(row.sizes.get(slot, 0) for slot in slots) - task.result_bytes
        if beyond_plan > 0:
            window.claims[HOST].transfer(beyond_plan, task.reservation)
            task.result_bytes += beyond_plan
    if state and task.stream:
        _keep_state(window, task.stream, state)
    task.outputs = outputs


def send_partial(window: Window, row: Row, *, is_last: bool = False) -> None:
    """Give out whatever is new in the partial outputs that the row's task wants."""
    graph, task = window.graph, row.task
    for name in graph.partial:
        read = graph.outputs[name]
        if row.selection and name not in row.selection.outputs:
            continue
        if read.path and not is_last and _may_grow(window, read.slot):  # Its last element, say, is not settled yet.
            continue
        try:
            if task.sender and task.is_live and (value := row.get(read)) is not None:
                task.sender.send(name, value, _exported)
        except Exception as error:
            window.fail(task, f"giving out {name}", error)


def _may_grow(window: Window, slot: int) -> bool:
    followers = window.bound.followers
    return slot in followers or any(step.output == slot for steps in followers.values() for step in steps)


def _selected(window: Window, row: Row, named: Named) -> Any:
    """Give a value that the item asked for by name, from whichever place it is in."""
    if not isinstance(named, Read):
        return Record({name: _selected(window, row, field) for name, field in named.items()})
    value = row.values.get(named.slot)
    if value is not None and row.selection and (key := row.selection.devices.get(named.slot)):
        window.claims[HOST].reserve(size_of(value))
        value = window.memory.work_blocks[key].backend.download(value)
    return _exported(value_at({named.slot: value}, named))


def _next_state(window: Window, row: Row) -> dict[int, Any]:
    """Give the values that the stream's next item will see, by slot. One whose maker was skipped stays as it was."""
    values = {}
    for state in window.graph.states:
        value = row.get(state.next)
        if value is None:
            continue
        _check_next(state, value)
        if isinstance(value, np.ndarray):
            window.claims[HOST].reserve(value.nbytes)
            value = value.copy()
            value.flags.writeable = False
        values[state.slot] = value
    return values


def _check_next(state: State, value: Any) -> None:
    kind = type_of(value)
    if not isinstance(kind, TensorType) or not kind.agrees_with(state.type):
        raise InputError(f"the state {state.name!r} is {state.type}, but its next value is {kind}")
    for axis, sizes in state.ranges.items():
        if kind.shape and kind.shape[axis] not in sizes:
            allowed = f"{sizes[0]}..{sizes[-1]}"
            raise InputError(f"the state {state.name!r} may be {allowed} on axis {axis}, but its next value is {kind}")


def _keep_state(window: Window, stream: StreamState, values: Mapping[int, Any]) -> None:
    """Store the next state in the stream, whose reservations follow its real size."""
    sizes: Counter[str] = Counter()
    for slot, value in {**stream.values, **values}.items():
        sizes[window.graph.place_of(slot)] += size_of(value)
    for place, nbytes in sizes.items():
        reservation = stream.reservations[place]
        growth = nbytes - stream.planned_bytes.get(place, 0) - reservation.nbytes
        if growth > 0:
            pool = reservation.pool
            if growth > pool.reservable:
                raise Shortage(place, pool.limits.least + growth, growth - pool.reservable, is_alone=True)
            window.claims[place].transfer(growth, reservation)
    stream.values.update(values)


def _exported(value: Any) -> Any:
    """Give a value that the caller may keep and change. Read-only arrays are borrowed, or belong to the pipeline."""
    if isinstance(value, np.ndarray):
        return value if value.flags.writeable else value.copy()
    if isinstance(value, str | int | float) or value is None:
        return value
    if isinstance(value, Mapping):
        return Record({name: _exported(field) for name, field in value.items()})
    if isinstance(value, list | tuple):
        return [_exported(element) for element in value]
    if isinstance(value, Image):
        return _exported(value.pixels)
    if isinstance(value, Typed) and isinstance(value.type, PhotoType):
        return getattr(value, "name", value)  # A picture that was never decoded is known by its file's name.
    return value
