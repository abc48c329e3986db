"""Proves a layout sound by playing its steps, sharing no arithmetic with the passes that made it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tightrope.nodes.control_ops import IsNull
from tightrope.runtime.graph.plan import Plan, RuntimePlan
from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, Read, Step, phases
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.facts import HOST


class UnsoundPlan(TightropeError):
    def __str__(self) -> str:
        return f"the planner made an unsound plan, which is a fault in Tightrope: {self.args[0]}"


def verify(layout: RuntimePlan) -> None:
    weights: dict[str, dict[object, int]] = {place: {} for place in layout.budgets}
    for plan in layout.plans:
        graph = plan.graph
        given = {*graph.inputs.values(), *graph.constants, *(state.slot for state in graph.states)}
        _Simulation(layout, plan, plan.pace.window, given, Counter()).block(graph.steps, graph.ends)
        for model, facts in plan.priced.facts.items():
            placement = graph.placements[model]
            weights[placement.place] |= {(placement.backend, each.key): each.weight_bytes for each in facts.segments}
    for place, budget in layout.budgets.items():
        staying = sum(weights[place].values()) if place in layout.resident else 0
        for plan in layout.plans:
            total = sum(layout.fixed[place].values()) + staying + layout.lanes * plan.claims.get(place, 0)
            if total > budget.capacity:
                raise UnsoundPlan(f"it takes {total} bytes on {place}, which has {budget.capacity}")


class _Simulation:
    def __init__(self, layout: RuntimePlan, plan: Plan, rows: int, given: set[int], outer: Counter[str]) -> None:
        self._layout = layout
        self._plan = plan
        self._graph = plan.graph
        self._rows = rows
        self._given = given
        self._outer = outer
        self._alive: set[int] = set()
        self._row: Counter[str] = Counter()

    def block(self, steps: Sequence[Step], ends: Sequence[Read]) -> None:
        for phase in phases(steps):
            if isinstance(phase, tuple):
                self._calls(phase)
                continue
            self._read(phase)
            if isinstance(phase, Infer):
                self._segments(phase)
            self._write(phase)
            if isinstance(phase, Loop):
                most = self._plan.priced.lengths[phase.output]
                rows = min(self._plan.pace.width, self._plan.pace.width if most is None else most * self._rows)
                given = {*self._given, *self._alive, phase.element} - {phase.output}
                _Simulation(self._layout, self._plan, rows, given, self._held(self._row)).block(phase.steps, phase.ends)
            elif isinstance(phase, Copy):
                self._fits(phase, self._held(self._row))
            self._free(phase)
        for read in ends:
            self._require(read.slot, "the end")
        if leaked := self._alive - {read.slot for read in ends}:
            raise UnsoundPlan(f"slots {sorted(leaked)} are never freed")

    def _held(self, row: Counter[str], count: int | None = None) -> Counter[str]:
        count = self._rows if count is None else count
        return self._outer + Counter({place: count * nbytes for place, nbytes in row.items()})

    def _require(self, slot: int, reader: str) -> None:
        if slot not in self._alive and slot not in self._given:
            raise UnsoundPlan(f"{reader} reads slot {slot}, which is not alive")

    def _read(self, step: Step) -> None:
        for slot in (*step.guards, *(read.slot for read in step.reads)):
            self._require(slot, step.name)
        if isinstance(step, Infer):
            wanted = self._graph.placements[step.model].ends_place
        elif isinstance(step, Call) and not isinstance(step.op, IsNull) and step.output not in self._graph.places:
            wanted = HOST
        else:
            return
        if any(self._graph.place_of(read.slot) != wanted for read in step.reads):
            raise UnsoundPlan(f"{step.name} reads a value that is not on {wanted}")

    def _write(self, step: Step) -> None:
        for slot in step.writes:
            self._alive.add(slot)
            self._row[self._graph.place_of(slot)] += self._plan.priced.sizes[slot]

    def _free(self, step: Step) -> None:
        for slot in step.frees:
            if slot not in self._alive:
                raise UnsoundPlan(f"{step.name} frees slot {slot}, which it does not own")
            self._alive.remove(slot)
            self._row[self._graph.place_of(slot)] -= self._plan.priced.sizes[slot]

    def _fits(self, step: Step, held: Counter[str]) -> None:
        for place, nbytes in held.items():
            if nbytes > (claim := self._plan.claims.get(place, 0)):
                raise UnsoundPlan(f"{step.name} needs {nbytes} bytes on {place}, but its window claims {claim}")

    def _calls(self, calls: Sequence[Call]) -> None:
        waiting, moments = self._row.copy(), []
        for call in calls:
            self._read(call)
            self._write(call)
            moments.append((call, self._row + Counter({HOST: self._plan.priced.scratch[call.output]})))
            self._free(call)
        for others in (waiting, self._row):  # The first row, and the last.
            for call, own in moments:
                self._fits(call, self._held(others, self._rows - 1) + own)

    def _segments(self, step: Infer) -> None:
        priced, placement = self._plan.priced, self._graph.placements[step.model]
        facts = priced.facts[step.model]
        share = priced.fed[step.writes[0]] / facts.probe_bytes if facts.probe_bytes else 1
        if self._layout.lanes * int(facts.work_bytes * share) > self._layout.work[placement.backend]:
            raise UnsoundPlan(f"{step.name} needs more work memory than the lanes share")
        row, unread = self._row.copy(), Counter(name for each in facts.segments for name in each.inputs)
        dying = [slot for slot in step.frees if slot in self._alive]
        for segment in facts.segments:
            held = self._held(row)
            held[placement.tensor_place] += self._rows * int(segment.carry_bytes * share)
            held[placement.place] += int(segment.scratch_bytes * share)
            held[placement.place] += 0 if placement.place in self._layout.resident else segment.weight_bytes
            self._fits(step, held)
            unread.subtract(segment.inputs)
            while dying and not any(unread[name] for name in step.inputs):
                row[self._graph.place_of(dying[-1])] -= priced.sizes[dying.pop()]
