"""For any graph, skips, fan-outs and interleaving: the plan's peak holds, and the budget changes no answer."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.strict_engine import BOOKS, WIDTH, MiB, strict_model
from tightrope import BudgetError, InputError, Pipeline, Runtime

TENSOR = {"shape": [1, WIDTH], "dtype": "float32"}
FAILS = object()


def tensor(number):
    return np.full((1, WIDTH), number, np.float32)


def number_in(array):
    return None if array is None else float(array[0, 0])


def is_even(x):
    return number_in(x) % 2 == 0


def fussy(x):
    if number_in(x) % 7 == 0:
        raise ValueError("a multiple of 7")
    return x


def several(x):
    return [number_in(x) + each for each in range(int(number_in(x)) % 4)]


def total(items):
    return tensor(sum(number_in(each) for each in items if each is not None))


models = st.lists(
    st.fixed_dictionaries(
        {
            "weights": st.lists(st.integers(1, 30), min_size=1, max_size=4),
            "work": st.integers(1, 8),
            "add": st.integers(1, 3),
            "device": st.sampled_from(["cpu", "cpu", "toy"]),
        }
    ),
    min_size=1,
    max_size=3,
)


def blocks(depth):
    """Each node is (kind, which earlier value it reads, which model, how it is skipped, its body)."""
    kinds = ["infer", "infer", "infer", "fussy"] + ["loop"] * bool(depth)
    body = blocks(depth - 1) if depth else st.none()
    node = st.tuples(
        st.sampled_from(kinds), st.integers(0, 9), st.integers(0, 2), st.sampled_from(["", "", "when", "else"]), body
    )
    return st.lists(node, min_size=1, max_size=4 if depth == 2 else 2)


def written(block, visible, model_count, numbers):
    nodes, visible = {}, list(visible)
    for kind, source, model, skip, body in block:
        name, read = f"n{next(numbers)}", visible[source % len(visible)]
        node = {"op": "infer", "model": f"m{model % model_count}", "in": read}
        if kind == "fussy":
            node = {"op": "python", "call": fussy, "in": read, "returns": TENSOR}
        elif kind == "loop":
            first = {f"{name}x": {"op": "python", "call": tensor, "in": f"{name}e", "returns": TENSOR}}
            inner, _ = written(body, [*visible, f"{name}x"], model_count, numbers)
            nodes[f"{name}s"] = {"op": "python", "call": several, "in": read}
            nodes[f"{name}l"] = {"for_each": f"{name}s", "as": f"{name}e", "nodes": first | inner}
            node = {"op": "python", "call": total, "in": f"{name}l", "returns": TENSOR}
        if skip:
            nodes[f"{name}c"] = {"op": "python", "call": is_even, "in": read}
            node |= {"when": f"{name}c"} | ({"else": visible[0]} if skip == "else" else {})
        nodes[name] = node
        visible.append(name)
    return nodes, visible


def by_hand(block, visible, models):
    """The same graph on plain numbers, with nothing of Tightrope's."""
    visible = list(visible)
    for kind, source, model, skip, body in block:
        value = read = visible[source % len(visible)]
        if kind == "loop" and read is not None:
            lasts = [by_hand(body, [*visible, each], models)[-1] for each in several(tensor(read))]
            value = sum(each for each in lasts if each is not None)
        if skip and (read is None or read % 2):
            value = visible[0] if skip == "else" else None
        elif kind == "infer" and read is not None:
            chosen = models[model % len(models)]
            value = read + chosen["add"] * len(chosen["weights"])
        elif kind == "fussy" and read is not None and read % 7 == 0:
            raise ValueError
        visible.append(value)
    return visible


def spec_of(block, models):
    nodes, visible = written(block, ["x"], len(models), itertools.count())
    declared = {f"m{index}": strict_model(**each) for index, each in enumerate(models)}
    return {"inputs": {"x": {"type": "tensor", **TENSOR}}, "models": declared, "nodes": nodes, "outputs": visible[1:]}


def expected(block, models, number):
    try:
        return by_hand(block, [number], models)[1:]
    except ValueError:
        return FAILS


def answers(pipeline, numbers):
    results = pipeline.map([tensor(each) for each in numbers], errors="return")
    return [
        FAILS
        if isinstance(result, InputError) and "multiple of 7" in str(result)
        else [*map(number_in, result.values())]
        for result in results
    ]


