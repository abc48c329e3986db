"""One infer step. Each segment is pinned while it runs for every batch, so that one load serves the whole window."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, cast

import numpy as np

from tightrope.nodes.generation.cache import Cache
from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.execution import joining
from tightrope.runtime.execution.batch import Batch, RowSlice
from tightrope.runtime.execution.engine_call import EngineCall
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.execution.strips import StripRun
from tightrope.runtime.execution.window import Window
from tightrope.runtime.graph.steps import Infer
from tightrope.runtime.memory.weights import Weights
from tightrope.schemas.facts import HOST, RunSizes, Segment
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Typed, size_of, type_of

_MOST_TYPES_REMEMBERED = 256
_SEGMENTS_READ_AHEAD = 2


class Inference:
    """Runs one model for the rows of a block. `rows` are all of them, including any that skip this step."""

    def __init__(self, window: Window, step: Infer, rows: Sequence[Row]) -> None:
        graph = window.graph
        placement = graph.placements[step.model]
        block = window.memory.work_blocks[placement.backend]
        self._window = window
        self._step = step
        self._rows = rows
        self._use = graph.models[step.model]
        self._facts = graph.facts[step.model]
        self._backend = block.backend
        self._claim = window.claims[placement.place]
        self._tensor_claim = window.claims[placement.tensor_place]
        self._ends_on_host = placement.ends_on_host
        self._engine = EngineCall(window, step.model, self._claim, block)
        self._failed_together: set[Row] = set()

    def run(self, active: Sequence[Row]) -> None:
        if not self._use.spec.batch:
            self._run_segments([batch for row in active if (batch := self._batch_of_one(row))])
            return
        fed = [(row, inputs) for row in active if (inputs := self._inputs_of(row, {})) is not None]
        graph, model = self._window.graph, self._step.model
        most = min(graph.batch_limit(model), graph.batch_size(model, graph.batch_limit(model)))
        self._run_segments(self._joined_batches(fed, 1 if self._window.runs_alone else most))
        # One bad row must not fail the others in its batch, so those run again by themselves.
        for row, inputs in fed:
            if row in self._failed_together and row.task.is_live:
                self._window.free((row,), self._step.writes)
                self._run_segments(self._joined_batches([(row, inputs)], most))

    # Forming batches.

    def _inputs_of(self, row: Row, types: dict[str, Type]) -> dict[str, Any] | None:
        """Give the row's inputs as the model takes them, and fill in their `types`. None means that the row is out."""
        try:
            inputs = {}
            cache = self._cache_of(row)
            for name, read in self._step.inputs.items():
                if cache is not None and self._step.cache and read.slot == self._step.cache.slot:
                    inputs[name] = cache[name]  # It was made for this model, and checking it would slow each token.
                    continue
                value = row.get(read)
                if value is None:
                    return None
                inputs[name], types[name] = self._checked(name, value)
            if self._use.spec.batch:
                joining.entries_in(self._use, inputs)
        except Exception as error:
            self._window.fail(row.task, self._step.name, error)
            return None
        return inputs

    def _cache_of(self, row: Row) -> Cache | None:
        return row.values.get(self._step.cache.slot) if self._step.cache else None

    def _checked(self, name: str, value: Any) -> tuple[Any, Type]:
        port, accepted = self._use.ports[name], self._window.bound.accepted
        is_ready = value.flags.c_contiguous if isinstance(value, np.ndarray) else isinstance(value, Typed)
        if not is_ready or not isinstance(kind := type_of(value), TensorType):
            is_lone_number = isinstance(value, int | float) and port.type.shape == (1,)
            value = as_tensor([value] if is_lone_number else value, port.type.dtype)
            kind = type_of(value)
        key = (self._step.model, name, kind)
        if key not in accepted:
            assert isinstance(kind, TensorType)
            port.require(kind, self._step.model, name)
            if len(accepted) < _MOST_TYPES_REMEMBERED:
                accepted.add(key)
        return value, kind

    def _estimate(self, types: Mapping[str, Type]) -> RunSizes:
        known, key = self._window.bound.run_sizes, (self._step.model, *types.values())
        if (estimate := known.get(key)) is None:
            estimate = self._facts.sizes_for(cast("Mapping[str, TensorType]", types))
            if len(known) < _MOST_TYPES_REMEMBERED:
                known[key] = estimate
        return estimate

    def _batch_of_one(self, row: Row) -> Batch | None:
        types: dict[str, Type] = {}
        inputs = self._inputs_of(row, types)
        if inputs is None:
            return None
        input_bytes = sum(map(size_of, inputs.values()))
        cache = self._cache_of(row)
        estimate = self._estimate(types) if cache is None else self._estimate_of_turn(cache, inputs, input_bytes)
        batch = Batch((RowSlice(row, {}),), self._tensor_claim, estimate, input_bytes)
        batch.tensors, batch.cache = inputs, cache
        return batch

    def _estimate_of_turn(self, cache: Cache, inputs: Mapping[str, Any], input_bytes: int) -> RunSizes:
        """Take every turn to be the largest that was planned for. Only a longer past that is copied takes more."""
        if cache.is_full_length or input_bytes <= self._facts.probe_bytes:
            return self._window.bound.planned_run(self._step)
        return self._estimate({name: type_of(value) for name, value in inputs.items()})

    def _joined_batches(self, fed: Sequence[tuple[Row, dict[str, Any]]], most: int) -> list[Batch]:
        batches = []
        for slices in joining.groups_of(self._use, fed, most):
            types = joining.joined_types(self._use, slices, self._padded_size(slices))
            input_bytes = sum(kind.nbytes for kind in types.values())
            batches.append(Batch(slices, self._tensor_claim, self._estimate(types), input_bytes))
        return batches

    def _padded_size(self, slices: Sequence[RowSlice]) -> int:
        return self._window.graph.batch_size(self._step.model, joining.length_of(slices))

    # Running them.

    def _run_segments(self, batches: list[Batch]) -> None:
        window, step, segments = self._window, self._step, self._facts.segments
        route = window.bound.routes[id(step)]
        has_loaded = False
        for index, (segment, weights) in enumerate(zip(segments, window.sessions.weights[step.model], strict=True)):
            wanted = [batch for batch in batches if batch.is_wanted()]
            if not wanted:
                break
            position = route.position + index
            self._claim.move_to(position)
            try:
                has_loaded |= self._pin(index, segment, weights)
            except Exception as error:
                for batch in wanted:
                    self._fail(batch, error)
                break
            try:
                if window.pipeline.reads_ahead:
                    self._read_ahead(position)
                for batch in wanted:
                    batch.in_place = route.in_place[index]
                    self._advance(batch, index, weights, route.done_with[index])
            finally:
                self._claim.unpin(weights)
            if index == route.inputs_end:
                window.free(self._rows, [slot for slot in step.frees if slot not in step.writes])
        for batch in batches:
            batch.close()
        if has_loaded and not self._use.is_lowered:
            window.tally.loads.append(step.model)

    def _pin(self, index: int, segment: Segment, weights: Weights) -> bool:
        """Make the segment's weights resident. Returns False if they already were, in either set of sessions."""
        window, model, started = self._window, self._step.model, perf_counter()
        if weights.model.must_open and not weights.is_loaded:
            with window.claims[HOST].reserving(segment.open_bytes):
                was_missing = self._claim.pin(weights)
        else:
            was_missing = self._claim.pin(weights)
        if not was_missing:
            return False
        window.tally.load_seconds += perf_counter() - started
        window.tally.load_bytes += weights.nbytes
        if window.pipeline.observer:
            window.pipeline.observer("load", model, started, perf_counter())
        twins = (sessions.weights[model][index] for sessions in window.bound.session_sets)
        return not any(twin is not weights and twin.is_loaded for twin in twins)

    def _read_ahead(self, position: int) -> None:
        for upcoming in self._window.sessions.cycle.after(position, _SEGMENTS_READ_AHEAD):
            if not upcoming.is_loaded:
                upcoming.model.read_ahead()

    def _advance(self, batch: Batch, index: int, weights: Weights, done_with: Sequence[str]) -> None:
        """Take one batch through one segment, and drop the tensors that no later one reads."""
        segment, is_last = self._facts.segments[index], index == len(self._facts.segments) - 1
        scratch = batch.estimate.scratch_bytes[index]
        try:
            if not batch.is_wanted():
                return
            if index == 0 and self._use.spec.batch:
                self._join_inputs(batch)
            batch.uses_pages = not is_last
            self._claim.reserve(scratch)
            try:
                if segment.strips:
                    whole_work = batch.estimate.whole_work_bytes.get(index, 0)
                    outputs = StripRun(self._engine, self._claim, batch, segment, weights).run(whole_work, scratch)
                else:
                    outputs = self._engine.run(batch, segment, weights)
                batch.store(segment.outputs, outputs)
            finally:
                self._claim.release(scratch)
            batch.drop(done_with, reuse_pages=True)
            if is_last:
                self._deliver(batch)
        except Exception as error:
            self._fail(batch, error)

    def _join_inputs(self, batch: Batch) -> None:
        batch.reserve(batch.input_bytes)
        joined = joining.join(self._use, batch.slices, self._padded_size(batch.slices))
        if self._ends_on_host:
            with self._window.claims[HOST].reserving(2 * batch.input_bytes):
                joined = {name: self._moved(array, to_host=False) for name, array in joined.items()}
        batch.store(list(joined), list(joined.values()))

    def _deliver(self, batch: Batch) -> None:
        """Put the model's outputs into the slots of the batch's rows."""
        if self._step.cache and batch.cache is not None:
            for past, present in self._step.cache.present.items():
                tensor = batch.tensors[present]
                batch.cache.put(past, tensor if isinstance(tensor, np.ndarray) else self._moved(tensor, to_host=True))
        for name, slot in self._step.outputs.items():
            if name not in batch.tensors:  # Nothing reads it, so it was left out when the model was cut into strips.
                continue
            output = batch.tensors[name]
            if self._use.spec.batch:
                self._split_output(batch, name, slot, output)
            else:
                batch.drop((name,))
                self._window.keep(batch.slices[0].row, slot, output)
        batch.close()

    def _split_output(self, batch: Batch, name: str, slot: int, output: Any) -> None:
        if self._ends_on_host:
            output = self._moved(output, to_host=True)
        for part, entries in joining.split(batch.slices, self._padded_size(batch.slices), name, output):
            row = part.row
            if slot not in row.values:
                shape = (joining.entries_in(self._use, part.inputs), *entries.shape[1:])
                nbytes = math.prod(shape) * entries.itemsize
                self._window.claims[HOST].reserve(nbytes)
                row.values[slot] = np.empty(shape, entries.dtype)
                row.sizes[slot] = nbytes
            row.values[slot][part.start : part.stop] = entries

    def _moved(self, tensor: Any, *, to_host: bool) -> Any:
        moved = self._backend.download(tensor) if to_host else self._backend.upload(tensor)
        self._window.tally.copied.append((to_host, size_of(moved)))
        return moved

    def _fail(self, batch: Batch, error: Exception) -> None:
        batch.close()
        rows = {part.row for part in batch.slices}
        if len(rows) > 1:
            self._failed_together |= rows
        else:
            self._window.fail(rows.pop().task, self._step.name, error)
