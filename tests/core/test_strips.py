"""Strips as a user meets them: used only where the budget needs them, shown in the plan, and exact."""

import numpy as np
import pytest

from support.graphs import Net, model, node, one_model, plain, saved
from tightrope import BudgetError, InputError, Pipeline, TightropeError

pytestmark = pytest.mark.slow


def enlarger(sides):
    """Its maps have 32 channels, so on 640x640 each takes 50 MiB."""
    net = Net()
    x = net.conv(net.add("Relu", net.conv(net.add("Relu", net.conv("x", 1, 32)), 32, 32, (1, 1))), 32, 4)
    net.nodes.append(node("DepthToSpace", [x], ["y"], blocksize=2))
    return model(net.nodes, {"x": [1, 1, *sides]}, {"y": None}, net.weights)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_a_model_of_fixed_size_gets_strips_only_if_it_does_not_fit(tmp_path):
    proto, x = enlarger([640, 640]), noise(1, 1, 640, 640)
    spec = one_model(saved(proto, tmp_path / "m.onnx"))
    for memory, has_strips in (("1GiB", False), ("112MiB", True)):
        with Pipeline(spec, memory=memory) as pipeline:
            assert ("strips" in str(pipeline.plan())) == has_strips
            np.testing.assert_allclose(pipeline.run(x)["y"], plain(proto, {"x": x})["y"], atol=1e-5)
    with pytest.raises(BudgetError):
        Pipeline(one_model(tmp_path / "m.onnx", variant="whole"), memory="112MiB")


def test_items_of_any_size_go_through_one_set_of_strips(tmp_path):
    proto = enlarger(["height", "width"])
    items = [noise(1, 1, *sides) for sides in ((1, 1), (5, 700), (1001, 803), (64, 64), (3001, 97))]
    with Pipeline(one_model(saved(proto, tmp_path / "m.onnx")), memory="128MiB") as pipeline:
        for x, result in zip(items, pipeline.map(items), strict=True):
            np.testing.assert_allclose(result["y"], plain(proto, {"x": x})["y"], atol=1e-5)


def test_inputs_that_do_not_fit_each_other_are_refused_in_strips_too(tmp_path):
    net = Net()
    x = net.conv(net.add("Add", net.conv("x", 1, 32), net.conv("z", 1, 32)), 32, 1)
    net.nodes.append(node("Identity", [x], ["y"]))
    proto = model(net.nodes, {name: [1, 1, "height", "width"] for name in "xz"}, {"y": None}, net.weights)
    spec = one_model(saved(proto, tmp_path / "m.onnx")) | {"inputs": {"x": "tensor", "z": "tensor"}}
    spec["nodes"]["y"]["in"] = {"x": "x", "z": "z"}
    with Pipeline(spec, memory="160MiB") as pipeline:
        good = {"x": noise(1, 1, 900, 600), "z": noise(1, 1, 900, 600)}
        np.testing.assert_allclose(pipeline.run(good)["y"], plain(proto, good)["y"], atol=1e-5)
        with pytest.raises(TightropeError):
            pipeline.run(good | {"z": noise(1, 1, 899, 600)})


def test_an_output_that_nobody_reads_is_left_out(tmp_path):
    net = Net()
    net.nodes.append(node("MatMul", ["x", net.add("Transpose", "x")], ["all_pairs"]))
    net.nodes.append(node("Neg", ["x"], ["wanted"]))
    proto = model(net.nodes, {"x": [6000, 4]}, {"all_pairs": [6000, 6000], "wanted": [6000, 4]})
    spec = one_model(saved(proto, tmp_path / "m.onnx")) | {"outputs": {"wanted": "y.wanted"}}
    with Pipeline(spec, memory="128MiB") as pipeline:
        np.testing.assert_array_equal(pipeline.run(x := noise(6000, 4))["wanted"], -x)
        with pytest.raises(InputError, match="add it to `outputs`"):
            pipeline.run(x, outputs=["y.all_pairs"])
