"""`repeat` blocks: their values, their faults, and how their turns share a lane and a budget."""

import concurrent.futures
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.strict_engine import BOOKS, WIDTH, MiB, strict_model
from tightrope import InputError, Op, Pipeline, PipelineError, Runtime

TENSOR = {"shape": [1, WIDTH], "dtype": "float32"}
PATIENCE = 60


def python(call, wiring=None, **keys):
    return {"op": "python", "call": call, **({"in": wiring} if wiring else {}), **keys}


def tensor(number):
    return np.full((1, WIDTH), number, np.float32)


def doubling(**keys):
    nodes = {"doubled": python(lambda value: 2 * value)}
    block = {"repeat": 5, "carry": {"value": {"initial": "x", "next": "doubled"}}, "nodes": nodes, **keys}
    return {"inputs": {"x": "tensor"}, "nodes": {"y": block}}


def test_it_gives_the_last_turns_last_node():
    with Pipeline(doubling()) as pipeline:
        assert pipeline.run([3]).y.tolist() == [96]
        assert "5 turns" in str(pipeline.plan())


def test_until_is_tested_after_each_turn_and_for_each_item():
    outputs = {"turn": "step", "value": "doubled.0"}
    with Pipeline(doubling(until="doubled.0 > 10", outputs=outputs, **{"as": "step"})) as pipeline:
        results = [result.y.to_dict() for result in pipeline.map([[100], [3], [0]])]
    assert results == [{"turn": 0, "value": 200}, {"turn": 1, "value": 12}, {"turn": 4, "value": 0}]


def test_carried_values_change_together_and_a_skipped_one_stays():
    carry = {
        "a": {"initial": 0, "next": "b"},
        "b": {"initial": 1, "next": "total"},
        "early": {"initial": -1, "next": "seen"},
    }
    nodes = {"total": python(lambda a, b: a + b, ["a", "b"]), "seen": python(int, "turn", when="turn < 3")}
    block = {"repeat": 10, "carry": carry, "nodes": nodes, "outputs": ["total", "early"]}
    with Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": block}}) as pipeline:
        assert pipeline.run([0]).y.to_dict() == {"total": 89, "early": 2}


def test_a_carried_tensor_is_not_copied():
    made, seen = [], []

    class Step(Op):
        def run(self, value):
            seen.append(value.ctypes.data)
            made.append(value + 1)
            return made[-1]

    with Pipeline(doubling(nodes={"doubled": {"op": Step}})) as pipeline:
        pipeline.run([1.0])
    assert seen[1:] == [array.ctypes.data for array in made[:-1]]


def test_a_turn_that_fails_ends_its_item_alone():
    def fussy(value):
        if value[0] == 4:
            raise ValueError("four")
        return 2 * value

    with Pipeline(doubling(nodes={"doubled": python(fussy)})) as pipeline:
        failed, passed = pipeline.map([[1], [3]], errors="return")
    assert isinstance(failed, InputError)
    assert failed.node == "y/doubled"
    assert passed.y.tolist() == [96]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeat": 0}, "repeat"),
        ({"untill": "true"}, "did you mean 'until'"),
        ({"keep": "true"}, "a `repeat` block has no key 'keep'"),
        ({"until": "nothing > 1"}, "no input or node 'nothing'"),
        ({"carry": {"value": {"initial": "x", "next": "doubld"}}}, "did you mean 'doubled'"),
        ({"carry": {"value": {"initial": "doubled", "next": "doubled"}}}, "no input or node 'doubled'"),
        ({"carry": {"doubled": {"initial": "x", "next": "doubled"}}}, "taken by a carried value"),
        ({"carry": {"turn": {"initial": "x", "next": "doubled"}}}, "taken by the turn"),
        ({"nodes": {"doubled": {"op": "cast", "dtype": "int64"}}}, r"starts as float32 \[1\], but doubled gives int64"),
        ({"nodes": {}}, "needs `nodes`"),
    ],
)
def test_faults_are_named(keys, message):
    with pytest.raises(PipelineError, match=message):
        Pipeline(doubling(**keys) | {"inputs": {"x": {"type": "tensor", "dtype": "float32", "shape": [1]}}})


