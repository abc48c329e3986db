"""What each step needs for given batch sizes, in the worst case: no row is skipped, and none fails."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from tightrope.runtime.graph.caches import run_sizes
from tightrope.runtime.graph.plan import BatchSizes, Need, Sizes
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, ModelUse, Repeat, Step
from tightrope.runtime.graph.walk import StepVisitor
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import TensorType


def needs_of(graph: Graph, sizes: Sizes, batch_sizes: BatchSizes) -> tuple[Need, ...]:
    """Give the need of every step and segment, in the order in which they run."""
    block = _BlockNeeds(graph, sizes, batch_sizes.width, batch_sizes.window, Counter(), 0)
    block.visit_block(graph.steps)
    return tuple(block.needs)


def last_reader_of_inputs(graph: Graph, step: Infer) -> int:
    """Give the segment after which the step's inputs can go. A batch keeps them, to run its rows singly if it fails."""
    segments = graph.facts[step.model].segments
    if graph.models[step.model].spec.batch:
        return len(segments)
    readers = (index for index, segment in enumerate(segments) if not step.inputs.keys().isdisjoint(segment.inputs))
    return max(readers, default=0)


def _joined(use: ModelUse, inputs: Mapping[str, TensorType], rows: int) -> dict[str, TensorType]:
    """Give the types of one row's inputs when `rows` of them are joined into a batch."""
    joined = dict(inputs)
    for name, kind in inputs.items():
        if use.ports[name].joined and kind.shape:
            joined[name] = TensorType(kind.dtype, (rows * (kind.shape[0] or 1), *kind.shape[1:]))
    return joined


class _BlockNeeds(StepVisitor):
    """Collects the needs of one block that runs `rows` rows, while the blocks around it hold `outer` bytes."""

    def __init__(self, graph: Graph, sizes: Sizes, width: int, rows: int, outer: Counter[str], depth: int) -> None:
        self._graph = graph
        self._sizes = sizes
        self._width = width
        self._rows = rows
        self._outer = outer
        self._depth = depth
        self._live: Counter[str] = Counter()  # For one row, by place.
        self.needs: list[Need] = []

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        before, during = self._live, []
        for call in calls:
            scratch = Counter({HOST: self._sizes.scratch[call.output]})
            during.append(self._live + self._bytes(call.writes) + scratch)
            self._finish(call)
        # While one row is in these calls, each of the others has either not begun them or is done.
        others = self._for_rows(before | self._live, self._rows - 1)
        self.needs += (Need(call, self._depth, others + own) for call, own in zip(calls, during, strict=True))

    def visit_infer(self, step: Infer) -> None:
        graph = self._graph
        use, placement, facts = graph.models[step.model], graph.placements[step.model], graph.facts[step.model]
        batch = graph.batch_size(step.model, self._rows)
        runs = math.ceil(self._rows / min(batch, graph.batch_limit(step.model)))
        inputs = _joined(use, self._sizes.model_inputs[step.writes[0]], batch)
        input_bytes = sum(kind.nbytes for kind in inputs.values())
        output_bytes = self._bytes(step.writes).total()
        run = run_sizes(graph, step, inputs)
        inputs_end = last_reader_of_inputs(graph, step)
        without_inputs = self._live - self._bytes([slot for slot in step.frees if slot not in step.writes])
        before = input_bytes if use.spec.batch else 0  # Joining copies the inputs.
        for index, segment in enumerate(facts.segments):
            after = run.carry_bytes[index]
            if index == len(facts.segments) - 1:
                after = max(after, batch * output_bytes)
            # While one run is on, the others have either not begun or are done. Splitting a batch copies its outputs.
            during = before + 2 * after if use.spec.batch else max(after, run.most_alive(index))
            carried = (runs - 1) * max(before, after) + during
            values = self._for_rows(without_inputs if index > inputs_end else self._live, self._rows)
            values[placement.tensor_place] += carried
            if placement.ends_on_host:  # The joined inputs or outputs, a driver's copy of them, and the split outputs.
                values[HOST] += 2 * max(input_bytes, batch * output_bytes) + self._rows * output_bytes
            values[placement.place] += run.scratch_bytes[index]
            self.needs.append(Need(step, self._depth, values, step.model, segment, run.work_bytes))
            before = after
        self._finish(step)

    def visit_copy(self, step: Copy) -> None:
        values = self._for_rows(self._live + self._bytes(step.writes), self._rows)
        values[HOST] += self._sizes.values[step.output]  # A driver makes a copy of its own on the way.
        self.needs.append(Need(step, self._depth, values))
        self._finish(step)

    def visit_loop(self, step: Loop) -> None:
        gathered = self._for_rows(self._live + self._bytes(step.writes), self._rows)
        most = self._sizes.lengths[step.output]
        rows = self._width if most is None else max(1, min(self._width, most * self._rows))
        body = _BlockNeeds(self._graph, self._sizes, self._width, rows, gathered, self._depth + 1)
        body.visit_block(step.steps)
        self.needs += [Need(step, self._depth, gathered), *body.needs]
        self._finish(step)

    def visit_repeat(self, step: Repeat) -> None:
        carried = self._bytes([step.output, *(carry.slot for carry in step.carries)])
        between_turns = self._for_rows(self._live + carried, self._rows)
        body = _BlockNeeds(self._graph, self._sizes, self._width, self._rows, between_turns, self._depth + 1)
        body.visit_block(step.steps)
        self.needs += [Need(step, self._depth, between_turns), *body.needs]
        self._finish(step)

    def _finish(self, step: Step) -> None:
        self._live = self._live + self._bytes(step.writes) - self._bytes(step.frees)

    def _bytes(self, slots: Sequence[int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for slot in slots:
            total[self._graph.place_of(slot)] += self._sizes.values[slot]
        return total

    def _for_rows(self, per_row: Counter[str], rows: int) -> Counter[str]:
        return self._outer + Counter({place: rows * nbytes for place, nbytes in per_row.items()})
