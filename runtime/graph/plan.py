"""What planning gives the executor. Frozen: a new budget or another pipeline makes a new one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tightrope.runtime.graph.steps import BackendKey, Graph, Step
from tightrope.runtime.planning.estimate import Priced
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import KiB

# Room in every window for rows, lists and records that come out a little larger than their types say.
SLACK_BYTES = 256 * KiB


def with_bookkeeping(work_bytes: int) -> int:
    """What a block of work memory costs, with the arena's own tables."""
    return work_bytes + work_bytes // 32


@dataclass(frozen=True, slots=True)
class BatchSizes:
    """How many items a window takes, and how many elements of a loop go through its body together."""

    window: int = 1
    width: int = 1


@dataclass(frozen=True, slots=True)
class Need:
    """What cannot be evicted while one step, or one segment of a model, runs in one lane."""

    step: Step
    depth: int  # How many loops it is in.
    values: Mapping[str, int]  # By place: live values and scratch.
    model: str | None = None
    segment: Segment | None = None
    work_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    """One pipeline's share of a layout."""

    priced: Priced
    threads: int
    pace: BatchSizes
    needs: tuple[Need, ...]
    claims: Mapping[str, int]  # By place: what a window claims before it starts, besides weights that stay.
    opening: int  # What a window needs on the host while a segment opens. It takes that then, alone if it must.

    @property
    def graph(self) -> Graph:
        return self.priced.graph


@dataclass(frozen=True, slots=True)
class Budget:
    """The bytes in one place."""

    capacity: int
    is_stated: bool
    floor: int  # Taken before any model is loaded: the interpreter and libraries, or a device's context.
    shares_ram: bool = False  # What it holds counts on the host as well.


@dataclass(frozen=True, slots=True)
class RuntimePlan:
    """How all the pipelines on a runtime share its budgets. A lane runs one window at a time."""

    plans: tuple[Plan, ...]
    budgets: Mapping[str, Budget]
    lanes: int
    has_solo: bool  # An item that is alone may use all cores, through a second session of each segment.
    resident: frozenset[str]  # The places where all weights stay loaded.
    fixed: Mapping[str, Mapping[str, int]]  # By place, then by what it is for.
    work: Mapping[BackendKey, int]  # Also in `fixed`.
    weights: Mapping[str, int]  # By place, each segment counted once.
    queue_bytes: int  # Also in `fixed`.

    def committed(self, place: str) -> int:
        """The bytes that must be there. The rest of the budget is a cache for weights."""
        lanes = self.lanes * max((plan.claims.get(place, 0) for plan in self.plans), default=0)
        if place == HOST:
            lanes = max([lanes, *(plan.opening for plan in self.plans)])
        return sum(self.fixed[place].values()) + lanes + (self.weights[place] if place in self.resident else 0)

    def fits(self) -> bool:
        return all(self.committed(place) <= budget.capacity for place, budget in self.budgets.items())

    def extra_ram(self, place: str) -> int:
        """What a device that shares RAM may take beyond its plan, for cached weights and large items."""
        if not self.budgets[place].shares_ram:
            return 0
        sharers = 1 + sum(each.shares_ram for each in self.budgets.values())
        spare = self.budgets[HOST].capacity - self.committed(HOST)
        return max(0, min(self.budgets[place].capacity - self.committed(place), spare // sharers))

    def allowance(self, place: str) -> int:
        budget = self.budgets[place]
        return self.committed(place) + self.extra_ram(place) if budget.shares_ram else budget.capacity

    def peak(self, place: str) -> int:
        """With every weight cached that can be."""
        sessions = 2 if self.has_solo and place == HOST else 1
        cached = self.weights[place] * (sessions - (place in self.resident))
        opening = max(
            (need.segment.open_bytes for plan in self.plans for need in plan.needs if need.segment), default=0
        )
        idle_pages = max((plan.claims.get(HOST, 0) for plan in self.plans), default=0) if self._has_cuts() else 0
        passing = self.lanes * (opening + idle_pages) if place == HOST else 0
        if place == HOST:
            cached += sum(self.peak(at) - self.committed(at) for at, each in self.budgets.items() if each.shares_ram)
        return min(self.allowance(place), self.committed(place) + cached + passing)

    def _has_cuts(self) -> bool:
        return any(len(facts.segments) > 1 for plan in self.plans for facts in plan.priced.facts.values())
