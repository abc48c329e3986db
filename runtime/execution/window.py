"""Runs a plan's steps over a window of rows, in one lane."""

from __future__ import annotations

import itertools
import logging
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.execution.inference import Inference
from tightrope.runtime.execution.loaded import LoadedPipeline, SessionSet, Tally
from tightrope.runtime.execution.rows import Row, exported
from tightrope.runtime.execution.task import Task
from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, Step
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.workspace import Workspace
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import EngineError, InputError, TightropeError
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import size_of, type_of

_log = logging.getLogger("tightrope")


class Window:
    def __init__(
        self, program: LoadedPipeline, tasks: Sequence[Task], claims: Mapping[str, Claim], crew: SessionSet
    ) -> None:
        self.program = program
        self.tasks = tasks
        self.claims = claims
        self.crew = crew
        self.graph = program.plan.graph
        self.tally = Tally()
        self.largest_work: dict[Workspace, int] = {}
        self._width = 1 if tasks[0].alone else program.plan.pace.width
        self._is_narrow = len(tasks) == 1 and self._width == 1

    def run(self) -> None:
        started = perf_counter()
        try:
            self._run_items()
        except BaseException as error:
            # Not an item's fault: Ctrl-C on the caller's own thread, or a fault in Tightrope.
            for task in self.tasks:
                task.fail(error)
        finally:
            try:
                for workspace in self.program.workspaces.values():
                    workspace.window_ended(self.largest_work.get(workspace, 0))
            except Exception:
                _log.exception("could not give work memory back")  # The items are done, and the lane must go on.
            for claim in self.claims.values():
                claim.close()
            self.program.record(self.tally, len(self.tasks), perf_counter() - started)

    def _run_items(self) -> None:
        graph, rows = self.graph, []
        for task in self.tasks:
            values = {slot: task.inputs[name] for name, slot in graph.inputs.items()}
            values.update(graph.constants)
            if task.stream:
                values.update(task.stream.values)
            rows.append(Row(task, values))
        self._block(graph.steps, rows)
        for row in rows:
            if row.task.is_live:
                try:
                    self._conclude(row)
                except Exception as error:
                    self.fail(row.task, "outputs", error)

    def _conclude(self, row: Row) -> None:
        kept = {}
        for state in self.graph.states:
            if (value := row.get(state.next)) is None:
                continue  # Its maker was skipped, so it stays as it was.
            if not isinstance(kind := type_of(value), TensorType) or not kind.agrees_with(state.type):
                raise InputError(f"the state {state.name!r} is {state.type}, but its next value is {kind}")
            if isinstance(value, np.ndarray):
                value = value.copy()
                value.flags.writeable = False
            kept[state.slot] = value
        row.task.outputs = {name: exported(row.get(read)) for name, read in self.graph.outputs.items()}
        for name in row.task.on_device:
            key, read = self.graph.device_outputs[name]
            if (value := row.get(read)) is not None:
                row.task.outputs[name] = DeviceTensor(self.program.workspaces[key].backend, value)
        if row.task.stream:
            row.task.stream.values.update(kept)

    def fail(self, task: Task, name: str, error: Exception) -> None:
        if not task.is_live:
            return
        if isinstance(error, Shortage):
            if task.alone or (error.is_alone and self._is_narrow):
                task.fail(self.program.explain(self.program, error.place, error.needed, task.inputs))
            else:
                task.restarts, task.is_live = True, False
            return
        _log.debug("%s failed", name, exc_info=error)
        cause = str(error) if isinstance(error, TightropeError) else f"{type(error).__name__}: {error}"
        failure = (EngineError if isinstance(error, EngineError) else InputError)(f"{name}: {cause}")
        # The cause is for debugging, but its frames would keep tensors alive that are counted as freed.
        failure.__cause__ = None if isinstance(error, TightropeError) else _without_frames(error)
        task.fail(failure)

    def keep(self, row: Row, slot: int, value: Any) -> None:
        claim, nbytes = self.claims[self.graph.places.get(slot, HOST)], size_of(value)
        claim.reserve(nbytes)
        row.values[slot], row.sizes[slot] = value, nbytes

    def free(self, rows: Iterable[Row], slots: Sequence[int]) -> None:
        for row in rows:
            for slot in slots:
                row.values.pop(slot, None)
                self.claims[self.graph.places.get(slot, HOST)].release(row.sizes.pop(slot, 0))

    def _spent(self, name: str, started: float, kind: str = "step") -> None:
        ended = perf_counter()
        self.tally.seconds[name] = self.tally.seconds.get(name, 0.0) + ended - started
        if self.program.observer:
            self.program.observer(kind, name, started, ended)

    def _block(self, steps: Sequence[Step], rows: Sequence[Row]) -> None:
        for phase in self.program.phases[id(steps)]:
            if isinstance(phase, tuple):
                for row in rows:
                    for call in phase:
                        if row.passes(call.guards):
                            started = perf_counter()
                            self._call(call, row)
                            self._spent(call.name, started)
                        self.free((row,), call.frees)
                if self.claims[HOST].pool.is_tight:
                    self.claims[HOST].settle()
                continue
            if active := [row for row in rows if row.passes(phase.guards)]:
                started = perf_counter()
                if isinstance(phase, Infer):
                    Inference(self, phase).run(active, rows)
                elif isinstance(phase, Copy):
                    for row in active:
                        self._copy(phase, row)
                else:
                    self._loop(phase, active)
                self._spent(phase.name, started, "copy" if isinstance(phase, Copy) else "step")
            self.free(rows, phase.frees)

    def _call(self, call: Call, row: Row) -> None:
        claim = self.claims[self.graph.places.get(call.output, HOST)]
        try:
            args = [row.get(read) for read in call.args]
            named = {port: row.get(read) for port, read in call.named.items()}
            if not call.takes_null and any(value is None for value in (*args, *named.values())):
                return
            cost = call.op.cost(*args, **named)
            claim.reserve(cost)
            try:
                value = call.op.run(*args, **named)
            finally:
                claim.release(cost)
            self.keep(row, call.output, value)
        except Exception as error:
            self.fail(row.task, call.name, error)
        except SystemExit as error:
            self.fail(row.task, call.name, InputError(f"it called exit({error.code!r})"))

    def _copy(self, copy: Copy, row: Row) -> None:
        backend = self.program.workspaces[copy.backend].backend
        claim = self.claims[self.graph.place_of(copy.output)]
        try:
            if (value := row.get(copy.source)) is None or (copy.only_for and copy.only_for <= row.task.on_device):
                return
            if isinstance(value, DeviceTensor):  # The caller's, and there already.
                if type(value._backend) is not type(backend):
                    raise InputError(f"{value!r} belongs to another engine; give its `.numpy()`")
                self.keep(row, copy.output, value._held)
                return
            value = value if copy.to_host else as_tensor(value, None)
            claim.reserve(nbytes := size_of(value))
            try:
                moved = backend.download(value) if copy.to_host else backend.upload(value)
            finally:
                claim.release(nbytes)
            self.keep(row, copy.output, moved)
            self.tally.copied.append((copy.to_host, nbytes))
        except Exception as error:
            self.fail(row.task, f"copying {copy.name}", error)

    def _elements(self, loop: Loop, rows: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
        for row in rows:
            try:
                if (elements := row.get(loop.over)) is None:
                    continue
                if not isinstance(elements, list | tuple) and not getattr(elements, "ndim", 0):
                    raise InputError(f"`for_each` needs a list, but got {type_of(elements)}")
                self.keep(row, loop.output, [])
            except Exception as error:
                self.fail(row.task, loop.name, error)
                continue
            for element in elements:
                if row.task.is_live:
                    value = as_tensor(element, None) if isinstance(elements, np.ndarray) else element
                    yield row, Row(row.task, {**row.values, loop.element: value})

    def _loop(self, loop: Loop, rows: Sequence[Row]) -> None:
        elements, host = self._elements(loop, rows), self.claims[HOST]
        while chunk := list(itertools.islice(elements, self._width)):
            self._block(loop.steps, [inner for _, inner in chunk])
            for row, inner in chunk:
                try:
                    is_kept = inner.passes(() if loop.keep is None else (loop.keep,))
                    result = inner.get(loop.result) if is_kept else None
                    self.free((inner,), list(inner.sizes))
                    if is_kept:
                        host.reserve(nbytes := size_of(result))
                        row.sizes[loop.output] += nbytes
                        row.values[loop.output].append(result)
                except Exception as error:
                    self.fail(row.task, loop.name, error)
            del chunk, inner


def _without_frames(error: Exception) -> Exception:
    """Its traceback as text. Even a cleared frame keeps its callers alive, and with them the whole window."""
    text = "".join(traceback.format_exception(error))
    error.__traceback__ = error.__cause__ = error.__context__ = None
    error.add_note(text)
    return error
