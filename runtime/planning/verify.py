"""Proves a plan sound before anything runs.

It simulates the steps, and adds up the fixed costs from the graphs and the models' measurements. It shares no code
with the passes that made the plan, so a slip in one of them does not repeat itself here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tightrope.nodes.control_ops import IsNull
from tightrope.runtime.graph import plan as parts
from tightrope.runtime.graph.caches import run_sizes
from tightrope.runtime.graph.plan import Plan, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Call, Copy, Infer, Loop, Read, Repeat, Step
from tightrope.runtime.graph.walk import StepVisitor
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import MiB

_MOST_PADDING_IN_A_LANE = 4 * MiB


class UnsoundPlan(TightropeError):
    """The planner made a plan that could pass the budget, or read a value that is not there."""

    def __str__(self) -> str:
        return f"the planner made an unsound plan, which is a fault in Tightrope: {self.args[0]}"


def verify(whole: RuntimePlan) -> None:
    """Raise UnsoundPlan unless every window fits its claim, and all claims and fixed costs fit the budgets."""
    largest_runs: Counter[BackendKey] = Counter()
    for plan in whole.plans:
        graph = plan.graph
        given = {*graph.inputs.values(), *graph.constants, *(state.slot for state in graph.states)}
        if graph.request is not None:
            given.add(graph.request)
        simulation = _Simulation(whole, plan, plan.batch_sizes.window, given, Counter(), largest_runs)
        simulation.run(graph.steps, graph.ends)
    totals: dict[str, int] = {}
    for place in sorted(whole.budgets, key=lambda place: place == HOST):  # The host last, as it may hold the others.
        exact = _exact_costs(whole, place, largest_runs)
        padded = 0
        if place == HOST:
            sharers = [device for device, budget in whole.budgets.items() if budget.shares_ram]
            exact += _host_costs(whole) + sum(totals[device] for device in sharers)
            padded = _checked_padded_costs(whole)
        fixed = sum(whole.fixed[place].values())
        if fixed != exact + padded:
            raise UnsoundPlan(f"it sets {fixed} bytes aside on {place}, but its fixed costs are {exact + padded}")
        staying = _segments_in(whole, place) if place in whole.resident else []
        claim = max((plan.claims.get(place, 0) for plan in whole.plans), default=0)
        totals[place] = fixed + sum(segment.weight_bytes for segment in staying) + whole.lanes * claim
        if totals[place] > whole.budgets[place].capacity:
            raise UnsoundPlan(f"it takes {totals[place]} bytes on {place}, which has {whole.budgets[place].capacity}")


def _segments_in(whole: RuntimePlan, place: str) -> list[Segment]:
    """Give each segment whose weights are in the place, once however many models share it."""
    found: dict[tuple[BackendKey, str], Segment] = {}
    for plan in whole.plans:
        for model, placement in plan.graph.placements.items():
            if placement.place == place:
                found |= {(placement.backend, segment.key): segment for segment in plan.graph.facts[model].segments}
    return list(found.values())


def _exact_costs(whole: RuntimePlan, place: str, largest_runs: Counter[BackendKey]) -> int:
    """Add up the fixed costs that every place has: its floor, reservations, state and work blocks."""
    total = whole.budgets[place].floor + whole.budgets[place].reserved
    graphs = [plan.graph for plan in whole.plans]
    total += sum(
        state.starting_bytes for graph in graphs for state in graph.states if graph.place_of(state.slot) == place
    )
    backends = {placed.backend for graph in graphs for placed in graph.placements.values() if placed.place == place}
    for backend in backends:
        shares = whole.lanes * largest_runs[backend]
        if not shares <= whole.work[backend] <= 2 * shares:
            raise UnsoundPlan(f"{backend[0]} has {whole.work[backend]} bytes of work memory, and needs {shares}")
        total += parts.with_tables(whole.work[backend])
    return total


def _host_costs(whole: RuntimePlan) -> int:
    """Add up what sessions, engines and constants keep on the host."""
    more_threads = max((plan.graph.threads for plan in whole.plans), default=1) - 1
    total = 0
    for place in whole.budgets:
        sessions = 2 if whole.has_all_thread_sessions and place == HOST else 1
        for segment in _segments_in(whole, place):
            total += sessions * (segment.fixed_bytes + more_threads * parts.THREAD_BYTES)
    engines: Counter[BackendKey] = Counter()
    for plan in whole.plans:
        graph, values = plan.graph, plan.sizes.values
        for model, placement in graph.placements.items():
            engines[placement.backend] = max(engines[placement.backend], graph.facts[model].engine_bytes)
        total += sum(values[slot] for slot in graph.constants)
    return total + engines.total()


def _checked_padded_costs(whole: RuntimePlan) -> int:
    """Give what the plan sets aside for lanes and the queue, which a planner may pad for speed within bounds."""
    results = 0
    for plan in whole.plans:
        one_result = sum(plan.sizes.values.get(read.slot, 0) for read in plan.graph.outputs.values())
        results = max(results, whole.lanes * plan.batch_sizes.window * min(one_result, parts.MOST_QUEUED_RESULT_BYTES))
    bounds = {
        parts.LANES: (whole.lanes * parts.LANE_BYTES, whole.lanes * _MOST_PADDING_IN_A_LANE),
        parts.QUEUE: (results, parts.MOST_EXTRA_QUEUE_BYTES),
    }
    stated = {part: whole.fixed[HOST].get(part, 0) for part in bounds}
    for part, (least, padding) in bounds.items():
        if not least <= stated[part] <= least + padding:
            raise UnsoundPlan(f"it sets {stated[part]} bytes aside for the {part}, but its fixed costs are {least}")
    return sum(stated.values())


class _Simulation(StepVisitor):
    """Runs one block on paper, with `rows` rows, while the blocks around it hold `outer` bytes."""

    def __init__(
        self,
        whole: RuntimePlan,
        plan: Plan,
        rows: int,
        given: set[int],
        outer: Counter[str],
        largest_runs: Counter[BackendKey],
    ) -> None:
        self._whole = whole
        self._plan = plan
        self._graph = plan.graph
        self._rows = rows
        self._given = given  # The slots that were filled before the block, and outlive it.
        self._outer = outer
        self._largest_runs = largest_runs  # It is told the most work memory that one run takes.
        self._alive: set[int] = set()
        self._row: Counter[str] = Counter()  # What one row holds, by place.

    def run(self, steps: Sequence[Step], ends: Sequence[Read]) -> None:
        self.visit_block(steps)
        for read in ends:
            self._require_alive(read.slot, "the end")
        if leaked := self._alive - {read.slot for read in ends}:
            raise UnsoundPlan(f"slots {sorted(leaked)} are never freed")

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        not_begun, moments = self._row.copy(), []
        for call in calls:
            # Only the choice between a state and its initial value has its output on a device.
            looks_inside = not isinstance(call.op, IsNull) and call.output not in self._graph.places
            self._read(call, HOST if looks_inside else None)
            self._write(call)
            moments.append((call, self._row + Counter({HOST: self._plan.sizes.scratch[call.output]})))
            self._free(call)
        for other_rows in (not_begun, self._row):  # As the first row finds them, and as the last does.
            waiting = self._held(other_rows, self._rows - 1)
            for call, own in moments:
                self._require_fit(call, waiting + own)

    def visit_infer(self, step: Infer) -> None:
        graph, sizes = self._graph, self._plan.sizes
        placement, facts = graph.placements[step.model], graph.facts[step.model]
        self._read(step, placement.ends_place)
        batch = graph.batch_size(step.model, self._rows)
        inputs = dict(sizes.model_inputs[step.writes[0]])
        for name, port in graph.models[step.model].ports.items():
            if port.joined and (shape := inputs[name].shape):
                inputs[name] = TensorType(inputs[name].dtype, (batch * (shape[0] or 1), *shape[1:]))
        run = run_sizes(graph, step, inputs)
        self._largest_runs[placement.backend] = max(self._largest_runs[placement.backend], run.work_bytes)
        row = self._row.copy()
        unread = Counter(name for segment in facts.segments for name in segment.inputs)
        dying = [slot for slot in step.frees if slot in self._alive]
        for segment, carry, scratch in zip(facts.segments, run.carry_bytes, run.scratch_bytes, strict=True):
            held = self._held(row, self._rows)
            held[placement.tensor_place] += max(1, self._rows // batch) * carry
            held[placement.place] += scratch
            if placement.place not in self._whole.resident:
                held[placement.place] += segment.weight_bytes
            self._require_fit(step, held)
            unread.subtract(segment.inputs)
            while dying and not any(unread[name] for name in step.inputs):
                slot = dying.pop()
                row[graph.place_of(slot)] -= sizes.values[slot]
        self._write(step)
        self._free(step)

    def visit_copy(self, step: Copy) -> None:
        self._read(step, None)
        self._write(step)
        self._require_fit(step, self._held(self._row, self._rows))
        self._free(step)

    def visit_loop(self, step: Loop) -> None:
        self._read(step, None)
        self._write(step)
        rows, most = self._plan.batch_sizes.width, self._plan.sizes.lengths[step.output]
        if most is not None:
            rows = max(1, min(rows, most * self._rows))
        given = {*self._given, *self._alive, step.element} - {step.output}
        outer = self._held(self._row, self._rows)
        _Simulation(self._whole, self._plan, rows, given, outer, self._largest_runs).run(step.steps, step.ends)
        self._free(step)

    def visit_repeat(self, step: Repeat) -> None:
        self._read(step, None)
        self._write(step)
        carried = [carry.slot for carry in step.carries]
        if any(self._graph.place_of(read.slot) != HOST for read in step.ends):
            raise UnsoundPlan(f"{step.name} keeps a value between turns that is not on the host")
        row = self._row + Counter({HOST: sum(self._plan.sizes.values[slot] for slot in carried)})
        outer = self._held(row, self._rows)
        self._require_fit(step, outer)
        given = {*self._given, *self._alive, *carried, step.turn} - {step.output}
        _Simulation(self._whole, self._plan, self._rows, given, outer, self._largest_runs).run(step.steps, step.ends)
        self._free(step)

    def _held(self, row: Counter[str], rows: int) -> Counter[str]:
        return self._outer + Counter({place: rows * nbytes for place, nbytes in row.items()})

    def _require_alive(self, slot: int, reader: str) -> None:
        if slot not in self._alive and slot not in self._given:
            raise UnsoundPlan(f"{reader} reads slot {slot}, which is not alive")

    def _require_fit(self, step: Step, held: Counter[str]) -> None:
        for place, nbytes in held.items():
            claim = self._plan.claims.get(place, 0)
            if nbytes > claim:
                raise UnsoundPlan(f"{step.name} needs {nbytes} bytes on {place}, but its window claims {claim}")

    def _read(self, step: Step, place: str | None) -> None:
        """Check that what the step reads is alive, and is in `place` if one is given."""
        reads = [read.slot for read in step.reads]
        for slot in (*step.guards, *reads):
            self._require_alive(slot, step.name)
        if place and any(self._graph.place_of(slot) != place for slot in reads):
            raise UnsoundPlan(f"{step.name} reads a value that is not on {place}")

    def _write(self, step: Step) -> None:
        for slot in step.writes:
            self._alive.add(slot)
            self._row[self._graph.place_of(slot)] += self._plan.sizes.values[slot]

    def _free(self, step: Step) -> None:
        for slot in step.frees:
            if slot not in self._alive:
                raise UnsoundPlan(f"{step.name} frees slot {slot}, which it does not own")
            self._alive.remove(slot)
            self._row[self._graph.place_of(slot)] -= self._plan.sizes.values[slot]
