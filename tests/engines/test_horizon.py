"""Against the strict fake."""

import numpy as np
import pytest
from click.testing import CliRunner
from onnx import TensorProto
from PIL import Image

from support.data import ROOT
from support.graphs import layers, model, node, one_model, plain
from support.vendors import chain, hbm
from tightrope import EngineError, Pipeline, PipelineError
from tightrope.cli.commands.inspect import command as inspect

PHOTO = ROOT / "samples" / "coffee.jpg"
SAMPLE = ROOT / "samples" / "bpu" / "classify.yaml"
CLASSES = 37


def classifier():
    """NHWC int8 in, int32 scores out."""
    weights = {"w": np.random.default_rng(0).integers(-9, 9, (32 * 48 * 3, CLASSES)).astype(np.int8)}
    nodes = [node("Flatten", ["x"], ["flat"]), node("MatMulInteger", ["flat", "w"], ["y"])]
    return model(nodes, {"x": (TensorProto.INT8, [1, 32, 48, 3])}, {"y": (TensorProto.INT32, [1, CLASSES])}, weights)


@pytest.mark.parametrize(
    "quantization",
    [
        {"scale": [0.001]},
        {"scale": np.linspace(0.001, 0.01, CLASSES).tolist(), "zero_point": list(range(CLASSES)), "axis": 1},
    ],
    ids=["per-tensor", "per-channel"],
)
def test_the_sample(board, tmp_path, quantization):
    path = hbm({"resnet": classifier()}, tmp_path / "resnet50.hbm", resnet={"y": quantization})
    with Pipeline.load(SAMPLE, set={"models.resnet": str(path)}) as pipeline:
        best = pipeline.run(PHOTO)["best"]
    pixels = np.asarray(Image.open(PHOTO).resize((48, 32), Image.Resampling.BILINEAR), np.int16) - 128
    raw = plain(classifier(), {"x": pixels.astype(np.int8)[None]})["y"][0]
    scores = (raw - np.array(quantization.get("zero_point", 0))) * quantization["scale"]
    assert [each.index for each in best] == np.argsort(-scores)[:5].tolist()
    assert [each.score for each in best] == pytest.approx(np.sort(scores)[:-6:-1], rel=0.02)


def test_raw_scores_cannot_be_ranked(board, tmp_path):
    spec = one_model(hbm({"m": classifier()}, tmp_path / "m.hbm", m={"y": {"scale": [0.5]}}))
    spec["nodes"]["best"] = {"op": "top_k"}
    with pytest.raises(PipelineError, match="put a `dequantize` node before it"):
        Pipeline(spec)


def test_the_sample_with_a_float_model_whose_leftover_scale_is_ignored(board, tmp_path):
    proto = classifier()
    proto.graph.node[-1].output[0] = "raw"
    proto.graph.node.append(node("Cast", ["raw"], ["y"], to=TensorProto.FLOAT))
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    path = hbm({"resnet": proto}, tmp_path / "resnet50.HBM", resnet={"y": {"scale": [0.5]}})
    with Pipeline.load(SAMPLE, set={"models.resnet": str(path)}) as pipeline:
        best = pipeline.run(PHOTO)["best"]
        assert "strides in bytes: x [49152, 1536, 32, 1], y [160, 4]" in str(pipeline.plan())
    pixels = np.asarray(Image.open(PHOTO).resize((48, 32), Image.Resampling.BILINEAR), np.int16) - 128
    scores = plain(proto, {"x": pixels.astype(np.int8)[None]})["y"][0]
    assert [found.score for found in best] == pytest.approx(np.sort(scores)[:-6:-1], rel=0.02)


def test_a_task_that_aborts_the_runtime_fails_alone(board, tmp_path):
    proto, item = layers(1, 8), np.ones((1, 8), np.float32)
    with Pipeline(one_model(hbm({"m": proto}, tmp_path / "m.hbm")), device="bpu") as pipeline:
        board.refuse_next_task()
        with pytest.raises(EngineError, match="ended with signal 6"):
            pipeline.run(item)
        np.testing.assert_allclose(pipeline.run(item)["y"], plain(proto, {"x": item})["y"], atol=1e-6)


