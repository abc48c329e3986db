"""A cut, divided or tuned model accepts and refuses what the original does, and agrees on infinities and NaN."""

import numpy as np
import pytest
from onnx import TensorProto

from support.graphs import model, node, plain, saved
from tightrope import Pipeline, TightropeError

pytestmark = pytest.mark.slow
ROWS, COLUMNS = 1200, 500


def random(*shape, dtype=np.float32):
    return (np.random.default_rng(len(shape)).standard_normal(shape) / 20).astype(dtype)


def spoiled(x):
    """Give copies of x with an infinity, two opposite ones, and a NaN."""
    copies = [x.copy() for _ in range(3)]
    copies[0].flat[x.size // 3] = np.inf
    copies[1].flat[[0, x.size - 1]] = np.inf, -np.inf
    copies[2].flat[x.size // 2] = np.nan
    return copies


def behaves_as_the_original(proto, folder, accepted, refused=(), variant="cut", atol=1e-4):
    """The first accepted input is also the one that the model is measured on. Gives the number of segments."""
    path = saved(proto, folder / "m.onnx")
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"m": {"path": path, "variant": variant}},
        "nodes": {"y": {"op": "infer", "model": "m"}},
    }
    with Pipeline(spec) as pipeline:
        for x in accepted:
            np.testing.assert_allclose(pipeline.run(x)["y"], plain(path, {"x": x})["y"], atol=atol, strict=True)
        for x in refused:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                plain(path, {"x": x})
            with pytest.raises(TightropeError):
                pipeline.run(x)
        return pipeline.plan().models["m"].segments


@pytest.mark.parametrize("opset", [11, 17])
def test_a_divided_gather(tmp_path, opset):
    table = random(3600, 200)
    table[0, :3] = table[-1, :3] = np.inf, -np.inf, np.nan
    inputs = {"x": (TensorProto.INT64, ["n"])}
    proto = model([node("Gather", ["table", "x"], ["y"])], inputs, {"y": ["n", 200]}, {"table": table}, opset=opset)
    accepted = [np.array([0, 1199, 1200, 3599, -1, -3600]), np.zeros(0, np.int64)]
    refused = [np.array([5, index]) for index in (3600, -3601, -7200, 2**62, -(2**63))]
    assert behaves_as_the_original(proto, tmp_path, accepted, refused) > 1


def test_a_divided_matmul(tmp_path):
    proto = model([node("MatMul", ["x", "w"], ["y"])], {"x": ["n", "k"]}, {"y": None}, {"w": random(ROWS, COLUMNS)})
    accepted = [random(2, ROWS), random(0, ROWS), *spoiled(random(2, ROWS))]
    refused = [random(2, ROWS + 1), random(2, ROWS - 1), random(2, 2 * ROWS), random(2, 1)]
    assert behaves_as_the_original(proto, tmp_path, accepted, refused) > 1


def test_partial_sums_in_16_bits_do_not_overflow(tmp_path):
    weight = np.ones((2 * ROWS, COLUMNS), np.float16)
    weight[ROWS:] = -1
    shapes = {"x": [1, 2 * ROWS]}, {"y": [1, COLUMNS]}
    proto = model([node("MatMul", ["x", "w"], ["y"])], *shapes, {"w": weight}, dtype=TensorProto.FLOAT16)
    assert behaves_as_the_original(proto, tmp_path, [np.full((1, 2 * ROWS), 128, np.float16)]) > 1


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_divided_gemm(tmp_path, transposed):
    weights = {"w": random(COLUMNS, ROWS) if transposed else random(ROWS, COLUMNS), "b": random(COLUMNS)}
    nodes = [node("Squeeze", ["x"], ["flat"]), node("Gemm", ["flat", "w", "b"], ["y"], transB=transposed)]
    proto = model(nodes, {"x": ["a", "b", "k"]}, {"y": None}, weights)
    accepted = [random(1, 2, ROWS), *spoiled(random(1, 2, ROWS))]
    assert behaves_as_the_original(proto, tmp_path, accepted, [random(2, 2, ROWS), random(1, 2, ROWS + 1)]) > 1


def test_a_gemm_with_a_bias_for_each_row(tmp_path):
    weights = {"w": random(ROWS, COLUMNS), "b": random(3, COLUMNS)}
    proto = model([node("Gemm", ["x", "w", "b"], ["y"])], {"x": ["n", ROWS]}, {"y": None}, weights)
    behaves_as_the_original(proto, tmp_path, [random(3, ROWS)], [random(1, ROWS)])


def test_a_divided_convolution(tmp_path):
    weights = {"w": random(512, 128, 3, 3), "b": random(512)}
    proto = model([node("Conv", ["x", "w", "b"], ["y"])], {"x": [1, "c", 6, 6]}, {"y": None}, weights)
    accepted = [random(1, 128, 6, 6), *spoiled(random(1, 128, 6, 6))]
    assert behaves_as_the_original(proto, tmp_path, accepted, [random(1, 129, 6, 6), random(1, 64, 6, 6)]) > 1


@pytest.mark.parametrize("activation", ["Identity", "Relu"])
@pytest.mark.parametrize("variant", ["whole", "cut"])
def test_convolutions_agree_on_infinities_and_nan(tmp_path, variant, activation):
    weights = {f"w{index}": np.abs(random(64, 64, 3, 3)) / (10 + index) for index in range(4)}
    nodes = [node("Identity", ["x"], ["t0"])]
    for index in range(4):
        nodes += [
            node("Conv", [f"t{index}", f"w{index}"], [f"c{index}"], pads=[1] * 4),
            node("Add", [f"c{index}", f"t{index}"], [f"s{index}"]),
            node(activation, [f"s{index}"], [f"t{index + 1}"]),
        ]
    nodes.append(node("MaxPool", ["t4"], ["y"], kernel_shape=[2, 2]))
    proto = model(nodes, {"x": [1, 64, 24, 24]}, {"y": None}, weights)
    x = random(1, 64, 24, 24)
    segments = behaves_as_the_original(proto, tmp_path, [x, *spoiled(x)], variant=variant)
    assert (segments > 1) == (variant == "cut")


def test_sizes_that_cross_a_cut_as_scalars_still_reach_a_resize(tmp_path):
    nodes = [node("Shape", ["x"], ["shape"])]
    for side, axis in (("height", "two"), ("width", "three")):
        nodes.append(node("Gather", ["shape", axis], [side]))
    nodes += [
        node("Conv", ["x", "first"], ["a"], strides=[2, 2]),
        node("Conv", ["a", "second"], ["b"]),
        node("Conv", ["b", "third"], ["c"]),
        node("Unsqueeze", ["height", "zero"], ["heights"]),
        node("Unsqueeze", ["width", "zero"], ["widths"]),
        node("Concat", ["heights", "widths"], ["sides"], axis=0),
        node("Cast", ["sides"], ["whole_sides"], to=TensorProto.INT64),
        node("Shape", ["c"], ["leading"], end=2),
        node("Concat", ["leading", "whole_sides"], ["sizes"], axis=0),
        node("Resize", ["c", "", "", "sizes"], ["y"], mode="linear"),
    ]
    weights = {"two": np.array(2), "three": np.array(3), "zero": np.array([0]), "first": random(1300, 3, 1, 1)}
    weights |= {"second": random(1300, 1300, 1, 1) / 40, "third": random(1299, 1300, 1, 1) / 40}
    proto = model(nodes, {"x": [1, 3, "h", "w"]}, {"y": None}, weights)
    assert behaves_as_the_original(proto, tmp_path, [random(1, 3, 6, 8)], atol=1e-3) > 1
