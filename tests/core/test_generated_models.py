"""Generated ONNX graphs at generated budgets: no wrong answer, and no real peak over the budget."""

import random

import numpy as np
import pytest
from onnx import TensorProto

from support.command import lines_of, named_budget, tightrope, written
from support.graphs import model, node, one_model, plain, saved
from support.memory import MiB

pytestmark = pytest.mark.slow

KINDS = ["layer", "residual", "branches", "shared", "tied", "subgraph", "constant", "skip"]


def generated(seed):
    choose, values = random.Random(seed), np.random.default_rng(seed)
    width = choose.choice([800, 1100, 1700])
    nodes, weights, earlier = [], {"zero": np.float32(0)}, ["x"]

    def add(op, *inputs, into=nodes, **attributes):
        into.append(node(op, inputs, [f"t{len(nodes)}_{len(into)}_{id(into)}"], **attributes))
        return into[-1].output[0]

    def matrix():
        return values.standard_normal((width, width), np.float32) / np.float32(width**0.5)

    def fresh():
        weights[name := f"w{len(weights)}"] = matrix()
        return name

    def branch(x, weight):
        inner = []
        result = add("Tanh", add("MatMul", x, weight, into=inner), into=inner)
        return model(inner, {}, {result: None}).graph

    first = fresh()
    for kind in choose.sample(KINDS, len(KINDS)):
        x = earlier[-1]
        if kind == "residual":
            x = add("Add", x, add("MatMul", x, fresh()))
        elif kind == "branches":
            x = add("Mul", add("MatMul", x, fresh()), add("Sigmoid", add("MatMul", x, fresh())))
        elif kind == "subgraph":
            positive = add("Greater", add("ReduceMax", add("Sin", x), keepdims=0), "zero")
            x = add("If", positive, then_branch=branch(x, fresh()), else_branch=branch(x, first))
        elif kind == "constant":
            value = model([], {}, {}, {"value": matrix()}).graph.initializer[0]
            x = add("MatMul", x, add("Constant", value=value))
        elif kind == "skip":
            x = add("Sub", x, choose.choice(earlier))
        else:
            x = add("MatMul", x, add("Transpose", first) if kind == "tied" else first if kind == "shared" else fresh())
        earlier.append(add("Tanh", x))
    nodes.append(node("ReduceMean", [earlier[-1]], ["y"], axes=[0]))
    nodes.append(node("ArgMax", [earlier[3]], ["early"], axis=1))
    rows = choose.choice([1, "rows"])
    outputs = {"y": [1, width], "early": (TensorProto.INT64, [rows, 1])}
    counts = [1 if rows == 1 else choose.choice([1, 7, 60]) for _ in range(8)]
    inputs = [values.standard_normal((count, width), np.float32) for count in counts]
    return model(nodes, {"x": [rows, width]}, outputs, weights), inputs, choose.choice([5, 15, 40, 90]) * MiB


@pytest.mark.parametrize("seed", range(6))
def test_generated_model(seed, tmp_path):
    proto, inputs, more = generated(seed)
    shapes = {"x": ["1..60", inputs[0].shape[1]]} if seed % 2 == 0 else {}
    pipeline = written(one_model(saved(proto, tmp_path / "m.onnx"), shapes=shapes), tmp_path / "p.yaml")
    for index, each in enumerate(inputs):
        np.save(tmp_path / f"{index}.npy", each)
    run = ["run", pipeline, *sorted(tmp_path.glob("*.npy")), "--json", "--memory"]
    refused = tightrope(*run, "1MiB", cache=tmp_path / "cache")
    assert (refused.status, refused.stdout) == (2, "")
    wanted = [plain(tmp_path / "m.onnx", {"x": each}) for each in inputs]
    smallest = named_budget(refused.stderr)
    for budget in (smallest, smallest + more):
        done = tightrope(*run, budget, cache=tmp_path / "cache")
        assert done.peak_together <= budget
        assert done.peak > 0.75 * smallest
        for line, outputs in zip(lines_of(done), wanted, strict=True):
            if "error" in line:  # Only an item larger than any that the pipeline declares may be refused.
                assert not shapes and len(outputs["early"]) > 1 and named_budget(line["error"]) > budget
                continue
            np.testing.assert_allclose(line["outputs"]["y"]["y"], outputs["y"], atol=1e-4)
            assert line["outputs"]["y"]["early"] == outputs["early"].tolist()
