"""Runs a plan's steps over the rows of one window."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np

from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.execution.failures import item_error
from tightrope.runtime.execution.inference import Inference
from tightrope.runtime.execution.results import conclude
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.execution.window import Window
from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, Step
from tightrope.runtime.graph.walk import StepVisitor
from tightrope.schemas.device_tensor import DeviceTensor, parts_of
from tightrope.schemas.errors import InputError
from tightrope.schemas.facts import HOST
from tightrope.schemas.values import size_of, type_of

_log = logging.getLogger("tightrope")


def run_window(window: Window) -> None:
    """Take every task of the window to its outputs or its error, and release the window's memory."""
    try:
        _run_tasks(window)
    except Exception as error:  # No step is to blame, so it is a fault in Tightrope.
        failure = item_error("the executor", error)
        for task in window.tasks:
            task.fail(failure)
    except BaseException as error:  # Ctrl-C, on the caller's own thread.
        for task in window.tasks:
            task.fail(error)
    finally:
        _end(window)


def _run_tasks(window: Window) -> None:
    graph, rows = window.graph, []
    for task in window.tasks:
        values = {slot: task.inputs[name] for name, slot in graph.inputs.items()}
        values.update(graph.constants)
        if task.stream:
            values.update(task.stream.values)
        rows.append(Row(task, values))
    _BlockRunner(window, rows).visit_block(graph.steps)
    for row in rows:
        if row.task.is_live:
            try:
                conclude(window, row)
            except Exception as error:
                window.fail(row.task, "outputs", error)


def _end(window: Window) -> None:
    try:
        for key in window.bound.backends:
            block = window.memory.work_blocks[key]
            block.window_ended(window.largest_work.get(block, 0))
    except Exception:
        _log.exception("could not give work memory back")  # The items are done, and the lane must go on.
    for claim in window.claims.values():
        claim.close()
    window.pipeline.record(window.tally, len(window.tasks), perf_counter() - window.started)


class _BlockRunner(StepVisitor):
    """Runs one block of steps over some rows. An error takes only its own task out of the later steps."""

    def __init__(self, window: Window, rows: Sequence[Row]) -> None:
        self._window = window
        self._rows = rows

    def visit_block(self, steps: Sequence[Step]) -> None:
        for phase in self._window.bound.phases[id(steps)]:
            self.visit(phase)

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        window = self._window
        for row in self._rows:
            for call in calls:
                if row.passes(call.guards):
                    started = perf_counter()
                    self._call(call, row)
                    window.note_time(call.name, started)
                if call.frees:
                    window.free((row,), call.frees)
        if window.claims[HOST].pool.is_tight:
            window.claims[HOST].trim()

    def visit_infer(self, step: Infer) -> None:
        if active := self._active(step):
            started = perf_counter()
            Inference(self._window, step, self._rows).run(active)
            self._window.note_time(step.name, started)
        self._window.free(self._rows, step.frees)

    def visit_copy(self, step: Copy) -> None:
        if active := self._active(step):
            started = perf_counter()
            for row in active:
                try:
                    self._copy(step, row)
                except Exception as error:
                    self._window.fail(row.task, f"copying {step.name}", error)
            self._window.note_time(step.name, started, "copy")
        self._window.free(self._rows, step.frees)

    def visit_loop(self, step: Loop) -> None:
        if active := self._active(step):
            started = perf_counter()
            elements = self._elements(step, active)
            while self._run_body(step, list(itertools.islice(elements, self._window.loop_width))):
                pass
            self._window.note_time(step.name, started)
        self._window.free(self._rows, step.frees)

    def _active(self, step: Step) -> list[Row]:
        return [row for row in self._rows if row.passes(step.guards)]

    def _call(self, call: Call, row: Row) -> None:
        window = self._window
        claim = window.claim_for(call.output)
        try:
            args = [row.get(read) for read in call.args]
            named = {port: row.get(read) for port, read in call.named.items()}
            if not call.takes_null and any(value is None for value in (*args, *named.values())):
                return
            cost = call.op.cost(*args, **named)
            claim.reserve(cost)
            try:
                value = window.run_op(call.op, args, named)
            finally:
                claim.release(cost)
            window.keep(row, call.output, value)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            window.fail(row.task, call.name, error, call.op)

    def _copy(self, copy: Copy, row: Row) -> None:
        window, value = self._window, row.get(copy.source)
        is_unwanted = bool(copy.only_for) and copy.only_for <= row.task.on_device
        if value is None or is_unwanted:
            return
        backend = window.memory.work_blocks[copy.backend].backend
        if isinstance(value, DeviceTensor):  # It is the caller's, and there already.
            owner, tensor = parts_of(value)
            if type(owner) is not type(backend):
                raise InputError(f"{value!r} belongs to another engine; give its `.numpy()`")
            window.keep(row, copy.output, tensor)
            return
        if not copy.to_host:
            value = as_tensor(value, None)
        claim, nbytes = window.claim_for(copy.output), size_of(value)
        claim.reserve(nbytes)
        try:
            moved = backend.download(value) if copy.to_host else backend.upload(value)
        finally:
            claim.release(nbytes)
        window.keep(row, copy.output, moved)
        window.tally.copied.append((copy.to_host, nbytes))

    def _elements(self, loop: Loop, rows: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
        """Give a new row for each element of each row's list, with the row that it belongs to."""
        for row in rows:
            try:
                elements = row.get(loop.over)
                if elements is None:
                    continue
                if not isinstance(elements, list | tuple) and not getattr(elements, "ndim", 0):
                    raise InputError(f"`for_each` needs a list, but got {type_of(elements)}")
                self._window.keep(row, loop.output, [])
                for element in elements:
                    if not row.task.is_live:
                        break
                    value = as_tensor(element, None) if isinstance(elements, np.ndarray) else element
                    yield row, Row(row.task, {**row.values, loop.element: value})
            except Exception as error:
                self._window.fail(row.task, loop.name, error)

    def _run_body(self, loop: Loop, elements: Sequence[tuple[Row, Row]]) -> bool:
        """Take some elements through the loop's body, and gather their results. Returns False if there were none."""
        if not elements:
            return False
        window = self._window
        _BlockRunner(window, [element for _, element in elements]).visit_block(loop.steps)
        for row, element in elements:
            try:
                is_kept = element.passes(() if loop.keep is None else (loop.keep,))
                result = element.get(loop.result) if is_kept else None
                window.free((element,), list(element.sizes))
                if is_kept:
                    nbytes = size_of(result)
                    window.claims[HOST].reserve(nbytes)
                    row.sizes[loop.output] += nbytes
                    row.values[loop.output].append(result)
            except Exception as error:
                window.fail(row.task, loop.name, error)
        return True
