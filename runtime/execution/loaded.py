"""A pipeline as the executor runs it: its plan joined to sessions, and what it learns from its own windows."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from tightrope.runtime.execution.partial import followers_of
from tightrope.runtime.execution.stats import Stats
from tightrope.runtime.graph.caches import outputs_in_place
from tightrope.runtime.graph.plan import Plan, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Call, Graph, Infer, Loop, Repeat, Step
from tightrope.runtime.graph.walk import Phase, blocks, phases, with_body
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.memory.weights import Weights
from tightrope.runtime.planning.eviction import Cycle
from tightrope.runtime.planning.needs import last_reader_of_inputs
from tightrope.runtime.system.memory import major_faults
from tightrope.schemas.document import Document
from tightrope.schemas.facts import RunSizes
from tightrope.schemas.units import MiB

# It is told an event's kind (step, copy, load or unload), name, start and end, on the thread where it happened.
Observer = Callable[[str, str, float, float], None]

_LOAD_SHARE = 0.02  # Windows widen until loading takes no more of their time than this.
_SHORT_SECONDS = 0.8  # Swapping also costs page faults, which are not timed, so shorter windows widen anyway.
_SLOW_BYTES_PER_SECOND = 3e9  # Mapping pages that are in the page cache is several times faster.
_MOST_BYTES_A_FAULT = 32 * MiB  # What the kernel reads ahead for one fault is less than this.
_WINDOWS_BEFORE_SWITCHING = 3
_QUICK_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class SessionSet:
    """A session for every segment of a plan, all opened for the same number of threads."""

    weights: Mapping[str, Sequence[Weights]]  # By model.
    staying: Mapping[str, frozenset[Weights]]  # By place, for the places where they all stay loaded.
    cycle: Cycle[Weights]


@dataclass(frozen=True, slots=True)
class SegmentRoute:
    """What an infer step frees as it goes through its model's segments. It is worked out once for a plan."""

    position: int  # Of its first segment, in the cycle.
    done_with: tuple[tuple[str, ...], ...]  # For each segment, the tensors that no later one reads.
    inputs_end: int | None  # The segment after which the step's own inputs can go, if that is not the only one.
    in_place: tuple[Mapping[int, str], ...]  # For each segment, the outputs that go straight into a cache.


def _route(graph: Graph, step: Infer, position: int) -> SegmentRoute:
    segments = graph.facts[step.model].segments
    last_read = {name: index for index, segment in enumerate(segments) for name in segment.inputs}
    outputs = {*step.outputs, *(step.cache.present.values() if step.cache else ())}
    done_with = tuple(
        tuple(name for name in segment.inputs if last_read[name] == index and name not in outputs)
        for index, segment in enumerate(segments)
    )
    inputs_end = last_reader_of_inputs(graph, step) if len(segments) > 1 else None
    return SegmentRoute(position, done_with, inputs_end, outputs_in_place(graph, step))


def _runs_of_models(steps: Sequence[Step]) -> Iterator[Infer]:
    """Give the infer steps in order. A repeat's come twice, so that eviction sees that they are needed again first."""
    for step in steps:
        if isinstance(step, Infer):
            yield step
        elif outer := with_body(step):
            inner = list(_runs_of_models(outer.steps))
            yield from inner
            if isinstance(outer, Repeat):
                yield from {id(run): run for run in inner}.values()


@dataclass(frozen=True, slots=True)
class BoundPlan:
    """A plan with the sessions that carry it out. A window keeps the one that it started with."""

    plan: Plan
    whole: RuntimePlan
    lanes: int
    backends: tuple[BackendKey, ...]
    lane_sessions: SessionSet  # For a window that shares the cores with others.
    all_thread_sessions: SessionSet  # For a window that has them all. It may be the same set.
    phases: Mapping[int, tuple[Phase, ...]]  # By the id of each block of steps.
    routes: Mapping[int, SegmentRoute]  # By the id of each infer step.
    followers: Mapping[int, tuple[Call | Loop, ...]]  # By the slot of each value that grows towards a partial output.
    run_sizes: dict[tuple[object, ...], RunSizes] = field(default_factory=dict)  # By model and input types.
    learned_work: dict[tuple[str, int], int] = field(default_factory=dict)  # Where the estimate fell short.
    accepted: set[tuple[object, ...]] = field(default_factory=set)  # Input types that a model is known to take.

    @property
    def session_sets(self) -> tuple[SessionSet, SessionSet]:
        return self.lane_sessions, self.all_thread_sessions

    def planned_run(self, step: Infer) -> RunSizes:
        """Give the sizes of the step's run on the inputs that the plan was made for."""
        if (id(step),) not in self.run_sizes:
            inputs = self.plan.sizes.model_inputs[step.writes[0]]
            self.run_sizes[(id(step),)] = self.plan.graph.facts[step.model].sizes_for(inputs)
        return self.run_sizes[(id(step),)]

    def all_weights(self) -> set[Weights]:
        return {weights for sessions in self.session_sets for model in sessions.weights.values() for weights in model}


@dataclass(slots=True)
class Tally:
    """What one window did. It is added to the pipeline's statistics once, to keep locks off the hot path."""

    seconds: dict[str, float] = field(default_factory=dict)
    loads: list[str] = field(default_factory=list)
    load_seconds: float = 0.0
    load_bytes: int = 0
    copied: list[tuple[bool, int]] = field(default_factory=list)  # Whether to the host, and how much.


