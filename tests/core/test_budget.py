"""The promise, as real resident memory in a child process."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from PIL import Image

from support.command import lines_of, named_budget, tightrope, written
from support.graphs import layers, model, node, one_model, plain, saved
from support.host_program import in_a_host_program
from support.memory import MiB


def test_two_models_with_room_for_one_stay_level(tmp_path):
    spec = {
        "inputs": {"x": "tensor"},
        "models": {
            name: {"path": str(saved(layers(6, 1500, seed), tmp_path / f"{name}.onnx"))}
            for seed, name in enumerate("ab")
        },
        "nodes": {name: {"op": "infer", "model": name} for name in "ab"},
    }
    levels, added, unloads = in_a_host_program(f"""
pipeline, levels = Pipeline({spec!r}, memory="110MiB"), []
for _ in range(30):
    pipeline.run(np.ones((1, 1500), np.float32))
    levels.append(status("VmRSS"))
print(json.dumps([levels, status("VmHWM") - before, pipeline.stats().unloads.total()]))""")
    assert added <= 110 * MiB
    assert abs(levels[-1] - levels[2]) < 4 * MiB
    assert unloads >= 30


def widening():
    """Its work memory is 32 times its input."""
    weights = {"up": np.full((32, 1, 1, 1), 0.5, np.float32), "down": np.full((1, 32, 1, 1), 1 / 16, np.float32)}
    nodes = [node("Conv", ["x", "up"], ["a"]), node("Sin", ["a"], ["b"]), node("Conv", ["b", "down"], ["c"])]
    return model([*nodes, node("GlobalMaxPool", ["c"], ["y"])], {"x": [1, 1, "h", "w"]}, {"y": [1, 1, 1, 1]}, weights)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [{}, {"x": [1, 1, "32..512", "32..512"]}])
def test_dynamic_sizes_stay_inside_and_memory_falls_again(tmp_path, shapes):
    spec = one_model(str(saved(widening(), tmp_path / "m.onnx")), shapes=shapes, variant="whole")  # So, no strips.
    levels, answers, added, refusal = in_a_host_program(f"""
pipeline, levels, answers = Pipeline({spec!r}, memory="260MiB"), [], []
for side in (64, 128, 256, 384, 512, 64):
    answers.append(pipeline.run(np.ones((1, 1, side, side), np.float32))["y"].item())
    levels.append(status("VmRSS") - before)
try:
    pipeline.run(np.ones((1, 1, 1500, 1500), np.float32))
except Exception as error:
    refusal = str(error)
