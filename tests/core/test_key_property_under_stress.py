"""Whatever the items' sizes, the engines' appetite and the callers do, every item ends and the budget holds."""

from concurrent import futures
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.strict_engine import BOOKS, WIDTH, MiB, strict_model
from tightrope import BudgetError, Pipeline, PipelineError, Runtime

pytestmark = pytest.mark.slow

PATIENCE = 60

models = st.lists(
    st.fixed_dictionaries(
        {
            "weights": st.lists(st.integers(1, 20), min_size=1, max_size=3),
            "work": st.integers(1, 3),
            "greed": st.sampled_from([1, 1, 1.5, 6]),
            "batch": st.sampled_from([None, None, 3]),
            "device": st.sampled_from(["cpu", "cpu", "toy"]),
        }
    ),
    min_size=1,
    max_size=2,
)
callers = st.lists(
    st.tuples(
        st.sampled_from(["run", "map", "generator", "abandon", "cancel", "stream", "come and go", "close"]),
        st.lists(st.sampled_from([1, 1, 2, 5, 12, 60]), min_size=1, max_size=6),
    ),
    min_size=1,
    max_size=6,
)


def rows(count):
    return np.zeros((count, WIDTH), np.float32)


def appended(past, x):
    return np.concatenate([past, x])


def spec_of(models, *, has_state=False):
    declared = {f"m{index}": strict_model(free=True, **model) for index, model in enumerate(models)}
    spec = {"inputs": {"x": "tensor"}, "models": declared}
    nodes = {name: {"op": "infer", "model": name} for name in declared}
    if has_state:
        spec["state"] = {"past": {"shape": ["0..1000", WIDTH], "next": "all"}}
        nodes = {"all": {"op": "python", "call": appended, "in": ["past", "x"], "memory": "6MiB"}} | nodes
    return spec | {"nodes": nodes, "outputs": {"y": list(declared)[-1]}}


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except BudgetError as error:
        return error


class Callers:
    """Each method is one thread's use of the runtime. It gives pairs of an outcome and the rows that it should have."""

    def __init__(self, runtime, models, threads):
        self.load = lambda **options: Pipeline(spec_of(models, **options), runtime=runtime, threads=threads)
        self.plain, self.stateful = self.load(), self.load(has_state=True)

    def run(self, counts):
        return [(outcome_of(self.plain.run, rows(count)), count) for count in counts]

    def map(self, counts):
        return zip(list(self.plain.map(list(map(rows, counts)), errors="return")), counts, strict=True)

    def generator(self, counts):
        return zip(list(self.plain.map(map(rows, counts), errors="return")), counts, strict=True)

    def abandon(self, counts):
        results = self.plain.map(list(map(rows, counts)), errors="return")
        first = next(results)
        results.close()
        return [(first, counts[0])]

    def cancel(self, counts):
        waiting = [(self.plain.submit(rows(count)), count) for count in counts]
        for future, _ in waiting[::2]:
            future.cancel()
        assert not futures.wait([future for future, _ in waiting], PATIENCE).not_done
        return [(outcome_of(future.result), count) for future, count in waiting[1::2]]

    def stream(self, counts):
        pairs, total = [], 0
        with self.stateful.stream() as stream:
            for outcome, count in zip(stream.map(list(map(rows, counts)), errors="return"), counts, strict=True):
                total += 0 if isinstance(outcome, BudgetError) else count
                pairs.append((outcome, total))
        return pairs

    def come_and_go(self, counts):
        with suppress(BudgetError), self.load() as pipeline:
            return [(outcome_of(pipeline.run, rows(count)), count) for count in counts]
        return []

    def close(self, counts):
        with suppress(BudgetError):
            with self.load() as pipeline:
                waiting = [(pipeline.submit(rows(count)), count) for count in counts]
            assert not futures.wait([future for future, _ in waiting], PATIENCE).not_done
            with suppress(PipelineError):
                return [(outcome_of(future.result), count) for future, count in waiting if not future.cancelled()]
        return []


@settings(max_examples=80, phases=[Phase.generate])
@given(models, callers, st.sampled_from([2, 10, 60, 2000]), st.sampled_from([1, 2, 3, 16]))
def test_every_item_is_right_or_refused_inside_the_budget(models, uses, more, threads):
    with Runtime() as runtime:
        loaded = Callers(runtime, models, threads)
        smallest, _ = runtime.smallest_budgets(may_prepare=True)
        del loaded
    memory = {place: nbytes + more * MiB for place, nbytes in smallest.items()}
    BOOKS.reset()
    BOOKS.delay = 0.0002
    with Runtime(memory) as runtime, futures.ThreadPoolExecutor(len(uses)) as pool:
        callers = Callers(runtime, models, threads)
        running = [pool.submit(getattr(callers, use.replace(" ", "_")), counts) for use, counts in uses]
        pairs = [pair for caller in running for pair in caller.result(PATIENCE)]
        booked = callers.plain.stats().peak_bytes
    added = sum(len(model["weights"]) for model in models)
    for outcome, count in pairs:
        if isinstance(outcome, BudgetError):
            assert more < 2000 or count > 60
            assert outcome.smallest_bytes > memory[outcome.place]
        else:
            np.testing.assert_array_equal(outcome["y"], rows(count) + added)
    assert BOOKS.faults == []
    for place, budget in memory.items():
        assert BOOKS.peak[place] <= booked[place] <= budget
    assert runtime.manager.pools["host"].queued == 0