class LoadedPipeline:
    """One pipeline on a runtime, from loading until closing. It gets a new plan whenever another comes or goes."""

    bound: BoundPlan

    def __init__(self, document: Document) -> None:
        self.document = document
        self.observer: Observer | None = None
        self.is_closed = False
        self.running = 0  # Its windows that are under way.
        self.window_size = 1  # It widens up to the plan's, as far as swapping calls for.
        self.is_quick = False  # Quick enough to run on the caller's thread, where Ctrl-C cannot interrupt an engine.
        self.reads_ahead = False  # Its weights come from slow storage.
        self._major_faults = 0  # The count when the last window that loaded weights ended.
        self._stats = Stats()
        self._lock = threading.Lock()
        self._windows_run = 0
        self._windows_run_alone = 0

    @property
    def graph(self) -> Graph:
        return self.bound.plan.graph

    @property
    def has_opened(self) -> bool:
        """A window has ended under the present plan, so the sessions that it used are open."""
        return self._windows_run > 0

    def bind(self, plan: Plan, whole: RuntimePlan, memory: MemoryManager) -> None:
        """Take on a new plan, with sessions from `memory`."""
        graph, lanes = plan.graph, min(whole.lanes, plan.graph.threads)
        lane_sessions = all_thread_sessions = self._sessions(plan, whole, memory, graph.threads // lanes)
        if whole.has_all_thread_sessions:
            all_thread_sessions = self._sessions(plan, whole, memory, graph.threads)
        routes: dict[int, SegmentRoute] = {}
        position = 0
        for step in _runs_of_models(graph.steps):
            if id(step) not in routes:
                routes[id(step)] = _route(graph, step, position)
            position += len(graph.facts[step.model].segments)
        all_phases = {id(steps): tuple(phases(steps)) for steps in blocks(graph.steps)}
        backends = tuple(dict.fromkeys(placement.backend for placement in graph.placements.values()))
        self.bound = BoundPlan(
            plan, whole, lanes, backends, lane_sessions, all_thread_sessions, all_phases, routes, followers_of(graph)
        )
        self.window_size = min(plan.batch_sizes.window, max(map(graph.batch_limit, graph.facts), default=1))
        self._windows_run = 0

    def _sessions(self, plan: Plan, whole: RuntimePlan, memory: MemoryManager, threads: int) -> SessionSet:
        graph = plan.graph
        weights: dict[str, list[Weights]] = {}
        staying: dict[str, frozenset[Weights]] = dict.fromkeys(whole.resident, frozenset())
        for model, facts in graph.facts.items():
            on_unload = partial(self._note_unload, model, is_counted=not graph.models[model].is_lowered)
            weights[model] = [memory.weights_for(graph, model, part, threads, on_unload) for part in facts.segments]
            if (place := graph.placements[model].place) in staying:
                staying[place] |= frozenset(weights[model])
        uses = [used for step in _runs_of_models(graph.steps) for used in weights[step.model]]
        return SessionSet(weights, staying, Cycle(uses))

    def _note_unload(self, model: str, *, is_counted: bool) -> None:
        if not is_counted:
            return
        with self._lock:
            self._stats.unloads[model] += 1
        if self.observer:
            self.observer("unload", model, perf_counter(), perf_counter())

    def sessions_for_window(self, *, is_bulk: bool, is_alone: bool) -> SessionSet:
        """Choose the sessions for a window that is starting.

        Opening the other set takes time, so a pipeline that has shared the cores, or that expects more items, must run
        a few windows alone before it switches to all the threads.
        """
        if not is_alone:
            self._windows_run_alone = -_WINDOWS_BEFORE_SWITCHING
            return self.bound.lane_sessions
        self._windows_run_alone += 1
        if self._windows_run_alone > (_WINDOWS_BEFORE_SWITCHING if is_bulk else 0):
            return self.bound.all_thread_sessions
        return self.bound.lane_sessions

    def record(self, tally: Tally, items: int, seconds: float) -> None:
        """Add a finished window to the statistics, and adapt the next windows to how long its loading took."""
        with self._lock:
            stats = self._stats
            for name, spent in tally.seconds.items():
                stats.seconds[name] = stats.seconds.get(name, 0.0) + spent
            for to_host, nbytes in tally.copied:
                stats.copies += 1
                if to_host:
                    stats.bytes_to_host += nbytes
                else:
                    stats.bytes_to_device += nbytes
            self.is_quick = seconds < _QUICK_SECONDS and not self.graph.cores
            self._windows_run += 1
            if not tally.loads:
                return
            stats.loads.update(tally.loads)
            stats.load_seconds += tally.load_seconds
            faults_before, self._major_faults = self._major_faults, major_faults()
            if self._windows_run <= self.bound.lanes:  # The first windows also open the sessions.
                return
            # Mapped weights are read while they run, so for those only the faults tell of slow storage.
            is_from_storage = (self._major_faults - faults_before) * _MOST_BYTES_A_FAULT > tally.load_bytes
            self.reads_ahead |= is_from_storage or tally.load_bytes < tally.load_seconds * _SLOW_BYTES_PER_SECOND
            loading_matters = self.reads_ahead or seconds < _SHORT_SECONDS or tally.load_seconds > _LOAD_SHARE * seconds
            if loading_matters and items >= self.window_size:
                self.window_size = min(self.bound.plan.batch_sizes.window, 2 * self.window_size)

    def count_items(self, finished: int, failed: int) -> None:
        """Add to the counts of items. The caller holds the pool's lock."""
        self._stats.items += finished
        self._stats.failed += failed

    def count_dropped(self) -> None:
        """Count a frame of a live source that never ran."""
        with self._lock:
            self._stats.dropped += 1

    def stats(self) -> Stats:
        with self._lock:
            return copy.deepcopy(self._stats)