class Tile(Op):
    repeat: tuple[int, ...]

    def run(self, x):
        return np.tile(x, self.repeat)


def test_an_op_may_still_have_a_parameter_called_repeat():
    with Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": {"op": Tile, "repeat": [2]}}}) as pipeline:
        assert pipeline.run([7]).y.tolist() == [7, 7]


def endless(has_begun):
    """An item goes on for ever unless it is 0."""

    def step(value):
        has_begun.set()
        time.sleep(0.002)
        return value

    return doubling(repeat=10**9, until="x.0 == 0", nodes={"doubled": python(step)})


def test_a_long_item_takes_turns_with_others_on_one_lane():
    has_begun = threading.Event()
    with Pipeline(endless(has_begun), threads=1) as pipeline:
        long_ones = [pipeline.submit([1]) for _ in range(3)]
        assert has_begun.wait(PATIENCE)
        pipeline.submit([0]).result(PATIENCE)
        assert not any(future.done() for future in long_ones)
        assert all(future.cancel() for future in long_ones)
        pipeline.submit([0]).result(PATIENCE)


def test_pipelines_load_and_close_beside_a_long_item():
    has_begun = threading.Event()
    with Runtime("64MiB") as runtime:
        first = Pipeline(endless(has_begun), runtime=runtime, threads=1)
        long_ones = [first.submit([1]) for _ in range(2)]
        assert has_begun.wait(PATIENCE)
        second = Pipeline(doubling(), runtime=runtime, threads=1)
        assert second.submit([1]).result(PATIENCE).y.tolist() == [32]
        first.close()
        assert second.run([2]).y.tolist() == [64]
        assert runtime.manager.pools["host"].reserved < MiB
    concurrent.futures.wait(long_ones, PATIENCE)
    assert all(future.cancelled() for future in long_ones)


def test_an_item_keeps_its_lane_if_the_budget_has_no_room_for_what_it_carries():
    def step(value):
        time.sleep(0.01)
        return np.ones(20 * MiB, np.uint8)

    block = {"repeat": 12, "nodes": {"doubled": python(step, memory="20MiB")}, "outputs": {"turn": "turn"}}
    with Pipeline(doubling(**block), memory="64MiB", threads=1) as pipeline:
        futures = [pipeline.submit([1]) for _ in range(4)]
        assert [future.result(PATIENCE).y.turn for future in futures] == [11] * 4
        assert pipeline.stats().peak_bytes["host"] <= 64 * MiB


@pytest.mark.slow
@settings(max_examples=12)
@given(
    weights=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    device=st.sampled_from(["cpu", "toy"]),
    turns=st.integers(1, 4),
    is_in_a_loop=st.booleans(),
    spare=st.integers(2, 60),
    threads=st.integers(1, 2),
)
def test_the_plan_holds_for_models_in_a_repeat(weights, device, turns, is_in_a_loop, spare, threads):
    def slowly(value):
        time.sleep(0.02)  # So that items change places.
        return value

    nodes = {"waited": python(slowly, returns=TENSOR), "added": {"op": "infer", "model": "m"}}
    block = {"repeat": turns, "carry": {"value": {"initial": "first", "next": "added"}}, "nodes": nodes}
    if is_in_a_loop:
        block = {"for_each": "x", "nodes": {"inner": block}}
    spec = {
        "inputs": {"x": {"type": "tensor", **TENSOR}},
        "models": {"m": strict_model(weights, add=1, device=device), "before": strict_model([8], add=1)},
        "nodes": {"first": {"op": "infer", "model": "before"}, "y": block},
    }
    with Pipeline(spec) as roomy:
        memory = {place: least + spare * MiB for place, least in roomy.plan().smallest_bytes.items()}
    BOOKS.reset()
    with Pipeline(spec, memory=memory, threads=threads) as pipeline:
        futures = [pipeline.submit(tensor(number)) for number in range(4)]
        results = [np.ravel(future.result(PATIENCE).y)[0] for future in futures]
        assert results == [number + 1 + turns * len(weights) for number in range(4)]
        assert BOOKS.faults == []
        assert all(BOOKS.peak[place] <= peak for place, peak in pipeline.plan().peak_bytes.items())
