"""Whole or cut, from any source, a model gives what plain onnxruntime gives."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.data import DATA, needs_data
from support.graphs import layers, model, node, one_model, plain, saved, scale
from tightrope import Pipeline, PipelineError, Runtime, signature

RANDOM = np.random.default_rng(0)
REAL = {
    "yolox-nano/yolox_nano.onnx": {"images": (1, 3, 416, 416)},
    "ultraface/version-RFB-320.onnx": {"input": (1, 3, 240, 320)},
    "yunet/yunet_n_dynamic.onnx": {"input": (1, 3, 96, 160)},
    "shufflenet-int8/shufflenet-v2-12-int8.onnx": {"input": (1, 3, 224, 224)},
    "squeezenet-fp16/SqueezeNet_fp16.onnx": {"data_0": (1, 3, 224, 224)},
    "silero-vad/silero_vad.onnx": {"input": (1, 576), "state": (2, 1, 128), "sr": ()},
}


def through_tightrope(path, feed, variant):
    outputs = {name: f"y.{name}" for name in signature(path).outputs}
    spec = {
        "inputs": {name: {"type": "tensor", "shape": each.shape} for name, each in feed.items()},
        "models": {"m": {"path": path, "variant": variant}},
        "nodes": {"y": {"op": "infer", "model": "m", "in": {name: name for name in feed}}},
        "outputs": outputs,
    }
    with Pipeline(spec) as pipeline:
        return pipeline.run(feed), pipeline.plan().models["m"]


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("variant", ["whole", "cut"])
@pytest.mark.parametrize("file", REAL)
def test_real_models(file, variant):
    path = DATA / "models" / file
    inputs = signature(path).inputs
    assert list(inputs) == list(REAL[file])  # Not the weights, though ultraface lists them too.
    random = np.random.default_rng(1)
    feed = {
        name: np.array(random.random(shape) if shape else 16000, inputs[name].dtype)
        for name, shape in REAL[file].items()
    }
    result, report = through_tightrope(path, feed, variant)
    for name, wanted in plain(path, feed).items():
        assert result[name].dtype == wanted.dtype
        np.testing.assert_allclose(result[name], wanted, rtol=5e-3 if "fp16" in file else 1e-4, atol=1e-5)
    assert (report.segments > 1) == (variant == "cut")


def test_a_model_that_cannot_be_cut_runs_and_the_plan_says_why():
    with Pipeline(one_model(layers(1, 64), variant="cut")) as pipeline:
        assert pipeline.run(np.zeros((1, 64), np.float32))["y"].shape == (1, 64)
        assert "not cut: no place between its layers" in str(pipeline.plan())


def weight(*shape):
    return RANDOM.standard_normal(shape, np.float32) / 30


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 17])
def test_layers_larger_than_a_segment_are_divided(tmp_path, opset):
    nodes = [
        node("Gather", ["table", "ids"], ["a"]),
        node("MatMul", ["a", "square"], ["b"]),
        node("Gemm", ["b", "square", "bias"], ["c"], transB=1),
        node("Gemm", ["c", "square"], ["d"]),
        node("Transpose", ["table"], ["tied"]),
        node("MatMul", ["d", "tied"], ["scores"]),
        node("Reshape", ["d", "shape"], ["e"]),
        node("Conv", ["e", "kernel", "bias"], ["maps"], pads=[1, 1, 1, 1]),
    ]
    weights = {"table": weight(2001, 1500), "square": weight(1500, 1500), "bias": weight(1500)}
    weights |= {"kernel": weight(1500, 375, 3, 3), "shape": np.array([1, 375, 4, 5])}
    outputs = {"scores": [5, 2001], "maps": [1, 1500, 4, 5]}
    path = saved(model(nodes, {"ids": (TensorProto.INT32, [5])}, outputs, weights, opset=opset), tmp_path / "m.onnx")
    feed = {"ids": np.array([0, 1000, 1001, 2000, -1], np.int32)}
    result, report = through_tightrope(path, feed, "cut")
    assert report.segments > 5
    for name, wanted in plain(path, feed).items():
        np.testing.assert_allclose(result[name], wanted, atol=1e-5)


def test_external_weights_from_another_folder_then_shortened_then_missing(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    path = saved(layers(2, 64), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    monkeypatch.chdir(tmp_path)
    x = weight(1, 64)
    with Pipeline(one_model("model/m.onnx")) as pipeline:
        np.testing.assert_allclose(pipeline.run(x)["y"], plain(path, {"x": x})["y"], atol=1e-6)
    os.truncate(folder / "w.bin", 100)
    with pytest.raises(PipelineError, match=r"w\.bin is cut off"):
        Pipeline(one_model(path))
    (folder / "w.bin").unlink()
    with pytest.raises(PipelineError, match=r"w\.bin, which is missing"):
        Pipeline(one_model(path))


def test_weights_in_constant_nodes_are_cut_and_mapped(tmp_path):
    proto = layers(4, 256)
    constants = [node("Constant", [], [each.name], value=each) for each in proto.graph.initializer]
    proto = model([*constants, *proto.graph.node], {"x": [1, 256]}, {"y": [1, 256]})
    feed = {"x": weight(1, 256)}
    result, report = through_tightrope(saved(proto, tmp_path / "m.onnx"), feed, "cut")
    assert (report.segments, report.notes) == (4, ())
    np.testing.assert_allclose(result["y"], plain(proto, feed)["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (lambda data: data.replace(b"Tanh", b"Tang"), "Tang"),
    ],
)
def test_a_corrupt_model_is_refused_by_name(tmp_path, spoil, said):
    (tmp_path / "bad.onnx").write_bytes(spoil(layers(1, 64).SerializeToString()))
    with pytest.raises(PipelineError, match=rf"(?s)bad\.onnx.*{said}"):
        Pipeline(one_model(tmp_path / "bad.onnx"))


def test_the_real_output_wins_over_the_declared_one():
    lying = model([node("NonZero", ["x"], ["y"])], {"x": [4]}, {"y": (TensorProto.INT64, [1, 4])})
    with Pipeline(one_model(lying)) as pipeline:
        assert pipeline.run([0.0, 1.0, 0.0, 1.0]).to_dict() == {"y": [[1, 3]]}


def test_an_output_that_is_no_tensor_is_refused_by_name():
    proto = model([node("SequenceConstruct", ["x"], ["pile"])], {"x": [4]}, {})
    proto.graph.output.append(helper.make_tensor_sequence_value_info("pile", TensorProto.FLOAT, [4]))
    with pytest.raises(PipelineError, match="output 'pile' is of type sequence"):
        Pipeline(one_model(proto))


def test_tensors_from_npy_and_pb(tmp_path):
    x = np.array([[1, 2, 3, 4]], np.float32)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_array(x).SerializeToString())
    with Pipeline(one_model(scale().SerializeToString())) as pipeline:
        assert [each.to_dict() for each in pipeline.map([tmp_path / "x.npy", tmp_path / "x.pb"])] == [
            {"y": [[2, 4, 6, 8]]}
        ] * 2


def test_a_private_model_never_touches_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    proto, x = layers(2, 64, seed=5), weight(1, 64)
    with Runtime() as runtime:
        pipeline = Pipeline(one_model(proto, cache=False), runtime=runtime)
        for _ in range(2):
            np.testing.assert_allclose(pipeline.run(x)["y"], plain(proto, {"x": x})["y"], atol=1e-6)
            runtime.trim()
        assert pipeline.stats().loads == {"m": 2}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_models_with_a_common_trunk_store_and_count_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    first, second = layers(4, 1500), layers(4, 1500)
    second.graph.initializer[3].CopyFrom(numpy_helper.from_array(weight(1500, 1500), "w3"))
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"a": saved(first, tmp_path / "a.onnx"), "b": saved(second, tmp_path / "b.onnx")},
        "nodes": {name: {"op": "infer", "model": name, "in": "x"} for name in "ab"},
        "outputs": ["a", "b"],
    }
    x = weight(1, 1500)
    with Pipeline(spec, threads=1) as pipeline:
        result = pipeline.run(x)
        assert sum(len(step.loads) for step in pipeline.plan().steps) == 5
        assert sum(cached.stat().st_size for cached in (tmp_path / "cache").rglob("model.bin")) < 5.1 * 2 * 4 * 1500**2
    for name, proto in zip("ab", (first, second), strict=True):
        np.testing.assert_allclose(result[name], plain(proto, {"x": x})["y"], atol=1e-5)


@pytest.mark.slow
def test_where_pages_cannot_be_dropped_sessions_are_closed_and_reopened(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from tightrope.runtime.backends.ort.cpu import mapping\nmapping.can_drop_pages = lambda: False\n"
    )
    path, x = saved(layers(4, 1500), tmp_path / "m.onnx"), weight(1, 1500)
    np.save(tmp_path / "x.npy", x)
    script = f"""
import numpy, tightrope
spec = {one_model(str(path))!r}
try:
    tightrope.Pipeline(spec, memory="1MiB")
except tightrope.BudgetError as error:
    pipeline = tightrope.Pipeline(spec, memory=error.smallest_bytes - 20 * 2**20, threads=1)
numpy.save("y.npy", [pipeline.run("x.npy")["y"] for _ in range(3)])
assert pipeline.stats().unloads["m"] > 3, pipeline.stats()
print(pipeline.plan())
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "unloading closes it: this system cannot drop mapped pages" in done.stdout, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [plain(path, {"x": x})["y"]] * 3, atol=1e-5)


def test_the_hosts_own_sessions_go_on_working():
    x = weight(1, 64)
    with Pipeline(one_model(scale()), memory="100MiB") as pipeline:
        pipeline.run([[1, 2, 3, 4]])
        large = model([node("Tile", ["x", "n"], ["y"])], {"x": [1, 64]}, {"y": None}, {"n": np.array([100_000, 1])})
        assert plain(large, {"x": x})["y"].shape == (100_000, 64)
