"""One infer step: each segment is held while it runs for every row, so that one load serves them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.execution import batching
from tightrope.runtime.execution.batching import Part
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.execution.run import OutputsMustWait, Run
from tightrope.runtime.graph.steps import Infer
from tightrope.runtime.memory.pool import Weights
from tightrope.runtime.planning.estimate import scaled
from tightrope.runtime.planning.needs import batch_of, last_reader_of_inputs
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Typed, size_of, type_of

if TYPE_CHECKING:
    from tightrope.runtime.execution.window import Window

_BUCKETS_PER_DOUBLING = 4
_MOST_CORRECTION = 8  # A need beyond this many times the estimate came from the data, and says nothing of its size.
_MOST_ACCEPTED = 1024
_NOTHING = nullcontext()


class Inference:
    def __init__(self, window: Window, step: Infer) -> None:
        self._window = window
        self._step = step
        program, graph = window.program, window.graph
        self._use = graph.models[step.model]
        self._facts = program.plan.priced.facts[step.model]
        placement = graph.placements[step.model]
        self._claim = window.claims[placement.place]
        self._tensor_claim = window.claims[placement.tensor_place]
        self._workspace = program.workspaces[placement.backend]
        self._ends_on_host = placement.ends_on_host
        self._failed_together: dict[Row, None] = {}

    def run(self, active: Sequence[Row], rows: Sequence[Row]) -> None:
        fed = [(row, inputs) for row in active if (inputs := self._inputs(row)) is not None]
        if not self._use.spec.batch:
            runs = [self._single(row, inputs) for row, inputs in fed]
            del fed
            self._through_segments(runs, rows)
            return
        most = min(self._use.spec.batch, batch_of(self._use, self._use.spec.batch))
        self._through_segments(self._batched(fed, 1 if active[0].task.alone else most), rows)
        # One bad row must not fail its batch mates.
        for row, inputs in fed:
            if row in self._failed_together and row.task.is_live:
                self._window.free((row,), self._step.writes)
                self._through_segments(self._batched([(row, inputs)], most), rows)

    def _inputs(self, row: Row) -> dict[str, Any] | None:
        step, accepted = self._step, self._window.program.accepted
        try:
            inputs = {name: row.get(read) for name, read in step.inputs.items()}
            for name, value in inputs.items():
                if value is None:
                    return None
                port = self._use.ports[name]
                is_ready = value.flags.c_contiguous if isinstance(value, np.ndarray) else isinstance(value, Typed)
                if not is_ready or not isinstance(kind := type_of(value), TensorType):
                    inputs[name] = as_tensor(value, port.type.dtype)
                    kind = type_of(inputs[name])
                if (key := (step.model, name, kind)) not in accepted:
                    assert isinstance(kind, TensorType)
                    port.require(kind, step.model, name)
                    if len(accepted) < _MOST_ACCEPTED:
                        accepted.add(key)
            if self._use.spec.batch:
                batching.entries_in(self._use, inputs)
        except Exception as error:
            self._window.fail(row.task, step.name, error)
            return None
        return inputs

    def _single(self, row: Row, inputs: dict[str, Any]) -> Run:
        run = Run((Part(row, {}),), self._tensor_claim, sum(map(size_of, inputs.values())))
        run.tensors = inputs
        return run

    def _batched(self, fed: Sequence[tuple[Row, dict[str, Any]]], most: int) -> list[Run]:
        return [
            Run(parts, self._tensor_claim, batching.joined_bytes(self._use, parts))
            for parts in batching.batches(self._use, fed, most)
        ]

    def _fail(self, run: Run, error: Exception) -> None:
        run.close()
        rows = dict.fromkeys(part.row for part in run.parts)
        if len(rows) > 1:
            self._failed_together |= rows
        else:
            self._window.fail(run.parts[0].row.task, self._step.name, error)

    def _through_segments(self, runs: list[Run], rows: Sequence[Row]) -> None:
        window, step, segments = self._window, self._step, self._facts.segments
        weights = window.crew.weights[step.model]
        last_read = {name: index for index, segment in enumerate(segments) for name in segment.inputs}
        inputs_end = last_reader_of_inputs(step, self._use, self._facts) if len(segments) > 1 else -1
        has_loaded = False
        for index, segment in enumerate(segments):
            if not (wanted := [run for run in runs if run.is_wanted()]):
                break
            self._claim.position = window.program.positions[id(step)] + index
            try:
                has_loaded |= self._hold(segment, weights[index])
            except Exception as error:
                for run in wanted:
                    self._fail(run, error)
                break
            try:
                if window.program.reads_ahead:
                    self._read_ahead()
                done_with = [name for name in segment.inputs if last_read[name] == index and name not in step.outputs]
                for run in wanted:
                    self._advance(run, segment, weights[index], done_with, index)
            finally:
                self._claim.let_go(weights[index])
            if index == inputs_end:
                window.free(rows, [slot for slot in step.frees if slot not in step.writes])
        for run in runs:
            run.close()
        if has_loaded and not self._use.is_lowered:
            window.tally.loads.append(step.model)

    def _hold(self, segment: Segment, weights: Weights) -> bool:
        """Says whether that was a load. It is not one if the other crew has the same pages."""
        started = perf_counter()
        with self._opening(segment, weights.model.must_open and not weights.is_ready):
            if not self._claim.hold(weights):
                return False
        program, tally = self._window.program, self._window.tally
        tally.load_seconds += perf_counter() - started
        tally.load_bytes += weights.nbytes
        if program.observer:
            program.observer("load", self._step.model, started, perf_counter())
        twins = zip(program.crew.weights[self._step.model], program.solo.weights[self._step.model], strict=True)
        return not any(a is not b and weights in (a, b) and a.is_ready and b.is_ready for a, b in twins)

    def _opening(self, segment: Segment, is_needed: bool) -> AbstractContextManager[object]:
        return self._window.claims[HOST].reserving(segment.open_bytes) if is_needed else _NOTHING

    def _read_ahead(self) -> None:
        for upcoming in self._window.crew.cycle.after(self._claim.position, 2):
            if not upcoming.is_ready:
                upcoming.model.read_ahead()

    def _advance(self, run: Run, segment: Segment, weights: Weights, done_with: Sequence[str], index: int) -> None:
        try:
            if not run.is_wanted():
                return
            if index == 0 and self._use.spec.batch:
                run.pay(run.fed_bytes)
                joined = batching.join(self._use, run.parts)
                if self._ends_on_host:
                    with self._window.claims[HOST].reserving(2 * run.fed_bytes):
                        joined = {name: self._moved(each, to_host=False) for name, each in joined.items()}
                run.store(list(joined), list(joined.values()))
                del joined
            run.wants_pages = index < len(self._facts.segments) - 1
            run.store(segment.outputs, self._call_engine(run, segment, weights))
            run.drop(done_with, recycle=True)
            if index == len(self._facts.segments) - 1:
                self._deliver(run)
        except Exception as error:
            self._fail(run, error)

    def _call_engine(self, run: Run, segment: Segment, weights: Weights) -> Sequence[Any]:
        window, facts, workspace = self._window, self._facts, self._workspace
        learned, bucket = window.program.learned_work, (self._step.model, _bucket(run.fed_bytes))
        estimate = scaled(facts.work_bytes, facts, run.fed_bytes)
        work = learned.get(bucket, estimate)
        scratch = scaled(segment.scratch_bytes, facts, run.fed_bytes)
        inputs, alone = [run.tensors[name] for name in segment.inputs], False
        self._claim.reserve(scratch)
        reopening: ExitStack | None = None
        try:
            while True:
                share = workspace.enter(self._claim, work, alone=alone)
                must_pay = 0
                try:
                    if not weights.model.must_open:
                        outputs = weights.model.run_segment(segment, inputs, run)
                        if estimate < work <= _MOST_CORRECTION * estimate:
                            learned[bucket] = work
                        return outputs
                except WorkExceeded as exceeded:
                    if share == workspace.size:  # Otherwise another run may only have been in the way.
                        work = max(share + max(share // 4, 256 * KiB), estimate + exceeded.nbytes)
                    alone = True
                except OutputsMustWait as waiting:
                    must_pay = waiting.nbytes
                finally:
                    workspace.leave(share)
                    window.largest_work[workspace] = max(window.largest_work.get(workspace, 0), share)
                if must_pay:
                    run.wants_pages = False
                    run.pay(must_pay)
                if weights.model.must_open:  # Resizing the work block closed it.
                    if reopening is None:  # Kept to the end, or opening and the block would take each other's room.
                        reopening = ExitStack()
                        reopening.enter_context(self._opening(segment, is_needed=True))
                    weights.model.load()
        finally:
            if reopening:
                reopening.close()
            self._claim.release(scratch)

    def _moved(self, tensor: Any, *, to_host: bool) -> Any:
        backend = self._workspace.backend
        moved = backend.download(tensor) if to_host else backend.upload(tensor)
        self._window.tally.copied.append((to_host, size_of(moved)))
        return moved

    def _deliver(self, run: Run) -> None:
        window = self._window
        for name, slot in self._step.outputs.items():
            output = run.tensors[name]
            if not self._use.spec.batch:
                run.drop((name,))
                window.keep(run.parts[0].row, slot, output)
                continue
            output = self._moved(output, to_host=True) if self._ends_on_host else output
            for part, piece in batching.split(self._use, run.parts, name, output):
                if slot not in part.row.values:
                    shape = (batching.entries_in(self._use, part.inputs), *piece.shape[1:])
                    window.claims[HOST].reserve(nbytes := math.prod(shape) * piece.itemsize)
                    part.row.values[slot], part.row.sizes[slot] = np.empty(shape, piece.dtype), nbytes
                part.row.values[slot][part.start : part.stop] = piece
        run.close()


def _bucket(nbytes: int) -> int:
    return math.ceil(_BUCKETS_PER_DOUBLING * math.log2(nbytes + 1))
