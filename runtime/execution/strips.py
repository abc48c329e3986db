"""Runs one segment a strip at a time. Each strip is an ordinary run, whose good part is copied into the outputs.

Strips are as long as the work block allows, so inputs that fit are run in one piece.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tightrope.runtime.execution.batch import Batch
from tightrope.runtime.execution.engine_call import EngineCall
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.weights import Weights
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Segment
from tightrope.schemas.strips import StripAxis, Strips
from tightrope.schemas.values import Array

_AMPLE_OVERLAPS = 16  # A strip this many times as long as its overlap repeats too little to matter.


class StripRun:
    """One batch's way through a segment that has strips. To the engine, it is the `Caller` of each strip's run."""

    def __init__(self, engine: EngineCall, claim: Claim, batch: Batch, segment: Segment, weights: Weights) -> None:
        assert segment.strips
        self._engine = engine
        self._claim = claim
        self._batch = batch
        self._segment = segment
        self._weights = weights
        self._strips: Strips = segment.strips
        self._inputs: list[Array] = [batch.tensors[name] for name in segment.inputs]
        self._divided = [(array, axis) for array, axis in zip(self._inputs, self._strips.inputs, strict=True) if axis]
        self._units = min(array.shape[axis.index] // axis.step for array, axis in self._divided)
        self._outputs: list[Array] = []
        # Where each input's strip is copied to. Fresh memory for every strip would cost more than the copying.
        self._buffers: dict[int, Array] = {}
        self._reserved = 0  # For those buffers.
        self._done = 0  # The entries of the outputs that have been filled.
        self._skipped_before = self._skipped_after = 0  # The units that the current strip leaves out.

    def run(self, whole_work: int, planned_scratch: int) -> Sequence[Array]:
        """Give the segment's outputs. `whole_work` is the estimate for one piece, and `planned_scratch` is reserved."""
        if self._units <= self._strips.least_units:
            return self._engine.run(self._batch, self._segment, self._weights)
        try:
            return self._run_strips(whole_work, planned_scratch)
        finally:
            self._drop_buffers()

    def _run_strips(self, whole_work: int, planned_scratch: int) -> Sequence[Array]:
        least = self._strips.least_units
        unit_work = max(1.0, whole_work / self._units)
        most = self._units
        while not self._is_finished():
            # Until the outputs have their room, the work block must not take what is spare.
            wanted = unit_work * min(most, _AMPLE_OVERLAPS * self._strips.overlap) if self._outputs else 0
            work = self._engine.ample_work(self._batch, math.ceil(wanted))
            units = max(least, min(most, int(work / unit_work)))
            try:
                self._run_strip(units, work, planned_scratch)
            except Shortage:
                if units == least:
                    raise
                self._drop_buffers()
                most = units // 2
            except EngineError:
                if units == self._units or not self._batch.is_wanted():
                    raise
                # The inputs may not fit each other. Only a run on the whole can say so, with their real sizes.
                self._outputs = []
                self._drop_buffers()
                return self._engine.run(self._batch, self._segment, self._weights)
        return self._outputs

    def _is_finished(self) -> bool:
        return bool(self._outputs) and self._done == self._outputs[0].shape[self._strips.outputs.index]

    def _run_strip(self, units: int, work: int, planned_scratch: int) -> None:
        strips = self._strips
        self._skipped_before = max(0, self._done - strips.margin) // strips.outputs.step
        self._skipped_after = max(0, self._units - self._skipped_before - units)
        views = [self._strip_of(array, axis) for array, axis in zip(self._inputs, strips.inputs, strict=True)]
        sizes = {index: view.size for index, view in enumerate(views) if not view.flags.c_contiguous}
        if any(index not in self._buffers or self._buffers[index].size < size for index, size in sizes.items()):
            self._drop_buffers()
            beyond_plan = max(0, sum(views[index].nbytes for index in sizes) - planned_scratch)
            self._claim.reserve(beyond_plan, wait=units == strips.least_units)
            self._reserved = beyond_plan
            self._buffers = {index: np.empty(size, views[index].dtype) for index, size in sizes.items()}
        inputs = list(views)
        for index, size in sizes.items():
            inputs[index] = self._buffers[index][:size].reshape(views[index].shape)
            np.copyto(inputs[index], views[index])
        self._engine.run_on(inputs, self, self._batch, self._segment, self._weights, work)

    def _drop_buffers(self) -> None:
        self._buffers = {}
        self._claim.release(self._reserved)
        self._reserved = 0

    def _strip_of(self, array: Array, axis: StripAxis | None) -> Array:
        if axis is None:
            return array
        stop = array.shape[axis.index] - self._skipped_after * axis.step
        return _along(array, axis.index, self._skipped_before * axis.step, stop)

    # The methods of `Caller`.

    def allow(self, nbytes: int) -> None:
        raise EngineError("an engine that runs strips must give its outputs through `copy_out`")

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        axis, margin = self._strips.outputs, self._strips.margin
        length = arrays[0].shape[axis.index]
        if not self._outputs:
            whole_length = length + self._skipped_after * axis.step
            shapes = [(*array.shape[: axis.index], whole_length, *array.shape[axis.index + 1 :]) for array in arrays]
            self._outputs = self._batch.allocate(shapes, [array.dtype for array in arrays])
        offset = self._skipped_before * axis.step
        stop = offset + length - (margin if self._skipped_after else 0)
        if self._skipped_after and stop <= self._done:
            raise EngineError("a strip is too short for its margins")
        for output, array in zip(self._outputs, arrays, strict=True):
            good_part = _along(array, axis.index, self._done - offset, stop - offset)
            np.copyto(_along(output, axis.index, self._done, stop), good_part)
        self._done = stop
        return []

    def on_cancel(self, stop: Callable[[], None]) -> None:
        self._batch.on_cancel(stop)

    def urgency(self) -> tuple[int, int]:
        return self._batch.urgency()


def _along(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(*[slice(None)] * axis, slice(start, stop))]
