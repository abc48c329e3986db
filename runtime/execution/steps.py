"""Runs a plan's steps over the rows of one window.

Running is a generator that pauses between the turns of each repeat, at any depth. The scheduler may then put the
window back into the queue, and later carry on with it on any lane.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.execution.failures import item_error
from tightrope.runtime.execution.inference import Inference
from tightrope.runtime.execution.results import conclude, send_partial
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.execution.window import Window
from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, Repeat, Step
from tightrope.runtime.graph.walk import PhaseVisitor
from tightrope.schemas.device_tensor import DeviceTensor, parts_of
from tightrope.schemas.errors import InputError
from tightrope.schemas.facts import HOST
from tightrope.schemas.values import size_of, type_of

_log = logging.getLogger("tightrope")


def run_window(window: Window, gives_way: Callable[[Window], bool]) -> bool:
    """Take every task of the window to its outputs or its error, and release the window's memory.

    Between turns it asks `gives_way`. If that is true, it returns False at once, and can be called again to go on.
    """
    window.progress = window.progress or _run_tasks(window)
    try:
        for _ in window.progress:
            if gives_way(window):
                return False
    except Exception as error:  # No step is to blame, so it is a fault in Tightrope.
        failure = item_error("the executor", error)
        for task in window.tasks:
            task.fail(failure)
    except BaseException as error:  # Ctrl-C, on the caller's own thread.
        for task in window.tasks:
            task.fail(error)
    _end(window)
    return True


def _run_tasks(window: Window) -> Iterator[None]:
    graph, rows = window.graph, []
    for task in window.tasks:
        values = {slot: task.inputs[name] for name, slot in graph.inputs.items()}
        values.update(graph.constants)
        if task.stream:
            values.update(task.stream.values)
        if graph.request is not None:
            values[graph.request] = task.begin_generating()
        rows.append(Row(task, values, task.selection))
    runner, senders = _BlockRunner(window, rows), [row for row in rows if row.task.sender]
    for phase in window.bound.phases[id(graph.steps)]:
        yield from runner.visit(phase)
        for row in senders:
            send_partial(window, row)
    for row in senders:
        send_partial(window, row, is_last=True)
    for row in rows:
        if row.task.is_live:
            try:
                conclude(window, row)
            except Exception as error:
                window.fail(row.task, "outputs", error)


def _end(window: Window) -> None:
    window.progress = None
    try:
        for key in window.bound.backends:
            block = window.memory.work_blocks[key]
            block.window_ended(window.largest_work.get(block, 0))
    except Exception:
        _log.exception("could not give work memory back")  # The items are done, and the lane must go on.
    for claim in window.claims.values():
        claim.close()
    window.pipeline.record(window.tally, len(window.tasks), perf_counter() - window.started)


class _BlockRunner(PhaseVisitor[Iterable[None]]):
    """Runs one block of steps over some rows. An error takes only its own task out of the later steps."""

    def __init__(self, window: Window, rows: Sequence[Row]) -> None:
        self._window = window
        self._rows = rows

    def run(self, steps: Sequence[Step]) -> Iterator[None]:
        for phase in self._window.bound.phases[id(steps)]:
            yield from self.visit(phase)

    def visit_calls(self, calls: tuple[Call, ...]) -> Iterable[None]:
        window = self._window
        for row in self._rows:
            for call in calls:
                if row.takes_part_in(call):
                    started = perf_counter()
                    if row.selection and call.output in row.selection.unfused:
                        self._call_in_parts(row.selection.unfused[call.output], row)
                    else:
                        self._call(call, row)
                    window.note_time(call.name, started)
                if call.frees:
                    window.free((row,), call.frees)
        if window.claims[HOST].pool.is_tight:
            window.claims[HOST].trim()
        return ()

    def visit_infer(self, step: Infer) -> Iterable[None]:
        if active := self._active(step):
            started = perf_counter()
            Inference(self._window, step, self._rows).run(active)
            self._window.note_time(step.name, started)
        self._window.free(self._rows, step.frees)
        return ()

    def visit_copy(self, step: Copy) -> Iterable[None]:
        if active := self._active(step):
            started = perf_counter()
            for row in active:
                try:
                    self._copy(step, row)
                except Exception as error:
                    self._window.fail(row.task, f"copying {step.name}", error)
            self._window.note_time(step.name, started, "copy")
        self._window.free(self._rows, step.frees)
        return ()

    def visit_loop(self, step: Loop) -> Iterator[None]:
        if active := self._active(step):
            started = perf_counter()
            elements = self._elements(step, active)
            while some := list(itertools.islice(elements, self._window.loop_width)):
                yield from self._run_body(step, some)
                yield from self._follow(step, active)
            self._window.note_time(step.name, started)
        self._window.free(self._rows, step.frees)

    def visit_repeat(self, step: Repeat) -> Iterator[None]:
        window = self._window
        if active := self._active(step):
            started = perf_counter()
            rows = [row for row in active if self._begin_turns(step, row)]
            for number in itertools.count():
                turns = [Row(row.task, {**row.values, step.turn: number}) for row in rows]
                yield from _BlockRunner(window, turns).run(step.steps)
                is_last = number + 1 == step.most_turns
                rows = [row for row, turn in zip(rows, turns, strict=True) if self._end_turn(step, row, turn, is_last)]
                del turns
                if not rows:
                    break
                yield from self._follow(step, rows)
                yield
            window.free(active, [carry.slot for carry in step.carries])
            window.note_time(step.name, started)
        window.free(self._rows, step.frees)

    def _active(self, step: Step) -> list[Row]:
        return [row for row in self._rows if row.takes_part_in(step)]

    def _call(self, call: Call, row: Row, *, is_partial: bool = False) -> None:
        window = self._window
        claim = window.claim_for(call.output)
        try:
            args = [row.get(read) for read in call.args]
            named = {port: row.get(read) for port, read in call.named.items()}
            if not call.takes_null and any(value is None for value in (*args, *named.values())):
                return
            op: Any = call.op
            cost = op.cost(*args, **named)
            claim.reserve(cost)
            try:
                value = window.run_op(op.run_partial if is_partial else op.run, args, named)
            finally:
                claim.release(cost)
            window.keep(row, call.output, value)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            window.fail(row.task, call.name, error, call.op)

    def _call_in_parts(self, parts: Sequence[Call], row: Row) -> None:
        for part in parts:
            if row.task.is_live:
                self._call(part, row)
        self._window.free((row,), [part.output for part in parts[:-1]])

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

    # Loops.

    def _elements(self, loop: Loop, rows: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
        """Give a new row for each element that has not been run yet, with the row that it belongs to."""
        for row in rows:
            try:
                elements = row.get(loop.over)
                if elements is None:
                    continue
                if not isinstance(elements, list | tuple) and not getattr(elements, "ndim", 0):
                    raise InputError(f"`for_each` needs a list, but got {type_of(elements)}")
                if loop.output not in row.elements_run:
                    self._window.keep(row, loop.output, [])
                    row.elements_run[loop.output] = 0
                for element in itertools.islice(elements, row.elements_run[loop.output], None):
                    if not row.task.is_live:
                        break
                    value = as_tensor(element, None) if isinstance(elements, np.ndarray) else element
                    yield row, Row(row.task, {**row.values, loop.element: value})
            except Exception as error:
                self._window.fail(row.task, loop.name, error)

    def _run_body(self, loop: Loop, elements: list[tuple[Row, Row]]) -> Iterator[None]:
        """Take some elements through the loop's body, and gather their results."""
        window = self._window
        yield from _BlockRunner(window, [element for _, element in elements]).run(loop.steps)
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
                row.elements_run[loop.output] += row.task.is_live
            except Exception as error:
                window.fail(row.task, loop.name, error)
        elements.clear()  # They refer to values that are no longer counted.

    # Repeats.

    def _begin_turns(self, repeat: Repeat, row: Row) -> bool:
        """Give the row its carried values, and say whether it has them all."""
        try:
            initial = {carry.slot: row.get(carry.initial) for carry in repeat.carries}
        except Exception as error:
            self._window.fail(row.task, repeat.name, error)
            return False
        row.values.update(initial)
        return all(value is not None for value in initial.values())

    def _end_turn(self, repeat: Repeat, row: Row, turn: Row, is_last: bool) -> bool:
        """Move what the turn leaves to its row, without copying it. Say whether another turn follows."""
        window = self._window
        try:
            if not row.task.is_live:
                return False
            is_last = is_last or (repeat.until is not None and bool(turn.get(repeat.until)))
            left = {} if is_last else {carry.slot: turn.get(carry.next) for carry in repeat.carries}
            if is_last or repeat.grows:
                left[repeat.output] = turn.get(repeat.result)
            window.free((turn,), list(turn.sizes))
            for slot, value in left.items():
                if value is not None:  # A carried value whose maker was skipped stays as it was.
                    window.keep(row, slot, value)
        except Exception as error:
            window.fail(row.task, repeat.name, error)
            return False
        finally:
            window.free((turn,), list(turn.sizes))
        return not is_last

    # Partial results.

    def _follow(self, source: Loop | Repeat, rows: Sequence[Row]) -> Iterator[None]:
        """Take a value that has grown as far towards the partial outputs as it can go, and give out what is new."""
        followers = self._window.bound.followers.get(source.output)
        if followers is None:
            return
        for row in rows:
            if not row.task.sender:
                continue
            for step in followers:
                if not row.takes_part_in(step):
                    continue
                if isinstance(step, Call):
                    self._call(step, row, is_partial=True)
                elif self._window.may_run_ahead:
                    send_partial(self._window, row)
                    yield from self._run_ahead(step, row)
            send_partial(self._window, row)

    def _run_ahead(self, loop: Loop, row: Row) -> Iterator[None]:
        """Run a loop over the start of its list. If the budget has no room for that, the rest waits for its turn."""
        with self._window.running_ahead(row.task):
            for element in self._elements(loop, [row]):
                yield from self._run_body(loop, [element])
