"""The verifier must catch a planner that is wrong."""

from dataclasses import replace

import pytest

from support.strict_engine import MiB, strict_model
from tightrope import Pipeline
from tightrope.pipeline import view_of
from tightrope.runtime.planning.verify import UnsoundPlan, verify


@pytest.fixture(scope="module")
def layout():
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"a": strict_model([20, 20]), "b": strict_model([20], device="toy")},
        "nodes": {"a": {"op": "infer", "model": "a"}, "b": {"op": "infer", "model": "b"}, "c": {"op": "softmax"}},
    }
    with Pipeline(spec, memory="40MiB") as pipeline:
        return view_of(pipeline).runtime_plan


def with_plan(layout, **changes):
    return replace(layout, plans=(replace(layout.plans[0], **changes),))


def with_graph(layout, **changes):
    plan = layout.plans[0]
    return with_plan(layout, graph=replace(plan.graph, **changes))


def with_fixed(layout, **parts):
    return replace(layout, fixed={**layout.fixed, "host": {**layout.fixed["host"], **parts}})


def with_steps(layout, change):
    return with_graph(layout, steps=tuple(change(layout.plans[0].graph.steps)))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda it: with_plan(it, claims={**it.plans[0].claims, "host": 19 * MiB}), "its window claims"),
        (lambda it: replace(it, resident=it.resident | {"host"}), "which has"),
        (lambda it: replace(it, work=dict.fromkeys(it.work, 1)), "work memory"),
        (lambda it: replace(it, fixed={place: {} for place in it.fixed}), "its fixed costs are"),
        (lambda it: with_fixed(it, floor=0), "its fixed costs are"),
        (lambda it: with_fixed(it, **{"work memory": 0}), "its fixed costs are"),
        (lambda it: with_fixed(it, sessions=1 << 40), "its fixed costs are"),
        (lambda it: with_steps(it, reversed), "not alive"),
        (lambda it: with_steps(it, lambda steps: (replace(each, frees=()) for each in steps)), "never freed|claims"),
        (lambda it: with_steps(it, lambda steps: (replace(each, frees=each.writes) for each in steps)), "not alive"),
        (lambda it: with_graph(it, places={}), "is not on toy"),
    ],
)
def test_an_unsound_layout_is_refused(layout, spoil, complaint):
    verify(layout)
    with pytest.raises(UnsoundPlan, match=complaint):
        verify(spoil(layout))
