"""What each step needs at a given pace, in the worst case: no row is skipped, and none fails."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tightrope.runtime.graph.plan import BatchSizes, Need
from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, ModelUse, Step, phases
from tightrope.runtime.planning.estimate import Priced, scaled
from tightrope.schemas.facts import HOST, ModelFacts


def batch_of(use: ModelUse, rows: int) -> int:
    """The rows in one run, padding included."""
    size = min(use.spec.batch or 1, rows)
    gears = max((port.batches for port in use.ports.values()), key=len, default=())
    return next((gear for gear in gears if gear >= size), gears[-1] if gears else size)


def last_reader_of_inputs(step: Infer, use: ModelUse, facts: ModelFacts) -> int:
    """After this segment the inputs can go. A batch keeps them, to run its rows singly if it fails."""
    readers = (index for index, each in enumerate(facts.segments) if not step.inputs.keys().isdisjoint(each.inputs))
    return len(facts.segments) if use.spec.batch else max(readers, default=0)


def needs_of(priced: Priced, pace: BatchSizes) -> tuple[Need, ...]:
    return tuple(_Block(priced, pace, pace.window, Counter(), 0).needs(priced.graph.steps))


class _Block:
    def __init__(self, priced: Priced, pace: BatchSizes, rows: int, outer: Counter[str], depth: int) -> None:
        self._priced = priced
        self._pace = pace
        self._rows = rows
        self._outer = outer
        self._depth = depth
        self.live: Counter[str] = Counter()  # For one row.

    def _bytes(self, slots: Sequence[int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for slot in slots:
            total[self._priced.graph.place_of(slot)] += self._priced.sizes[slot]
        return total

    def _all_rows(self, per_row: Counter[str], rows: int | None = None) -> Counter[str]:
        count = self._rows if rows is None else rows
        return self._outer + Counter({place: count * nbytes for place, nbytes in per_row.items()})

    def needs(self, steps: Sequence[Step]) -> Iterator[Need]:
        for phase in phases(steps):
            if isinstance(phase, tuple):
                yield from self._calls(phase)
                continue
            if isinstance(phase, Infer):
                yield from self._infer(phase)
            elif isinstance(phase, Copy):
                staged = Counter({HOST: self._priced.sizes[phase.output]})  # A driver's own copy, on the way.
                yield Need(phase, self._depth, self._all_rows(self.live + self._bytes(phase.writes)) + staged)
            else:
                yield from self._loop(phase)
            self.live = self.live + self._bytes(phase.writes) - self._bytes(phase.frees)

    def _calls(self, calls: Sequence[Call]) -> Iterator[Need]:
        before, during = self.live, []
        for call in calls:
            self.live = self.live + self._bytes(call.writes)
            during.append(self.live + Counter({HOST: self._priced.scratch[call.output]}))
            self.live = self.live - self._bytes(call.frees)
        others = self._all_rows(before | self.live, self._rows - 1)  # Each has either not begun or is done.
        return (Need(call, self._depth, others + own) for call, own in zip(calls, during, strict=True))

    def _infer(self, step: Infer) -> Iterator[Need]:
        graph = self._priced.graph
        use, placement, facts = graph.models[step.model], graph.placements[step.model], self._priced.facts[step.model]
        batch = batch_of(use, self._rows)
        runs = math.ceil(self._rows / min(batch, use.spec.batch or 1))
        fed = batch * self._priced.fed[step.writes[0]]
        done_with = self._bytes([slot for slot in step.frees if slot not in step.writes])
        before = fed if use.spec.batch else 0  # Joining copies the inputs.
        for index, segment in enumerate(facts.segments):
            after = scaled(segment.carry_bytes, facts, fed)
            if index == len(facts.segments) - 1:
                after = max(after, batch * self._bytes(step.writes).total())
            # While one run is on, the others have either not begun or are done. Splitting a batch copies its outputs.
            carried = (runs - 1) * max(before, after) + before + after * (2 if use.spec.batch else 1)
            live = self.live - done_with if index > last_reader_of_inputs(step, use, facts) else self.live
            values = self._all_rows(live) + Counter({placement.tensor_place: carried})
            if placement.ends_on_host:  # The joined inputs or outputs, a driver's copy of them, and the parted outputs.
                made = self._bytes(step.writes).total()
                values[HOST] += 2 * max(fed, batch * made) + self._rows * made
            values[placement.place] += scaled(segment.scratch_bytes, facts, fed)
            yield Need(step, self._depth, values, step.model, segment, scaled(facts.work_bytes, facts, fed))
            before = after

    def _loop(self, step: Loop) -> Iterator[Need]:
        gathered = self._all_rows(self.live + self._bytes(step.writes))
        yield Need(step, self._depth, gathered)
        most = self._priced.lengths[step.output]
        rows = self._pace.width if most is None else max(1, min(self._pace.width, most * self._rows))
        yield from _Block(self._priced, self._pace, rows, gathered, self._depth + 1).needs(step.steps)
