"""What planning gives the executor. It is frozen: a new budget or another pipeline makes a new plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tightrope.runtime.graph.steps import BackendKey, Graph, Step
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.units import KiB, MiB

# The parts of a place's fixed bytes, by the names that a printed plan shows.
FLOOR = "floor"
SESSIONS = "sessions"
ENGINES = "engines"
LANES = "lanes"
CONSTANTS = "constants and state"
WORK = "work memory"
QUEUE = "queue"
RESERVED = "open streams and waiting items"

SLACK_BYTES = 256 * KiB  # Room in every window for lists and records that are a little larger than their types say.
LANE_BYTES = MiB  # A thread's stack, and the small leftovers in its heap.
THREAD_BYTES = 32 * KiB  # What each further thread adds to a session.
MOST_EXTRA_QUEUE_BYTES = 64 * MiB
MOST_QUEUED_RESULT_BYTES = 4 * MiB  # A larger result keeps its window's room until it is taken.

_TABLE_SHARE = 32  # An engine's allocator keeps one byte of tables for this many bytes of its block.


def with_tables(work_bytes: int) -> int:
    """Give the memory that a work block of this size takes, with its allocator's own tables."""
    return work_bytes + work_bytes // _TABLE_SHARE


@dataclass(frozen=True, slots=True)
class Sizes:
    """The estimated size of everything that one row holds on its way through a graph."""

    values: Mapping[int, int]  # By slot.
    scratch: Mapping[int, int]  # By a call's output: what the call allocates besides it.
    model_inputs: Mapping[int, Mapping[str, TensorType]]  # By an infer step's first output.
    lengths: Mapping[int, int | None]  # By a loop's output: the most elements in one row's list.
    output_bytes: int  # The room that the queue has for the result of one item.
    assumed: Mapping[str, Type]  # The inputs whose size the pipeline leaves open, as this estimate took them to be.
    open_models: frozenset[str] = frozenset()  # Nothing limits the size of their inputs.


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
    """One pipeline's share of a runtime's plan."""

    graph: Graph
    sizes: Sizes
    batch_sizes: BatchSizes
    needs: tuple[Need, ...]
    claims: Mapping[str, int]  # By place: what a window claims before it starts, besides weights that stay.
    opening: int  # What a window needs on the host while a segment opens. It takes that then, alone if it must.
    least: Mapping[str, int]  # By place: what a window of one item needs, if no weights stay.


@dataclass(frozen=True, slots=True)
class Budget:
    """The bytes in one place."""

    capacity: int
    is_stated: bool
    floor: int  # Taken before any model is loaded: the interpreter and libraries, or a device's context.
    shares_ram: bool = False  # What it holds counts on the host as well.
    reserved: int = 0  # Held by open streams and waiting items when the plan was made.
    start_up_peak: int = 0  # It can pass the floor, which is measured once the pages of libraries have been dropped.


@dataclass(frozen=True, slots=True)
class RuntimePlan:
    """How all the pipelines on a runtime share its budgets. A lane runs one window at a time."""

    plans: tuple[Plan, ...]
    budgets: Mapping[str, Budget]
    lanes: int
    has_all_thread_sessions: bool  # Each segment has a second session, through which a lone item uses all the cores.
    resident: frozenset[str]  # The places where all weights stay loaded.
    fixed: Mapping[str, Mapping[str, int]]  # By place, then by what it is for.
    work: Mapping[BackendKey, int]  # The size of each work block. They are in `fixed` too.
    weights: Mapping[str, int]  # By place, with each segment counted once.

    def fixed_bytes(self, place: str) -> int:
        return sum(self.fixed[place].values())

    def firm_bytes(self, place: str) -> int:
        """Give the fixed bytes that cannot shrink to make room for a large item."""
        return self.fixed_bytes(place) - self.fixed[place].get(WORK, 0)

    def largest_claim(self, place: str) -> int:
        return max((plan.claims.get(place, 0) for plan in self.plans), default=0)

    def committed(self, place: str) -> int:
        """Give the bytes that the plan cannot do without. The rest of the budget is a cache for weights."""
        windows = self.lanes * self.largest_claim(place)
        if place == HOST:
            windows = max([windows, *(plan.opening for plan in self.plans)])
        staying = self.weights[place] if place in self.resident else 0
        return self.fixed_bytes(place) + windows + staying

    def fits(self) -> bool:
        return all(self.committed(place) <= budget.capacity for place, budget in self.budgets.items())

    def extra_ram(self, place: str) -> int:
        """Give what a device that shares RAM may take beyond its plan, for cached weights and large items."""
        if not self.budgets[place].shares_ram:
            return 0
        sharers = 1 + sum(budget.shares_ram for budget in self.budgets.values())
        spare = self.budgets[HOST].capacity - self.committed(HOST)
        return max(0, min(self.budgets[place].capacity - self.committed(place), spare // sharers))

    def allowance(self, place: str) -> int:
        """Give the most that the place's pool may hold."""
        budget = self.budgets[place]
        return self.committed(place) + self.extra_ram(place) if budget.shares_ram else budget.capacity

    def peak(self, place: str) -> int:
        """Give the most that the place will hold, with every weight cached that can be."""
        copies = 2 if self.has_all_thread_sessions and place == HOST else 1
        if place in self.resident:
            copies -= 1  # One is committed already.
        extra = copies * self.weights[place]
        if place == HOST:
            extra += self.lanes * self._passing_bytes()
            sharers = [device for device, budget in self.budgets.items() if budget.shares_ram]
            extra += sum(self.peak(device) - self.committed(device) for device in sharers)
        return min(self.allowance(place), self.committed(place) + extra)

    def _passing_bytes(self) -> int:
        """Give what a lane may hold beyond its claim: a session that is opening, and pages kept for reuse."""
        models = [facts for plan in self.plans for facts in plan.graph.facts.values()]
        opening = max((segment.open_bytes for facts in models for segment in facts.segments), default=0)
        has_cuts = any(len(facts.segments) > 1 for facts in models)
        return opening + (self.largest_claim(HOST) if has_cuts else 0)
