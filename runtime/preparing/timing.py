"""Times the ways in which a prepared model could run on the CPU, for the planner to choose between."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Model, WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller, example_inputs
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.child import ChildOutOfMemory
from tightrope.runtime.system.libraries import drop_library_pages
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFacts, Scaling, Timing
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_OF_ROUNDS = 2, 8, 0.5
# A quicker run is mostly Python's time, and timing a slower one would hold up the start.
_LEAST_SECONDS, _MOST_SECONDS = 0.002, 2.0
_CHILD_BYTES = 64 * MiB
_MOST_RUN_BYTES = 256 * MiB
_BUSY_CORES = 1.7  # If two lanes got less, other programs were in the way.
_TRIES = 3
_USUAL_GAIN = 1.15
_WORTHWHILE_GAIN = 1.05
_CALL_SECONDS = 100e-6  # What the executor spends on one run of one segment.

_Call = Callable[[Model, Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True, slots=True)
class Batching:
    """Any number of rows up to `most` may be joined, along axis 0 of these inputs."""

    most: int = 1
    joined: tuple[str, ...] = ()


class _Spent(NamedTuple):
    on_clock: float
    on_cores: float


def timing_of(backend: Backend, job: Job, facts: ModelFacts, batching: Batching, room: Callable[[], int]) -> Timing:
    """Give the model's timing from the cache, or from a child. It is empty if the child would not fit in `room`."""
    if job.file.data is not None or not facts.outputs:
        return Timing()
    job, facts = _as_probed(job, facts)
    if not _LEAST_SECONDS < facts.seconds < _MOST_SECONDS:
        return Timing()
    segments = facts.segments
    key = cache.key_of([segment.key for segment in segments], facts.probe_bytes, asdict(batching))
    memo = Memo("timings", key, job.file.label, Timing)
    if known := memo.read():
        return known
    sizes = facts.sizes_for({name: probe.type for name, probe in job.probes.items()})
    model_bytes = max(segment.weight_bytes + segment.fixed_bytes + segment.open_bytes for segment in segments)
    row_bytes = sizes.work_bytes + max(sizes.scratch_bytes) + 2 * max(sizes.carry_bytes)
    most_rows = min(room() - _CHILD_BYTES - model_bytes, _MOST_RUN_BYTES) // row_bytes
    if most_rows < 2:
        return Timing()
    try:
        return memo.compute(f"timing {job.file.label}", _time, type(backend), job, facts, batching, most_rows)
    except ChildOutOfMemory:
        return Timing()


def _as_probed(job: Job, facts: ModelFacts) -> tuple[Job, ModelFacts]:
    """Restate both for the inputs that really ran, since the planned ones may be too large, or refused."""
    if facts.probed is None or facts.growth is None:
        return job, facts
    types = {name: probe.type for name, probe in facts.probed.items()}
    probe_bytes = sum(kind.nbytes for kind in types.values())
    seconds = facts.seconds * probe_bytes / max(1, facts.probe_bytes)
    probed = replace(facts, work_bytes=facts.sizes_for(types).work_bytes, probe_bytes=probe_bytes, seconds=seconds)
    return replace(job, probes=facts.probed), probed


def _time(engine: type[Backend], job: Job, facts: ModelFacts, batching: Batching, most_rows: int) -> Timing:
    with closing(engine(job.settings.device)) as backend:
        backend.start()
        drop_library_pages()
        timer = _Timer(backend, job, facts, batching)
        try:
            return Timing(timer.scaling() if usable_cores() > 1 else None, timer.best_batch(most_rows))
        except (EngineError, WorkExceeded):
            return Timing()


class _Timer:
    def __init__(self, backend: Backend, job: Job, facts: ModelFacts, batching: Batching) -> None:
        self._backend = backend
        self._job = job
        self._facts = facts
        self._batching = batching
        self._rounds = min(max(int(_SECONDS_OF_ROUNDS / facts.seconds), _LEAST_ROUNDS), _MOST_ROUNDS)

    def scaling(self) -> Scaling | None:
        """A surprising result is tried again, and the best of each figure kept: disturbances only slow a run."""
        best = Scaling(0.0, 0.0)
        for _ in range(_TRIES):
            found = self._scaling_once()
            if found is None:
                return None
            best = Scaling(max(best.two_threads, found.two_threads), max(best.two_lanes, found.two_lanes))
            if _USUAL_GAIN < best.two_threads < _USUAL_GAIN * best.two_lanes:
                break
        return best

    def _scaling_once(self) -> Scaling | None:
        """Two cores stand for any number, so that the answer holds for any `threads`."""
        self._make_room(2)
        with ThreadPoolExecutor(2) as lanes:

            def in_both_lanes(model: Model, feed: Sequence[Array]) -> Sequence[Array]:
                first, _ = lanes.map(_run, (model, model), (feed, feed))
                return first

            alone, shared, apart = self._time_ways(1, [(1, _run), (2, _run), (1, in_both_lanes)])
        if apart.on_cores < _BUSY_CORES * apart.on_clock:
            return None
        return Scaling(alone.on_clock / shared.on_clock, 2 * alone.on_clock / apart.on_clock)

    def best_batch(self, most_rows: int) -> int | None:
        """Give the size at which doubling stops paying, if that is below the declared one and could be tried."""
        size = 1
        while size < self._batching.most:
            larger = min(2 * size, self._batching.most)
            if larger > most_rows:
                break
            self._make_room(larger)
            if self._seconds_for_a_row(size) < _WORTHWHILE_GAIN * self._seconds_for_a_row(larger):
                return size
            size = larger
        return None

    def _make_room(self, rows: int) -> None:
        self._backend.resize_work(rows * self._facts.work_bytes * 5 // 4)

    def _seconds_for_a_row(self, rows: int) -> float:
        (spent,) = self._time_ways(rows, [(1, _run)])
        return (spent.on_cores + _CALL_SECONDS * len(self._facts.segments)) / rows

    def _time_ways(self, rows: int, ways: Sequence[tuple[int, _Call]]) -> list[_Spent]:
        """Give, for each way, the sum of its best times over the segments. A way is a number of threads and a call."""
        job, segments = self._job, self._facts.segments
        values = example_inputs(job.probes)
        values |= {name: np.concatenate([values[name]] * rows) for name in self._batching.joined}
        unread = Counter(name for segment in segments for name in segment.inputs)
        totals = [_Spent(0.0, 0.0) for _ in ways]
        for segment in segments:
            feed = [values[name] for name in segment.inputs]
            for index, (threads, call) in enumerate(ways):
                with closing(self._backend.open(job.file, segment, job.settings, threads)) as model:
                    model.load()
                    best, outputs = self._best_round(call, model, feed)
                values.update(zip(segment.outputs, outputs, strict=True))
                totals[index] = _Spent(totals[index].on_clock + best.on_clock, totals[index].on_cores + best.on_cores)
            unread.subtract(segment.inputs)
            values = {name: value for name, value in values.items() if unread[name]}
        return totals

    def _best_round(self, call: _Call, model: Model, feed: Sequence[Array]) -> tuple[_Spent, Sequence[Array]]:
        rounds = []
        for _ in range(self._rounds):
            clock_before, cores_before = time.perf_counter(), time.process_time()
            outputs = call(model, feed)
            rounds.append(_Spent(time.perf_counter() - clock_before, time.process_time() - cores_before))
        return min(rounds), outputs


def _run(model: Model, feed: Sequence[Array]) -> Sequence[Array]:
    return model.run(feed, NoBudgetCaller())
