"""What is done to a graph after onnxruntime has optimised it. The answers stay those of plain onnxruntime."""

import numpy as np
import onnx
import pytest

from support.graphs import model, node, one_model, plain, saved
from tightrope import Pipeline
from tightrope.runtime.backends.identity import cpu_identity

WIDTH, TOKENS = 768, 13
needs_avx512 = pytest.mark.skipif("AVX512F" not in cpu_identity(), reason="products stay products on this CPU")
needs_avx2 = pytest.mark.skipif("AVX2" not in cpu_identity(), reason="onnxruntime has no blocked layout on this CPU")


def weights_of(**shapes):
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) / np.float32((np.prod(shape) / shape[0]) ** 0.5)
        for name, shape in shapes.items()
    }


def prepared_nodes(proto, shapes, variant, folder, monkeypatch):
    """Runs it on inputs of these shapes, and gives the op types in each prepared segment."""
    monkeypatch.setenv("TIGHTROPE_CACHE", str(folder))
    spec = one_model(saved(proto, folder / "m.onnx"), variant=variant)
    spec["outputs"] = {each.name: f"y.{each.name}" for each in proto.graph.output}
    with Pipeline(spec) as pipeline:
        for shape in shapes:
            x = np.random.default_rng(1).standard_normal(shape, np.float32)
            result = pipeline.run(x)
            for name, wanted in plain(proto, {"x": x}).items():
                np.testing.assert_allclose(result[name], wanted, atol=1e-4, strict=True)
    files = folder.glob("*/segments/*/model.onnx")
    return [[each.op_type for each in onnx.load(file, load_external_data=False).graph.node] for file in files]


def transformer(tokens):
    square = (WIDTH, WIDTH)
    weights = weights_of(q=square, k=square, up=(WIDTH, 1024), down=(1024, WIDTH), twice=square, odd=(WIDTH, 700))
    weights |= weights_of(q_bias=(WIDTH,), k_bias=(WIDTH,), up_bias=(1024,), by_token=(TOKENS, 1))
    nodes = [
        node("MatMul", ["x", "q"], ["a"]),
        node("Add", ["q_bias", "a"], ["b"]),
        node("MatMul", ["x", "k"], ["unbiased"]),  # An output too, so its bias cannot be folded in.
        node("Add", ["unbiased", "k_bias"], ["c"]),
        node("Mul", ["b", "c"], ["d"]),
        node("MatMul", ["d", "up"], ["e"]),
        node("Add", ["e", "up_bias"], ["f"]),
        node("Gelu", ["f"], ["g"]),
        node("MatMul", ["g", "down"], ["h"]),
        node("Add", ["h", "by_token"], ["i"]) if tokens == TOKENS else node("Relu", ["h"], ["i"]),
        node("MatMul", ["i", "twice"], ["j"]),
        node("MatMul", ["j", "twice"], ["l"]),
        node("MatMul", ["l", "odd"], ["y"]),
    ]
    outputs = {"y": ["batch", tokens, 700], "unbiased": ["batch", tokens, WIDTH]}
    return model(nodes, {"x": ["batch", tokens, WIDTH]}, outputs, weights, opset=20)


@needs_avx512
@pytest.mark.parametrize("variant", ["whole", "cut"])
def test_wide_products_become_convolutions(variant, tmp_path, monkeypatch):
    shapes = [(batch, TOKENS, WIDTH) for batch in (1, 3, 0)]
    segments = prepared_nodes(transformer(TOKENS), shapes, variant, tmp_path, monkeypatch)
    assert sum(each.count("Conv") for each in segments) >= 4
    assert sum(each.count("MatMul") for each in segments) >= 1


def test_a_model_that_may_get_no_tokens_keeps_its_products(tmp_path, monkeypatch):
    shapes = [(1, 5, WIDTH), (1, 0, WIDTH)]
    (segment,) = prepared_nodes(transformer("tokens"), shapes, "whole", tmp_path, monkeypatch)
    assert "Conv" not in segment


@pytest.mark.slow
@needs_avx2
@pytest.mark.parametrize("channels", [48, 64, 40])
@pytest.mark.parametrize("side", [12, "side"])
def test_feature_maps_cross_cuts_blocked(side, channels, tmp_path, monkeypatch):
    weights = weights_of(stem=(channels, 3, 3, 3), **{f"w{i}": (channels, channels, 3, 3) for i in range(8)})
    nodes = [node("Conv", ["x", "stem"], ["t0"], pads=[1] * 4)]
    for i in range(8):
        nodes += [
            node("Conv", [f"t{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4),
            node("Add", [f"c{i}", f"t{max(0, i - 2)}"], [f"s{i}"]),
            node("Relu", [f"s{i}"], [f"t{i + 1}"]),
        ]
    nodes += [node("Transpose", ["t1"], ["far"], perm=[0, 2, 3, 1]), node("ReduceMax", ["t8"], ["y"], axes=[2])]
    outputs = {"y": [1, channels, 1, side], "t4": [1, channels, side, side], "far": [1, side, side, channels]}
    proto = model(nodes, {"x": [1, 3, side, side]}, outputs, weights)
    shapes = [(1, 3, 12, 12), (1, 3, 12, 12) if side == 12 else (1, 3, 7, 7)]
    segments = prepared_nodes(proto, shapes, "cut", tmp_path, monkeypatch)
    assert len(segments) >= 4 and not any("AveragePool" in each for each in segments)
    if channels != 40:
        assert any(not {"ReorderInput", "ReorderOutput"} & set(each) for each in segments)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["whole", "cut"])
def test_fused_convolutions_of_any_size(variant, tmp_path, monkeypatch):
    weights = weights_of(a=(64, 3, 3, 3), b=(80, 64, 3, 3), c=(80, 80, 3, 3), d=(80, 80, 3, 3), bias=(80,))
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", ["x", "a"], ["t0"], **same),
        node("Conv", ["t0", "b", "bias"], ["t1"], **same),
        node("LeakyRelu", ["t1"], ["t2"], alpha=0.3),
        node("Conv", ["t2", "c"], ["t3"], **same),
        node("Add", ["t3", "t2"], ["t4"]),
        node("Relu", ["t4"], ["t5"]),
        node("Conv", ["t5", "c", "bias"], ["t6"], **same),
        node("Add", ["t6", "t5"], ["t7"]),
        node("Tanh", ["t7"], ["t8"]),
        node("Conv", ["t8", "d"], ["y"], strides=[2, 2], **same),
    ]
    proto = model(nodes, {"x": ["n", 3, "h", "w"]}, {"y": ["n", 80, "i", "j"]}, weights)
    shapes = [(1, 3, 64, 64), (2, 3, 7, 10), (1, 3, 1, 1), (1, 3, 2, 33), (0, 3, 8, 8)]
    segments = prepared_nodes(proto, shapes, variant, tmp_path, monkeypatch)
    assert sum(ops.count("Conv") for ops in segments) == 5