answers.append(pipeline.run(np.ones((1, 1, 64, 64), np.float32))["y"].item())
print(json.dumps([levels, answers, status("VmHWM") - before, refusal]))""")
    assert answers == pytest.approx([2 * np.sin(0.5)] * 7, rel=1e-4)
    assert added <= 260 * MiB
    assert levels[4] > levels[0] + 50 * MiB
    assert levels[5] < levels[0] + 10 * MiB
    assert ("32..512" if shapes else "needs a budget of") in refusal


@pytest.mark.slow
def test_an_output_whose_size_is_in_the_data_fits_or_fails_alone(tmp_path):
    nodes = [node("ConstantOfShape", ["x"], ["filled"]), node("Cos", ["filled"], ["ones"])]
    spec = one_model(saved(model(nodes, {"x": (TensorProto.INT64, [1])}, {"ones": ["n"]}), tmp_path / "m.onnx"))
    spec["nodes"]["mean"] = {"op": "mean", "axis": 0}
    counts = (10, 2_000_000, 500_000_000, 10)
    for index, count in enumerate(counts):
        np.save(tmp_path / f"{index}.npy", np.array([count]))
    inputs = [tmp_path / f"{index}.npy" for index in range(len(counts))]
    done = tightrope("run", written(spec, tmp_path / "p.yaml"), *inputs, "--json", "--memory", "160MiB")
    lines = lines_of(done)
    assert [line.get("outputs") for line in lines] == [{"mean": 1}, {"mean": 1}, None, {"mean": 1}]
    assert "needs a budget of" in lines[2]["error"]
    assert done.status == 1 and done.peak <= 160 * MiB


def photo_pipeline(folder, **decode):
    pooled = model([node("GlobalAveragePool", ["x"], ["y"])], {"x": [1, 3, 224, 224]}, {"y": [1, 3, 1, 1]})
    nodes = {
        "rgb": {"op": "decode", **decode},
        "small": {"op": "resize", "short_side": 256},
        "square": {"op": "center_crop", "size": 224},
        "pixels": {"op": "normalize"},
        "y": {"op": "infer", "model": "m"},
        "best": {"op": "top_k", "k": 1, "labels": ["red", "green", "blue"]},
    }
    spec = {"inputs": {"photo": "image"}, "models": {"m": saved(pooled, folder / "m.onnx")}, "nodes": nodes}
    return written(spec, folder / "p.yaml")


def colours(done):
    return [line["outputs"]["best"][0]["label"] if "outputs" in line else None for line in lines_of(done)]


@pytest.mark.slow
def test_a_48_megapixel_photo_among_ordinary_ones(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name, size, colour in [("a", (640, 480), "red"), ("b", (8000, 6000), "green"), ("c", (12, 12000), "blue")]:
        Image.new("RGB", size, colour).save(photos / f"{name}.jpg")
    run = ["run", tmp_path / "p.yaml", photos, "--json", "--memory"]

    photo_pipeline(tmp_path)
    refused = tightrope(*run, "256MiB")
    assert (colours(refused), refused.status) == (["red", None, "blue"], 1)
    assert refused.peak_together <= 256 * MiB
    named = named_budget(lines_of(refused)[1]["error"])
    again = tightrope(*run, named)
    assert colours(again) == ["red", "green", "blue"]
    assert 0.75 * named < again.peak <= named

    photo_pipeline(tmp_path, max_side=1024)
    reduced = tightrope(*run, "256MiB")
    assert colours(reduced) == ["red", "green", "blue"]
    assert reduced.peak <= 140 * MiB


@pytest.mark.slow
def test_large_photos_together_take_turns(tmp_path):
    """Each fits the budget alone, and no two together."""
    Image.new("RGB", (5000, 4000), "blue").save(tmp_path / "large.png")
    done = tightrope("run", photo_pipeline(tmp_path), *[tmp_path / "large.png"] * 5, "--json", "--memory", "200MiB")
    assert colours(done) == ["blue"] * 5
    assert done.peak <= 200 * MiB


@pytest.mark.slow
def test_running_imports_nothing_that_only_preparing_needs(tmp_path):
    Image.new("RGB", (300, 300), "red").save(tmp_path / "a.jpg")
    imported = in_a_host_program(f"""
Pipeline.load({str(photo_pipeline(tmp_path))!r}).run({str(tmp_path / "a.jpg")!r})
print(json.dumps(list(sys.modules)))""")
    assert {"onnxruntime", "PIL"} <= set(imported)
    assert not {"onnx", "networkx", "cv2", "huggingface_hub", "filelock"} & set(imported)


@pytest.mark.slow
def test_ten_times_the_budget_in_weights_from_an_empty_cache(tmp_path):
    width, count = 4096, 32  # 2 GiB, in layers that are each a third of the budget.
    proto = layers(count, 1)
    base = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5 / 1.5)
    with (tmp_path / "weights.bin").open("wb") as file:
        for index, tensor in enumerate(proto.graph.initializer):
            tensor.dims[:] = [width, width]
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", file.tell(), base.nbytes)
            tensor.ClearField("raw_data")
            np.roll(base, index, axis=1).tofile(file)
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[1].dim_value = width
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    np.save(tmp_path / "x.npy", x := base[:1] * 40)
    try:
        pipeline = written(one_model(path), tmp_path / "p.yaml")
        done = tightrope(
            "run", pipeline, *[tmp_path / "x.npy"] * 3, "--json", "--memory", "200MiB", cache=tmp_path / "cache"
        )
        assert done.status == 0, done.stderr
        assert done.peak_together <= 200 * MiB
        wanted = plain(path, {"x": x})["y"]
        assert np.abs(wanted).mean() > 0.3
        np.testing.assert_allclose([line["outputs"]["y"] for line in lines_of(done)], [wanted] * 3, atol=1e-3)
    finally:
        for large in (tmp_path / "weights.bin", *tmp_path.rglob("model.bin")):
            large.unlink()
