"""`outputs=` gives any value, and runs only what that needs."""

import numpy as np
import pytest

from support import graphs
from support.data import ROOT
from support.strict_engine import WIDTH, strict_model
from tightrope import InputError, Pipeline

ONES = np.ones((1, WIDTH), np.float32)


def three_models(device="cpu"):
    return {
        "inputs": {"x": "tensor"},
        "models": {name: strict_model([4], add=add, device=device) for name, add in (("a", 1), ("b", 2), ("c", 4))},
        "nodes": {
            "first": {"op": "infer", "model": "a"},
            "second": {"op": "infer", "model": "b"},
            "apart": {"op": "infer", "model": "c", "in": "x"},
        },
        "outputs": {"deep": "second", "side": "apart"},
    }


@pytest.mark.parametrize("device", ["cpu", "toy"])
@pytest.mark.parametrize(
    ("outputs", "values", "models"),
    [
        (["side"], [5], "c"),
        (["first"], [2], "a"),
        (["deep", "first.0.0"], [4, 2], "ab"),
        (["x"], [1], ""),
    ],
)
def test_only_the_models_that_are_needed_are_loaded(device, outputs, values, models):
    with Pipeline(three_models(device)) as pipeline:
        result = pipeline.run(ONES, outputs=outputs)
        assert list(result) == outputs
        assert [np.ravel(value)[0] for value in result.values()] == values
        assert set(pipeline.stats().loads) == set(models)
        assert list(pipeline.run(ONES)) == ["deep", "side"]


def test_items_in_one_window_may_want_different_values():
    wanted = {"side": 5, "first": 2, "deep": 4}
    with Pipeline(three_models(), threads=1) as pipeline:
        futures = [(name, pipeline.submit(ONES, outputs=[name])) for name in [*wanted] * 10]
        assert all(future.result(60).to_dict() == {name: [[wanted[name]] * WIDTH]} for name, future in futures)


def test_a_value_inside_fused_ops_is_given_too():
    nodes = {"rgb": {"op": "decode"}, "small": {"op": "resize", "size": 32}, "pixels": {"op": "normalize"}}
    photo = ROOT / "samples/coffee.jpg"
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes}) as pipeline:
        assert " + " in str(pipeline.plan())
        chosen = pipeline.run(photo, outputs=["rgb", "small", "pixels"])
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes, "outputs": list(nodes)}) as pipeline:
        assert all(np.array_equal(chosen[name], value) for name, value in pipeline.run(photo).items())


def test_a_models_outputs_come_by_name_or_together():
    nodes = [graphs.node("Neg", ["x"], ["out.negative"]), graphs.node("Abs", ["x"], ["size"])]
    spec = graphs.one_model(graphs.model(nodes, {"x": [1]}, {"out.negative": [1], "size": [1]}))
    with Pipeline(spec | {"outputs": {"size": "y.size"}}) as pipeline:
        result = pipeline.run([3.0], outputs=["y.out.negative", "y"]).to_dict()
    assert result == {"y.out.negative": [-3], "y": {"out.negative": [-3], "size": [3]}}


def test_state_moves_on_whatever_is_asked_for():
    spec = {
        "inputs": {"x": "tensor"},
        "state": {"total": {"shape": [1], "next": "added"}},
        "nodes": {"added": {"op": "python", "call": lambda total: total + 1, "in": "total"}},
    }
    with Pipeline(spec) as pipeline:
        pipeline.run([0], outputs=["x"])
        assert pipeline.run([0], outputs=["total"]).total.tolist() == [1]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["secnd"], "did you mean 'second'"), (["first.label"], "has no 'label'"), ([], "a list"), ("deep", "a list")],
)
def test_a_bad_reference_is_refused_before_anything_runs(outputs, message):
    with Pipeline(three_models()) as pipeline:
        with pytest.raises(InputError, match=message):
            pipeline.submit(ONES, outputs=outputs)
        assert not pipeline.stats().items
