"""Chooses lanes, windows and what stays loaded: the fastest plan inside the budgets.

It starts from the plan that needs least, and takes each improvement that still fits, in order of what they gain.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tightrope.runtime.graph import plan as parts
from tightrope.runtime.graph.plan import BatchSizes, Budget, Need, Plan, RuntimePlan, Sizes, with_tables
from tightrope.runtime.graph.steps import BackendKey, Graph, Infer, Step
from tightrope.runtime.graph.walk import walk, with_body
from tightrope.runtime.planning.estimate import estimate_sizes
from tightrope.runtime.planning.needs import needs_of
from tightrope.runtime.planning.threads import gains_from_threads, most_lanes
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import KiB, MiB

_WIDEST = BatchSizes(window=32, width=128)
_HOLE_BYTES = 512 * KiB  # What a waiting row strands in the heap, between the buffers of later ones.
_MOST_HOLES = 8
_ROOM_FOR_SECOND_SESSIONS = 16 * MiB  # In a lane with less, a wider window gains more.
_QUEUE_SHARE = 32  # One part in this many of the spare memory goes to reading ahead.


@dataclass(frozen=True, slots=True)
class _Choice:
    """The decisions that a plan follows from. The defaults need the least memory."""

    lanes: int = 1
    resident: frozenset[str] = frozenset()
    batch_sizes: BatchSizes = field(default_factory=BatchSizes)
    has_all_thread_sessions: bool = False
    work_slack: float = 0
    extra_queue_bytes: int = 0


def fit(graphs: Sequence[Graph], budgets: Mapping[str, Budget]) -> RuntimePlan:
    """Give the fastest plan that fits the budgets. If none does, give the one that needs least."""
    return _Fitter(graphs, [estimate_sizes(graph) for graph in graphs], budgets).best()


def leanest(graphs: Sequence[Graph], sizes: Sequence[Sizes], budgets: Mapping[str, Budget]) -> RuntimePlan:
    """Give the plan that needs least for items of these sizes, whether or not it fits."""
    return _Fitter(graphs, sizes, budgets).plan_for(_Choice())


class _Fitter:
    def __init__(self, graphs: Sequence[Graph], sizes: Sequence[Sizes], budgets: Mapping[str, Budget]) -> None:
        self._graphs = graphs
        self._sizes = sizes
        self._budgets = budgets
        self._threads = max((graph.threads for graph in graphs), default=1)
        self._plans: dict[tuple[int, BatchSizes, frozenset[str]], Plan] = {}
        self._needs: dict[tuple[int, BatchSizes], tuple[Need, ...]] = {}
        self._segments: dict[tuple[BackendKey, str], tuple[str, Segment]] = {}  # Each once, with its place.
        self._engine_bytes: dict[BackendKey, int] = defaultdict(int)
        for graph in graphs:
            for model, facts in graph.facts.items():
                placement = graph.placements[model]
                self._engine_bytes[placement.backend] = max(self._engine_bytes[placement.backend], facts.engine_bytes)
                for segment in facts.segments:
                    self._segments[placement.backend, segment.key] = placement.place, segment

    def best(self) -> RuntimePlan:
        choice = _Choice()
        if not (plan := self.plan_for(choice)).fits():
            return plan
        for lanes in range(2, most_lanes(self._graphs) + 1):
            if self._threads % lanes == 0:  # Any other number would leave a core idle.
                choice = self._if_it_fits(choice, replace(choice, lanes=lanes))
        for place in self._budgets:
            choice = self._if_it_fits(choice, replace(choice, resident=choice.resident | {place}))
        if choice.lanes > 1:
            # Lanes leave holes in each other's way, and a run that finds no room must start again, alone.
            slack = 1 / 4 if HOST in choice.resident else 1 / 8
            choice = self._if_it_fits(choice, replace(choice, work_slack=slack))
            if gains_from_threads(self._graphs, self._sizes):
                choice = self._with_second_sessions(choice)
        extra_queue_bytes = min(self._spare(choice) // _QUEUE_SHARE, parts.MOST_EXTRA_QUEUE_BYTES)
        return self.plan_for(self._widened(replace(choice, extra_queue_bytes=extra_queue_bytes)))

    def _if_it_fits(self, choice: _Choice, better: _Choice) -> _Choice:
        return better if self.plan_for(better).fits() else choice

    def _with_second_sessions(self, choice: _Choice) -> _Choice:
        """Add the sessions that give a lone item all the cores, unless a tight budget would pay with its windows."""
        both = self._if_it_fits(choice, replace(choice, has_all_thread_sessions=True))
        has_room = HOST in choice.resident or self._spare(choice) > choice.lanes * _ROOM_FOR_SECOND_SESSIONS
        return both if has_room or self._widened(both).batch_sizes == self._widened(choice).batch_sizes else choice

    def _spare(self, choice: _Choice) -> int:
        return self._budgets[HOST].capacity - self.plan_for(choice).committed(HOST)

    def _widened(self, choice: _Choice) -> _Choice:
        """Give the choice with the widest windows and loops that the spare memory allows."""
        narrow = self.plan_for(choice)
        spare = {place: budget.capacity - narrow.committed(place) for place, budget in self._budgets.items()}
        # Weights that are not mapped are slow to load, so where they all fit they get the room first.
        on_host = [segment for place, segment in self._segments.values() if place == HOST]
        copied = sum(segment.weight_bytes for segment in on_host if not segment.mapped)
        if HOST not in choice.resident and copied < min(spare[HOST], narrow.weights[HOST]):
            spare[HOST] -= copied
        # Elements differ in size far more than items do, so loops keep half the room for the large ones.
        if any(with_body(step) for graph in self._graphs for step in graph.steps):
            spare = {place: nbytes // 2 for place, nbytes in spare.items()}

        def if_there_is_room(wider: BatchSizes) -> _Choice:
            candidate = replace(choice, batch_sizes=wider)
            plan = self.plan_for(candidate)
            has_room = all(plan.committed(place) - narrow.committed(place) <= spare[place] for place in spare)
            return candidate if has_room else choice

        while True:
            before = choice.batch_sizes
            choice = if_there_is_room(replace(before, width=_grown(before.width, _WIDEST.width)))
            choice = if_there_is_room(replace(choice.batch_sizes, window=_grown(before.window, _WIDEST.window)))
            if choice.batch_sizes == before:
                return choice

    def plan_for(self, choice: _Choice) -> RuntimePlan:
        plans = tuple(self._pipeline_plan(index, choice) for index in range(len(self._graphs)))
        weights = dict.fromkeys(self._budgets, 0)
        for place, segment in self._segments.values():
            weights[place] += segment.weight_bytes
        fixed = {place: Counter({parts.FLOOR: budget.floor}) for place, budget in self._budgets.items()}
        fixed[HOST].update(self._host_costs(plans, choice))
        for plan in plans:
            for slot in plan.graph.constants:
                fixed[HOST][parts.CONSTANTS] += plan.sizes.values[slot]
            for state in plan.graph.states:
                fixed[plan.graph.place_of(state.slot)][parts.CONSTANTS] += state.starting_bytes
        work = {}
        for (backend, place), nbytes in self._work_blocks(plans, choice).items():
            work[backend] = nbytes
            fixed[place][parts.WORK] += with_tables(nbytes)
        # Results wait in the queue for their turn, so it always has room for a full window in each lane.
        results = max((plan.batch_sizes.window * plan.sizes.output_bytes for plan in plans), default=0)
        fixed[HOST][parts.QUEUE] = choice.lanes * results + choice.extra_queue_bytes
        for place, budget in self._budgets.items():
            if budget.reserved:
                fixed[place][parts.RESERVED] = budget.reserved
        whole = RuntimePlan(
            plans, self._budgets, choice.lanes, choice.has_all_thread_sessions, choice.resident, fixed, work, weights
        )
        for place, budget in self._budgets.items():
            if budget.shares_ram:
                fixed[HOST][place] = whole.committed(place)
        return whole

    def _host_costs(self, plans: Sequence[Plan], choice: _Choice) -> dict[str, int]:
        """Give what sessions, engines and lanes keep on the host for as long as the plan lasts."""
        costs: Counter[str] = Counter()
        for place, segment in self._segments.values():
            sessions = 2 if choice.has_all_thread_sessions and place == HOST else 1
            costs[parts.SESSIONS] += sessions * (segment.fixed_bytes + parts.THREAD_BYTES * (self._threads - 1))
        costs[parts.ENGINES] = sum(self._engine_bytes.values())
        rows = max((max(plan.batch_sizes.window, plan.batch_sizes.width) for plan in plans), default=1)
        costs[parts.LANES] = choice.lanes * (parts.LANE_BYTES + _HOLE_BYTES * min(rows - 1, _MOST_HOLES))
        return costs

    def _work_blocks(self, plans: Sequence[Plan], choice: _Choice) -> dict[tuple[BackendKey, str], int]:
        """Give the size of each backend's work block, which has a share for each lane, by backend and place."""
        blocks: dict[tuple[BackendKey, str], int] = defaultdict(int)
        for plan in plans:
            for need in plan.needs:
                if need.model:
                    placement = plan.graph.placements[need.model]
                    slack = int(need.work_bytes * choice.work_slack) if placement.place == HOST else 0
                    key = placement.backend, placement.place
                    blocks[key] = max(blocks[key], choice.lanes * (need.work_bytes + slack))
        return blocks

    def _pipeline_plan(self, index: int, choice: _Choice) -> Plan:
        graph = self._graphs[index]
        batch_sizes = _useful_batch_sizes(graph, choice)
        key = index, batch_sizes, choice.resident
        if key not in self._plans:
            needs, alone = self._needs_for(index, batch_sizes), self._needs_for(index, BatchSizes())
            claims = _largest(_claim_for(graph, need, choice.resident, is_opening=False) for need in needs)
            opening = _largest(_claim_for(graph, need, choice.resident, is_opening=True) for need in alone)
            least = _largest(_claim_for(graph, need, frozenset(), is_opening=True) for need in alone)
            self._plans[key] = Plan(graph, self._sizes[index], batch_sizes, needs, claims, opening[HOST], least)
        return self._plans[key]

    def _needs_for(self, index: int, batch_sizes: BatchSizes) -> tuple[Need, ...]:
        if (index, batch_sizes) not in self._needs:
            self._needs[index, batch_sizes] = needs_of(self._graphs[index], self._sizes[index], batch_sizes)
        return self._needs[index, batch_sizes]