@settings(max_examples=120, phases=[Phase.generate])
@given(
    models,
    st.lists(blocks(2), min_size=1, max_size=2),
    st.lists(st.integers(0, 40), min_size=1, max_size=12),
    st.sampled_from([0, 0, 3, 20, 60, 200]),
    st.sampled_from([0, 0, 3, 20, 200]),
    st.integers(1, 4),
)
def test_peak_and_answers(models, graphs, numbers, more_host, more_toy, threads):
    specs = [spec_of(block, models) for block in graphs]
    with Runtime() as runtime:
        pipelines = [Pipeline(spec, runtime=runtime, threads=threads) for spec in specs]
        smallest = runtime.smallest_budgets(may_prepare=True)[0]
    memory = {place: nbytes + (more_host if place == "host" else more_toy) * MiB for place, nbytes in smallest.items()}
    BOOKS.reset()
    BOOKS.delay = 0.0002
    with Runtime(memory) as runtime, ThreadPoolExecutor(2) as callers:
        pipelines = [Pipeline(spec, runtime=runtime, threads=threads) for spec in specs]
        while_adding = pipelines[-1].stats().peak_bytes  # Under the first pipeline's own plan, which may take more.
        got = list(callers.map(answers, pipelines, [numbers] * 2))
        plan, booked = pipelines[-1].plan(), pipelines[-1].stats().peak_bytes
    assert got == [[expected(block, models, each) for each in numbers] for block in graphs]
    assert BOOKS.faults == []
    for place, budget in memory.items():
        assert BOOKS.peak[place] + plan.fixed_bytes[place]["floor"] <= booked[place]
        assert booked[place] <= max(plan.peak_bytes[place], while_adding[place]) <= budget
        assert BOOKS.now[place] == 0


def chain(*order, **declared):
    nodes = {f"{name}{index}": {"op": "infer", "model": name} for index, name in enumerate(order)}
    return {"inputs": {"x": "tensor"}, "models": declared, "nodes": nodes}


def test_opposite_orders_with_room_for_one():
    both = {"a": strict_model([50], add=1), "b": strict_model([50], add=10)}
    BOOKS.reset()
    with ExitStack() as stack:
        runtime, callers = stack.enter_context(Runtime("80MiB")), stack.enter_context(ThreadPoolExecutor(2))
        pipelines = [Pipeline(chain(*order, **both), runtime=runtime) for order in ("ab", "ba")]
        got = list(callers.map(answers, pipelines, [range(30)] * 2))
    assert got == [[[each + 11] for each in range(30)]] * 2
    assert BOOKS.faults == []
    assert BOOKS.peak["host"] < 60 * MiB


def test_eviction_keeps_part_of_a_cycle():
    """Least-recently-used would load all eight segments every time round."""
    BOOKS.reset()
    with Pipeline(chain("a", a=strict_model([10] * 8)), memory="70MiB", threads=1) as pipeline:
        for _ in range(10):
            pipeline.run(tensor(0))
    assert 8 < BOOKS.loads.total() < 8 + 9 * 4


def test_with_no_budget_nothing_is_unloaded():
    with Pipeline(chain("a", "b", "a", a=strict_model([50, 50]), b=strict_model([70]))) as pipeline:
        pipeline.run(tensor(0))
        assert answers(pipeline, range(20)) == [[each + 5] for each in range(20)]
        assert (pipeline.stats().loads, pipeline.stats().unloads) == ({"a": 1, "b": 1}, {})
        assert not any(step.unloads for step in pipeline.plan().steps)


def test_pipelines_on_a_runtime_share_a_model():
    BOOKS.reset()
    with Runtime("90MiB") as runtime:
        pipelines = [Pipeline(chain("a", a=strict_model([60])), runtime=runtime, threads=1) for _ in range(2)]
        for pipeline in pipelines * 3:
            pipeline.run(tensor(0))
        pipelines[0].close()
        assert number_in(pipelines[1].run(tensor(0))["a0"]) == 1
        assert BOOKS.loads.total() == 1
        runtime.trim()
        assert BOOKS.now["host"] < 10 * MiB


def test_a_refused_pipeline_leaves_the_runtime_working():
    with Runtime("40MiB") as runtime:
        small = Pipeline(chain("a", a=strict_model([5])), runtime=runtime)
        with pytest.raises(BudgetError) as refusal:
            Pipeline(chain("a", a=strict_model([100])), runtime=runtime)
        assert 100 * MiB < refusal.value.smallest_bytes < 120 * MiB
        assert answers(small, [1]) == [[2]]
