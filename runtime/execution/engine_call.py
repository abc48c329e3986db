"""One run of one segment, inside the capped work block.

The run starts with the work memory that it is estimated to need. If it meets the cap it starts again with more, up to
all that the budget can spare, and then its item fails alone. So a wrong estimate costs time, and never an overrun.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tightrope.runtime.backends.base import Caller, Model, WorkExceeded
from tightrope.runtime.backends.in_place import InPlaceModel
from tightrope.runtime.execution.batch import Batch, OutputsMustWait
from tightrope.runtime.execution.window import Window
from tightrope.runtime.memory.claim import Claim, Shortage
from tightrope.runtime.memory.weights import Weights
from tightrope.runtime.memory.work_block import WorkBlock
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import KiB

_BUCKETS_PER_DOUBLING = 4
_MOST_CORRECTION = 8  # A need beyond this many times the estimate came from the data, and says nothing of its size.
_LEAST_STEP_BYTES = 256 * KiB


class EngineCall:
    """Runs the segments of one model for a window, finding each run the work memory that it needs."""

    __slots__ = ("_block", "_claim", "_model", "_window")

    def __init__(self, window: Window, model: str, claim: Claim, block: WorkBlock) -> None:
        self._window = window
        self._model = model
        self._claim = claim
        self._block = block

    def run(self, batch: Batch, segment: Segment, weights: Weights) -> Sequence[Any]:
        """Give the segment's outputs for the batch, or raise Shortage if the budget has no room for the run."""
        return self.run_on([batch.tensors[name] for name in segment.inputs], batch, batch, segment, weights)

    def ample_work(self, batch: Batch, wanted: int) -> int:
        """Give the work memory that one lane can count on, after growing the block towards `wanted` if that is free."""
        return max(batch.estimate.work_bytes, self._block.share_up_to(self._claim, wanted))

    def run_on(
        self, inputs: Sequence[Any], caller: Caller, batch: Batch, segment: Segment, weights: Weights, work: int = 0
    ) -> Sequence[Any]:
        """Run the segment on these inputs, with at least `work` bytes of the block."""
        learned, bucket = self._window.bound.learned_work, (self._model, _size_bucket(batch.input_bytes))
        estimate = max(work, batch.estimate.work_bytes)
        work = max(work, learned.get(bucket, estimate))
        too_little = 0  # The largest block in which the run has failed.
        takes_all = False
        reopening: ExitStack | None = None
        try:
            while True:
                share = self._enter(work, too_little, takes_all=takes_all)
                output_bytes = 0
                try:
                    if not weights.model.must_open:
                        outputs = _run_once(weights.model, segment, inputs, batch, caller)
                        if estimate < work <= _MOST_CORRECTION * estimate:
                            learned[bucket] = min(work, share)
                        return outputs
                except WorkExceeded as exceeded:
                    if share == self._block.size:  # Otherwise another run may only have been in the way.
                        too_little = share
                        if share >= work:  # A failure in less than was asked for says nothing against that figure.
                            work = max(share + max(share // 4, _LEAST_STEP_BYTES), estimate + exceeded.nbytes)
                    takes_all = True
                except OutputsMustWait as waiting:
                    output_bytes = waiting.nbytes
                finally:
                    self._leave(share)
                if output_bytes:
                    batch.uses_pages = False
                    batch.reserve(output_bytes)
                if weights.model.must_open:  # Resizing the work block closed the session.
                    if reopening is None:
                        # This is kept to the end, or opening and the block would take each other's room in turn.
                        reopening = ExitStack()
                        reopening.enter_context(self._window.claims[HOST].reserving(segment.open_bytes))
                    weights.model.load()
        finally:
            if reopening:
                reopening.close()

    def _enter(self, work: int, too_little: int, *, takes_all: bool) -> int:
        """Take `work` bytes of the block, or else all that the budget can spare if that may be enough."""
        try:
            return self._block.enter(self._claim, work, takes_all=takes_all)
        except Shortage as shortage:
            spare = work - shortage.missing
            is_last_resort = shortage.is_alone and self._window.is_narrow
            if not is_last_resort or spare < max(work // 2, too_little + too_little // 16 + _LEAST_STEP_BYTES):
                raise
            try:
                return self._block.enter(self._claim, spare, takes_all=True)
            except Shortage:
                raise shortage from None

    def _leave(self, share: int) -> None:
        self._block.leave(share)
        largest = self._window.largest_work
        largest[self._block] = max(largest.get(self._block, 0), share)


def _run_once(model: Model, segment: Segment, inputs: Sequence[Any], batch: Batch, caller: Caller) -> Sequence[Any]:
    if batch.in_place and batch.cache is not None and batch.cache.is_full_length and isinstance(model, InPlaceModel):
        positions = {name: position for position, name in enumerate(segment.inputs)}
        return model.run_in_place(inputs, batch, {index: positions[past] for index, past in batch.in_place.items()})
    return model.run_segment(segment, inputs, caller)


def _size_bucket(nbytes: int) -> int:
    return math.ceil(_BUCKETS_PER_DOUBLING * math.log2(nbytes + 1))
