"""Times the ways in which a prepared model could run on the CPU, for the planner to choose between."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Model, WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller, example_inputs
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFacts, Scaling, Timing
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

_ROUNDS, _SECONDS_OF_ROUNDS = (2, 8), 0.5
_SECONDS = (0.002, 2.0)  # A quicker run is mostly Python's time, and timing a slower one would hold up the start.
_CHILD_BYTES = 64 * MiB
_MOST_RUN_BYTES = 256 * MiB
_BUSY_CORES = 1.7  # If two lanes got less, other programs were in the way.
_TRIES, _USUAL = 3, 1.15
_WORTHWHILE = 1.05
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
    """From the cache, or else from a child if that fits in `room`."""
    if job.file.data is not None or not (facts.outputs and _SECONDS[0] < facts.seconds < _SECONDS[1]):
        return Timing()
    key = cache.key_of([each.key for each in facts.segments], facts.probe_bytes, asdict(batching))
    memo = Memo("timings", key, job.file.label, Timing)
    if known := memo.read():
        return known
    segments = facts.segments
    held = _CHILD_BYTES + max(each.weight_bytes + each.fixed_bytes + each.open_bytes for each in segments)
    for_a_row = facts.work_bytes + max(each.scratch_bytes + 2 * each.carry_bytes for each in segments)
    if (most_rows := min(room() - held, _MOST_RUN_BYTES) // for_a_row) < 2:
        return Timing()
    return memo.compute(f"timing {job.file.label}", _time, type(backend), job, facts, batching, most_rows)


def _time(engine: type[Backend], job: Job, facts: ModelFacts, batching: Batching, most_rows: int) -> Timing:
    with closing(engine(job.settings.device)) as backend:
        timer = _Timer(backend, job, facts, batching)
        try:
            return Timing(timer.scaling() if usable_cores() > 1 else None, timer.best_batch(most_rows))
        except (EngineError, WorkExceeded):
            return Timing()


class _Timer:
    def __init__(self, backend: Backend, job: Job, facts: ModelFacts, batching: Batching) -> None:
        self._backend, self._job, self._facts, self._batching = backend, job, facts, batching
        self._rounds = min(max(int(_SECONDS_OF_ROUNDS / facts.seconds), _ROUNDS[0]), _ROUNDS[1])

    def scaling(self) -> Scaling | None:
        """A surprising result is tried again, and the best of each figure kept: disturbances only slow a run."""
        found: list[Scaling] = []
        for _ in range(_TRIES):
            if (scaling := self._scaling_once()) is None:
                return None
            found.append(scaling)
            best = Scaling(max(each.two_threads for each in found), max(each.two_lanes for each in found))
            if _USUAL < best.two_threads < _USUAL * best.two_lanes:
                break
        return best

    def _scaling_once(self) -> Scaling | None:
        """Two cores stand for any number, so that the answer holds for any `threads`."""
        self._make_room(2)
        with ThreadPoolExecutor(2) as lanes:

            def in_both_lanes(model: Model, feed: Sequence[Array]) -> Sequence[Array]:
                first, _ = lanes.map(_run, [model] * 2, [feed] * 2)
                return first

            alone, shared, apart = self._through(1, [(1, _run), (2, _run), (1, in_both_lanes)])
        if apart.on_cores < _BUSY_CORES * apart.on_clock:
            return None
        return Scaling(alone.on_clock / shared.on_clock, 2 * alone.on_clock / apart.on_clock)

    def best_batch(self, most_rows: int) -> int | None:
        """The size at which doubling stops paying, if that is below the declared one and could be tried."""
        size = 1
        while size < (larger := min(2 * size, self._batching.most)) <= most_rows:
            self._make_room(larger)
            if self._seconds_for_a_row(size) < _WORTHWHILE * self._seconds_for_a_row(larger):
                return size
            size = larger
        return None

    def _make_room(self, rows: int) -> None:
        self._backend.resize_work(rows * self._facts.work_bytes * 5 // 4)

    def _seconds_for_a_row(self, rows: int) -> float:
        (spent,) = self._through(rows, [(1, _run)])
        return (spent.on_cores + _CALL_SECONDS * len(self._facts.segments)) / rows

    def _through(self, rows: int, ways: Sequence[tuple[int, _Call]]) -> list[_Spent]:
        """Each way is a number of threads and how to call. Gives the sum of its best times for the segments."""
        job, segments = self._job, self._facts.segments
        values = example_inputs(job.probes)
        values |= {name: np.concatenate([values[name]] * rows) for name in self._batching.joined}
        unread = Counter(name for segment in segments for name in segment.inputs)
        bests: Mapping[int, list[_Spent]] = defaultdict(list)
        for segment in segments:
            feed = [values[name] for name in segment.inputs]
            for way, (threads, call) in enumerate(ways):
                with closing(self._backend.open(job.file, segment, job.settings, threads)) as model:
                    model.load()
                    spent = []
                    for _ in range(self._rounds):
                        started = time.perf_counter(), time.process_time()
                        values |= zip(segment.outputs, call(model, feed), strict=True)
                        spent.append(_Spent(time.perf_counter() - started[0], time.process_time() - started[1]))
                bests[way].append(min(spent))
            unread.subtract(segment.inputs)
            values = {name: value for name, value in values.items() if unread[name]}
        return [_Spent(*map(sum, zip(*each, strict=True))) for each in bests.values()]


def _run(model: Model, feed: Sequence[Array]) -> Sequence[Array]:
    return model.run(feed, NoBudgetCaller())
