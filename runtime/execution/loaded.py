"""A plan, joined to the models, pools and backends that carry it out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from tightrope.runtime.execution.stats import Stats
from tightrope.runtime.graph.plan import Plan, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Call, Copy, Infer, Loop, Step, phases, walk
from tightrope.runtime.memory.pool import Weights
from tightrope.runtime.memory.workspace import Workspace
from tightrope.runtime.planning.eviction import Cycle
from tightrope.schemas.errors import BudgetError
from tightrope.schemas.facts import Segment

Phase = tuple[Call, ...] | Infer | Copy | Loop
# Told an event's kind (step, copy, load or unload), name, start and end, on the thread where it happened.
Observer = Callable[[str, str, float, float], None]

_LOAD_SHARE = 0.02  # Windows widen until loading takes no more of their time than this.
_SHORT_SECONDS = 0.8  # Swapping also costs page faults, which are not timed, so shorter windows widen anyway.
_SLOW_BYTES_PER_SECOND = 3e9  # Mapping pages that are in the page cache is several times faster.
_LONELY_WINDOWS = 3
_QUICK_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class SessionSet:
    """A plan's weights, opened for one number of threads."""

    weights: Mapping[str, Sequence[Weights]]  # By model.
    staying: Mapping[str, frozenset[Weights]]  # By place.
    cycle: Cycle[Weights]


@dataclass(slots=True)
class Tally:
    """What one window did. It is added to the program's figures once, to keep locks off the hot path."""

    seconds: dict[str, float] = field(default_factory=dict)
    loads: list[str] = field(default_factory=list)
    load_seconds: float = 0.0
    load_bytes: int = 0
    copied: list[tuple[bool, int]] = field(default_factory=list)  # Whether to the host, and how much.


class LoadedPipeline:
    """It lasts as long as its pipeline. `install` is called, with no window running, whenever the layout changes."""

    plan: Plan
    layout: RuntimePlan
    crew: SessionSet  # For a lane among others.
    solo: SessionSet  # For a window that has all the cores.
    workspaces: Mapping[BackendKey, Workspace]

    def __init__(self, explain: Callable[[LoadedPipeline, str, int, Mapping[str, object]], BudgetError]) -> None:
        self.explain = explain
        self.stats = Stats()
        self.lock = threading.Lock()
        self.is_closed = False
        self.running = 0
        self.window = 1
        self.is_quick = False  # Quick enough to run on the caller's thread, where Ctrl-C cannot interrupt an engine.
        self.cores: frozenset[int] = frozenset()  # With any, it never runs on the caller's thread.
        self.reads_ahead = False
        self.lonely_windows = 0
        self.learned_work: dict[tuple[str, int], int] = {}  # By model and size bucket, where the estimate fell short.
        self.accepted: set[tuple[object, ...]] = set()  # Input types that a model is known to take.
        self.observer: Observer | None = None
        self._windows = 0

    def unloaded(self, model: str) -> None:
        if self.plan.graph.models[model].is_lowered:
            return
        self.stats.unloads[model] += 1
        if self.observer:
            self.observer("unload", model, perf_counter(), perf_counter())

    def install(
        self,
        plan: Plan,
        layout: RuntimePlan,
        workspaces: Mapping[BackendKey, Workspace],
        weights_for: Callable[[str, Segment, int], Weights],
    ) -> None:
        self.plan, self.layout, self.workspaces = plan, layout, workspaces
        self.lanes = min(layout.lanes, plan.threads)
        graph = plan.graph
        blocks: list[Sequence[Step]] = [graph.steps, *(s.steps for s in walk(graph.steps) if isinstance(s, Loop))]
        self.phases: dict[int, tuple[Phase, ...]] = {id(steps): tuple(phases(steps)) for steps in blocks}
        uses = [(need.step, need.model, need.segment) for need in plan.needs if need.model and need.segment]
        self.positions: dict[int, int] = {}  # Of each infer step's first segment, in the cycle.
        for position, (step, _, _) in enumerate(uses):
            self.positions.setdefault(id(step), position)

        def crew(threads: int) -> SessionSet:
            weights = {
                model: [weights_for(model, segment, threads) for segment in facts.segments]
                for model, facts in plan.priced.facts.items()
            }
            staying = {
                place: frozenset(
                    each for model in weights if graph.placements[model].place == place for each in weights[model]
                )
                for place in layout.resident
            }
            return SessionSet(
                weights, staying, Cycle([weights_for(model, segment, threads) for _, model, segment in uses])
            )

        self.crew = crew(plan.threads // self.lanes)
        self.solo = crew(plan.threads) if layout.has_solo else self.crew
        batch = max((use.spec.batch or 1 for use in graph.models.values()), default=1)
        self.window = min(plan.pace.window, batch)
        self._windows = 0

    @property
    def has_opened(self) -> bool:
        return self._windows > 0

    def goes_solo(self, *, is_bulk: bool, has_company: bool) -> bool:
        """Opening the other set of sessions takes time, so after company a pipeline must be alone for a while."""
        if has_company:
            self.lonely_windows = -_LONELY_WINDOWS
            return False
        self.lonely_windows += 1
        return self.lonely_windows > (_LONELY_WINDOWS if is_bulk else 0)

    def record(self, tally: Tally, rows: int, seconds: float) -> None:
        with self.lock:
            stats = self.stats
            for name, spent in tally.seconds.items():
                stats.seconds[name] = stats.seconds.get(name, 0.0) + spent
            for to_host, nbytes in tally.copied:
                stats.copies += 1
                stats.bytes_to_host += nbytes * to_host
                stats.bytes_to_device += nbytes * (not to_host)
            self.is_quick = seconds < _QUICK_SECONDS and not self.cores
            self._windows += 1
            if not tally.loads:
                return
            stats.loads.update(tally.loads)
            stats.load_seconds += tally.load_seconds
            if self._windows > self.lanes:  # The first windows also open the sessions.
                self.reads_ahead |= tally.load_bytes < tally.load_seconds * _SLOW_BYTES_PER_SECOND
                if rows >= self.window and (seconds < _SHORT_SECONDS or tally.load_seconds > _LOAD_SHARE * seconds):
                    self.window = min(self.plan.pace.window, 2 * self.window)