def _grown(size: int, most: int) -> int:
    return min(most, size + max(1, size // 2))


def _useful_batch_sizes(graph: Graph, choice: _Choice) -> BatchSizes:
    """Narrow the chosen sizes to what helps: rows gain from going together only if weights swap or runs are batched."""

    def models_in(steps: Iterable[Step]) -> list[str]:
        return [step.model for step in steps if isinstance(step, Infer)]

    def swaps(models: list[str]) -> bool:
        return any(graph.placements[model].place not in choice.resident for model in models)

    def largest_batch(models: list[str]) -> int:
        return max(map(graph.batch_limit, models), default=1)

    loops = filter(None, map(with_body, graph.steps))
    inner = models_in(step for loop in loops for step in walk(loop.steps))
    outer = models_in(graph.steps)
    window, width = choice.batch_sizes.window, choice.batch_sizes.width
    if not swaps(inner + outer):
        window = min(window, largest_batch(outer))
    # Elements of different sizes cannot share a batch, so a loop looks at more of them than one batch holds.
    if not swaps(inner) and largest_batch(inner) == 1:
        width = 1
    return BatchSizes(window, width)


def _claim_for(graph: Graph, need: Need, resident: frozenset[str], *, is_opening: bool) -> dict[str, int]:
    """Give what a window holds in each place during one need, with the weights that do not stay loaded."""
    claim = dict(need.values)
    claim[HOST] = claim.get(HOST, 0) + parts.SLACK_BYTES
    if need.model and need.segment:
        place = graph.placements[need.model].place
        is_swapped = place not in resident
        if is_swapped:
            claim[place] = claim.get(place, 0) + need.segment.weight_bytes
        if is_opening or (is_swapped and not need.segment.mapped):
            claim[HOST] += need.segment.open_bytes
    return claim


def _largest(claims: Iterable[Mapping[str, int]]) -> dict[str, int]:
    largest: dict[str, int] = {}
    for claim in claims:
        for place, nbytes in claim.items():
            largest[place] = max(largest.get(place, 0), nbytes)
    return largest