def test_a_packed_file_is_one_block_with_a_schedule_for_each_entry(board, tmp_path):
    a, b = layers(1, 250, rows=3), layers(1, 250, seed=1, rows=3)
    path = hbm({"a": a, "b": b}, tmp_path / "both.hbm")
    board.limit_to(budget := path.stat().st_size + 100_000)
    spec = chain(
        a={"path": path, "entry": "a", "options": {"priority": 200, "cores": [1]}}, b={"path": path, "entry": "b"}
    )
    item = np.ones((3, 250), np.float32)
    with Pipeline(spec, device="bpu:1", memory={"bpu:1": budget}) as pipeline:
        board.forget()
        results = [pipeline.submit(item, priority=priority).result()["y"] for priority in (0, 70, -1)]
    assert len(board.events("load")) == 1
    runs = board.events("run")
    assert [(name, told["bpu_cores"], told["device_id"]) for name, told in runs] == [("a", [1], 1), ("b", [-1], 1)] * 3
    assert [told["priority"] for _, told in runs] == [200, 0, 255, 70, 199, 0]
    first, second, third = (told["custom_id"] for _, told in runs[::2])
    assert first < second < third
    assert results[0].flags.c_contiguous
    np.testing.assert_allclose(results[2], plain(b, {"x": plain(a, {"x": item})["y"]})["y"], atol=1e-6)

    assert "entries: a, b" in CliRunner().invoke(inspect, [str(path)]).output
    with pytest.raises(PipelineError, match="set `entry` to one of a, b"):
        Pipeline(one_model(path))
    with pytest.raises(PipelineError, match="no entry 'c'; the choices are a, b"):
        Pipeline(one_model(path, entry="c"))


def test_two_files_take_turns(board, tmp_path):
    paths = {name: hbm({name: layers(1, 256)}, tmp_path / f"{name}.hbm") for name in "ab"}
    board.limit_to(budget := paths["a"].stat().st_size + 100_000)
    with Pipeline(chain(**paths), memory={"bpu:0": budget}, device="bpu:0") as pipeline:
        board.forget()
        assert len(list(pipeline.map([np.ones((1, 256), np.float32)] * 10))) == 10
    assert len(board.events("load")) > 2


def test_nv12(board, tmp_path):
    planes = {"data_y": [1, 4, 6, 1], "data_uv": [1, 2, 3, 2]}
    nodes = [node("Identity", [name], [name[5:]]) for name in planes]
    proto = model(nodes, planes, {name[5:]: shape for name, shape in planes.items()}, dtype=TensorProto.UINT8)
    spec = {
        "inputs": {"photo": "image"},
        "models": {"m": hbm({"m": proto}, tmp_path / "m.hbm")},
        "nodes": {
            "rgb": {"op": "decode"},
            "small": {"op": "resize", "size": {"like": "m"}},
            "planes": {"op": "nv12"},
            "out": {"op": "infer", "model": "m", "in": {"data_y": "planes.y", "data_uv": "planes.uv"}},
        },
    }
    picture = np.zeros((4, 6, 3), np.uint8)
    picture[:2, :, 0] = picture[2:, :, 2] = 255
    with Pipeline(spec) as pipeline:
        out = pipeline.run(picture)["out"]
    # BT.601's red above its blue.
    np.testing.assert_allclose(out["y"][0, :, 0, 0], [81, 81, 41, 41], atol=1)
    np.testing.assert_allclose(out["uv"][0], [[[90, 240]] * 3, [[240, 110]] * 3], atol=1)
    spec["nodes"]["small"] = {"op": "resize", "size": 5}
    with pytest.raises(PipelineError, match="sides are even"):
        Pipeline(spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 256}, "255"),
        ({"cores": [0]}, "compiled for 2 cores"),
        ({"cores": [0, 4]}, "cores.*3"),
    ],
)
def test_bad_schedules(board, tmp_path, options, message):
    with pytest.raises((PipelineError, EngineError), match=message):
        Pipeline(one_model(hbm({"m": layers(1, 8)}, tmp_path / "m.hbm", m={"cores": 2}), options=options))
