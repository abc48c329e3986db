"""Chooses lanes, windows and what stays loaded: the fastest layout inside the budgets."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce

from tightrope.runtime.graph.plan import SLACK_BYTES, BatchSizes, Budget, Need, Plan, RuntimePlan, with_bookkeeping
from tightrope.runtime.graph.steps import BackendKey, Infer, Loop, walk
from tightrope.runtime.planning.estimate import Priced
from tightrope.runtime.planning.needs import needs_of
from tightrope.runtime.planning.pacing import gains_from_threads, prefers_one_lane
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import KiB, MiB

WORK = "work memory"
_WIDEST = BatchSizes(window=32, width=128)
_LANE_BYTES = MiB  # A thread's stack, and the crumbs in its heap.
_HOLE_BYTES, _MOST_HOLES = 512 * KiB, 8  # What waiting rows strand in the heap, between the buffers of later ones.
_SOLO_ROOM_BYTES = 16 * MiB  # In a lane with less, a wider window gains more than a second set of sessions.
_THREAD_BYTES = 32 * KiB
_MOST_QUEUE_BYTES = 64 * MiB


@dataclass(frozen=True, slots=True)
class Request:
    priced: Priced
    threads: int


@dataclass(frozen=True, slots=True)
class _Choice:
    lanes: int = 1
    resident: frozenset[str] = frozenset()
    pace: BatchSizes = field(default_factory=BatchSizes)
    has_solo: bool = False
    work_slack: float = 0
    queue_bytes: int = 0


def leanest(requests: Sequence[Request], budgets: Mapping[str, Budget]) -> RuntimePlan:
    """The layout that needs least, whether or not it fits."""
    return _Fitter(requests, budgets).layout(_Choice())


def fit(requests: Sequence[Request], budgets: Mapping[str, Budget]) -> RuntimePlan | None:
    return _Fitter(requests, budgets).best()


def most_lanes(requests: Sequence[Request]) -> int:
    """That are of any use, whatever the budget."""
    if prefers_one_lane([each.priced for each in requests]):
        return 1
    return max((each.threads for each in requests), default=1)


def output_bytes(priced: Priced) -> int:
    return sum(priced.sizes.get(read.slot, 0) for read in priced.graph.outputs.values())


class _Fitter:
    def __init__(self, requests: Sequence[Request], budgets: Mapping[str, Budget]) -> None:
        self._requests = requests
        self._budgets = budgets
        self._needs = cache(lambda index, pace: needs_of(requests[index].priced, pace))
        self._threads = max((request.threads for request in requests), default=1)
        self._segments: dict[tuple[BackendKey, str], tuple[str, Segment]] = {}
        self._engines: dict[BackendKey, int] = defaultdict(int)
        for request in requests:
            for model, facts in request.priced.facts.items():
                placement = request.priced.graph.placements[model]
                self._engines[placement.backend] = max(self._engines[placement.backend], facts.engine_bytes)
                for segment in facts.segments:
                    self._segments[placement.backend, segment.key] = placement.place, segment

    def best(self) -> RuntimePlan | None:
        choice = _Choice()
        if not self._fits(choice):
            return None
        # In order of what each gains: lanes, then no swapping, then cores for a lone item, then wider windows.
        lanes = next(count for count in self._lane_counts() if self._fits(replace(choice, lanes=count)))
        choice = replace(choice, lanes=lanes)
        for place in self._budgets:
            choice = self._improved(choice, replace(choice, resident=choice.resident | {place}))
        if lanes > 1:  # Lanes leave holes in each other's way, and a run that finds no room must start again, alone.
            choice = self._improved(choice, replace(choice, work_slack=1 / 4 if HOST in choice.resident else 1 / 8))
        spare = self._budgets[HOST].capacity - self.layout(choice).committed(HOST)
        wants_solo = lanes > 1 and gains_from_threads([each.priced for each in self._requests])
        if wants_solo and (HOST in choice.resident or spare > lanes * _SOLO_ROOM_BYTES):
            choice = self._improved(choice, replace(choice, has_solo=True))
        spare = self._budgets[HOST].capacity - self.layout(choice).committed(HOST)
        choice = self._widened(replace(choice, queue_bytes=min(spare // 32, _MOST_QUEUE_BYTES)))
        return self.layout(choice)

    def _lane_counts(self) -> Iterator[int]:
        """Those that leave no core idle."""
        return (count for count in range(most_lanes(self._requests), 0, -1) if self._threads % count == 0)

    def _fits(self, choice: _Choice) -> bool:
        return self.layout(choice).fits()

    def _improved(self, choice: _Choice, better: _Choice) -> _Choice:
        return better if self._fits(better) else choice

    def _widened(self, choice: _Choice) -> _Choice:
        narrow = self.layout(choice)
        has_loops = any(isinstance(step, Loop) for each in self._requests for step in walk(each.priced.graph.steps))
        spare = {place: budget.capacity - narrow.committed(place) for place, budget in self._budgets.items()}
        # Weights that are not mapped are slow to load, so where they all fit they get the room first.
        copied = sum(each.weight_bytes for place, each in self._segments.values() if place == HOST and not each.mapped)
        if HOST not in choice.resident and copied < min(spare[HOST], narrow.weights[HOST]):
            spare[HOST] -= copied

        def leaves_room(layout: RuntimePlan) -> bool:
            # Elements differ in size far more than items do, so loops keep half the room for the large ones.
            return all(
                (layout.committed(place) - narrow.committed(place)) * (2 if has_loops else 1) <= nbytes
                for place, nbytes in spare.items()
            )

        while True:
            before = choice
            for axis in ("width", "window"):
                size = getattr(choice.pace, axis)
                wider = min(getattr(_WIDEST, axis), size + max(1, size // 2))
                candidate = replace(choice, pace=replace(choice.pace, **{axis: wider}))
                if wider > size and leaves_room(self.layout(candidate)):
                    choice = candidate
            if choice == before:
                return choice

    def _useful(self, priced: Priced, choice: _Choice) -> BatchSizes:
        """Rows gain from going together only where weights are swapped, or runs are batched."""
        graph = priced.graph

        def gain(steps: Sequence[object], most: int) -> int:
            models = [step.model for step in steps if isinstance(step, Infer)]
            if any(graph.placements[model].place not in choice.resident for model in models):
                return most
            return min(most, max((graph.models[model].spec.batch or 1 for model in models), default=1))

        inner = [each for step in graph.steps if isinstance(step, Loop) for each in walk(step.steps)]
        # Elements of different sizes cannot share a batch, so a loop looks at more of them than one batch holds.
        width = choice.pace.width if gain(inner, choice.pace.width) > 1 else 1
        swaps_inside = any(
            graph.placements[s.model].place not in choice.resident for s in inner if isinstance(s, Infer)
        )
        return BatchSizes(choice.pace.window if swaps_inside else gain(graph.steps, choice.pace.window), width)

    def _plan(self, index: int, choice: _Choice) -> Plan:
        priced, threads = self._requests[index].priced, self._requests[index].threads
        pace = self._useful(priced, choice)
        needs: tuple[Need, ...] = self._needs(index, pace)

        def total(need: Need, *, is_opening: bool) -> Counter[str]:
            nbytes = Counter(need.values) + Counter({HOST: SLACK_BYTES})
            if need.model and need.segment:
                if swaps := (place := priced.graph.placements[need.model].place) not in choice.resident:
                    nbytes[place] += need.segment.weight_bytes
                if is_opening or (swaps and not need.segment.mapped):
                    nbytes[HOST] += need.segment.open_bytes
            return nbytes

        claims: Counter[str] = reduce(operator.or_, (total(need, is_opening=False) for need in needs))
        opening = max(total(need, is_opening=True)[HOST] for need in self._needs(index, BatchSizes()))
        return Plan(priced, threads, pace, needs, dict(claims), opening)

    def layout(self, choice: _Choice) -> RuntimePlan:
        plans = tuple(self._plan(index, choice) for index in range(len(self._requests)))
        fixed = {place: Counter({"floor": budget.floor}) for place, budget in self._budgets.items()}
        weights = dict.fromkeys(self._budgets, 0)
        host = fixed[HOST]
        for place, segment in self._segments.values():
            weights[place] += segment.weight_bytes
            sessions = 2 if choice.has_solo and place == HOST else 1
            host["sessions"] += sessions * (segment.fixed_bytes + _THREAD_BYTES * (self._threads - 1))
        host["engines"] = sum(self._engines.values())
        waiting_rows = max((max(plan.pace.window, plan.pace.width) - 1 for plan in plans), default=0)
        host["lanes"] = choice.lanes * (_LANE_BYTES + _HOLE_BYTES * min(waiting_rows, _MOST_HOLES))

        work: dict[BackendKey, int] = {}
        places = {}
        for plan in plans:
            for need in plan.needs:
                if need.model:
                    placement = plan.graph.placements[need.model]
                    places[placement.backend] = placement.place
                    slack = int(need.work_bytes * choice.work_slack) if placement.place == HOST else 0
                    shares = choice.lanes * (need.work_bytes + slack)
                    work[placement.backend] = max(work.get(placement.backend, 0), shares)
            for slot in plan.graph.constants:
                host["constants and state"] += plan.priced.sizes[slot]
            for state in plan.graph.states:
                fixed[plan.graph.place_of(state.slot)]["constants and state"] += state.type.nbytes
        for backend, nbytes in work.items():
            fixed[places[backend]][WORK] += with_bookkeeping(nbytes)
        # Results wait there for their turn, so there is always room for a full window in each lane.
        waiting = max((choice.lanes * plan.pace.window * output_bytes(plan.priced) for plan in plans), default=0)
        queue_bytes = host["queue"] = waiting + choice.queue_bytes
        layout = RuntimePlan(
            plans, self._budgets, choice.lanes, choice.has_solo, choice.resident, fixed, work, weights, queue_bytes
        )
        host.update({place: layout.committed(place) for place, budget in self._budgets.items() if budget.shares_ram})
        return layout
