"""`init` and `inspect`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from support import graphs
from support.data import DATA, needs_data
from support.graphs import node
from support.newcomer import colour_model, green_photo, tightrope
from support.vendors import FAKES, hbm
from tightrope import Pipeline
from tightrope.authoring.draft import Draft, DraftEntry
from tightrope.cli.commands import init
from tightrope.loading import load
from tightrope.loading.files import builtins
from tightrope.loading.yaml_file import parse_value, read_yaml
from tightrope.runtime.build_graph import check

RETRIEVER = DATA / "imagenet" / "n02099267_flat-coated_retriever.JPEG"
CAT_AND_TV = DATA / "scenes" / "000000025560.jpg"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(*arguments):
    result = CliRunner().invoke(init.command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    Path("p.yaml").write_bytes(result.stdout_bytes)
    return result.stdout


def nodes():
    return read_yaml(Path("p.yaml")).data["nodes"]


def answer(item):
    with Pipeline.load("p.yaml") as pipeline:
        (value,) = pipeline.run(item).values()
    return value


@pytest.mark.slow
@needs_data
def test_a_hub_model_gives_the_right_label_unedited():
    Path("p.yaml").write_text(tightrope("init", "hf://google/vit-base-patch16-224").stdout)
    line = json.loads(tightrope("run", "p.yaml", RETRIEVER, "--json").stdout)
    assert line["outputs"]["best"][0]["label"] == "flat-coated retriever"
    assert "GUESS" not in Path("p.yaml").read_text()


@needs_data
def test_timm():
    written("hf://timm/resnet18.a1_in1k")
    assert nodes()["small"] == {"op": "resize", "short_side": 235, "filter": "bicubic"}
    assert answer(RETRIEVER)[0].label == "flat-coated retriever"


@pytest.mark.slow
@needs_data
def test_detr():
    written("hf://facebook/detr-resnet-50")
    assert (nodes()["small"]["short_side"], nodes()["small"]["max_side"]) == (800, 1333)
    # At the size that the built-in has prepared it for.
    with Pipeline.load("p.yaml", set={"nodes.small.short_side": 480, "nodes.small.max_side": 640}) as pipeline:
        assert {"cat", "tv"} <= {each.label for each in pipeline.run(CAT_AND_TV)["found"]}


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("model", "photo", "index"),
    [
        ("shufflenet-int8/shufflenet-v2-12-int8.onnx", RETRIEVER, 205),
        ("yolox-nano/yolox_nano.onnx", CAT_AND_TV, 62),
        ("ultraface/version-RFB-320.onnx", DATA / "formats" / "hopper.png", 1),
        ("yunet/yunet_n_dynamic.onnx", DATA / "formats" / "hopper.png", 0),
    ],
)
def test_real_local_models(model, photo, index):
    assert "GUESS" in written(DATA / "models" / model)
    assert answer(photo)[0].index == index


@pytest.mark.parametrize(
    "model",
    [
        {"shape": (1, 3, 32, 48)},
        {"shape": ("n", "h", "w", 3), "dtype": TensorProto.UINT8},
        {"shape": (4, 3, 32, 32), "dtype": TensorProto.FLOAT16, "softmax": True},
    ],
    ids=["oblong", "dynamic nhwc bytes", "fixed batch with softmax"],
)
def test_layouts_and_types(model):
    graphs.saved(colour_model(**model), "m.onnx")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    written("m.onnx")
    assert nodes()["best"]["softmax"] != model.get("softmax", False)
    assert answer(green_photo("green.png"))[0].label == "green"


def test_other_inputs_become_tensors_and_names_stay_text():
    odd = ['a: "b" # c\n', "rgb"]
    steps = [node("Add", odd, ["sum"]), node("Mul", ["image", "sum"], ["out, {x}"])]
    inputs = {odd[0]: [1], odd[1]: [1], "image": [1, 3, 4, 4]}
    folder = Path("my models: #1 [é]")
    folder.mkdir()
    written(graphs.saved(graphs.model(steps, inputs, {"out, {x}": [1, 3, 4, 4]}), folder / "it's.onnx"))
    one = np.ones(1, np.float32)
    result = answer({"photo": green_photo("green.png"), "a_b_c": one, "rgb_in": one})
    assert result[0, 1, 0, 0] == pytest.approx(2 * (220 / 255 - 0.456) / 0.224, abs=1e-4)


def test_labels_from_an_ultralytics_export():
    model = graphs.model(
        [node("Identity", ["k"], ["out"])],
        {"images": [1, 3, 32, 32]},
        {"out": [1, 6, 21]},
        {"k": np.zeros((1, 6, 21), np.float32)},
    )
    helper.set_model_props(model, {"names": "{0: 'no', 1: 'hot dog, cold'}"})
    written(graphs.saved(model, "m.onnx"))
    assert nodes()["found"] == {"op": "detections", "format": "yolov8", "min_score": 0.3} | {
        "labels": ["no", "hot dog, cold"]
    }
    check(load("p.yaml"))


@pytest.mark.parametrize(
    ("config", "resize", "crop"),
    [
        ({"size": 32}, {"size": 32}, None),
        ({"size": 32, "crop_pct": 0.8, "resample": 3}, {"short_side": 40, "filter": "bicubic"}, 32),
        ({"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}, {"short_side": 36}, 32),
        ({"size": 64}, {"short_side": 37}, 32),  # Not what the model takes.
        ({"size": "large"}, {"short_side": 37}, 32),
    ],
)
def test_a_config_beside_the_model(config, resize, crop):
    Path("preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    written(graphs.saved(colour_model(), "m.onnx"))
    assert nodes()["small"].items() >= resize.items()
    assert nodes().get("square", {}).get("size") == crop
    check(load("p.yaml"))


def test_an_output_file_moves_with_its_folder_and_is_never_overwritten():
    Path("project").mkdir()
    graphs.saved(colour_model(), "project/m.onnx")
    tightrope("init", "project/m.onnx", "-o", "project/p.yaml")
    Path("project").rename("moved")
    check(load("moved/p.yaml"))
    assert "exists already" in tightrope("init", "classify", "-o", "moved/p.yaml", status=2).stderr
    assert "m.onnx" in Path("moved/p.yaml").read_text()


@pytest.mark.parametrize("name", builtins())
def test_a_copy_of_a_built_in_needs_no_file_beside_it(name):
    text = written(name)
    copy = load("p.yaml")
    assert not copy.problems
    assert copy.spec == load(name).spec
    beside = {each for each in os.listdir(builtins()[name].parent) if not each.endswith(".yaml")}  # noqa: PTH208
    assert not [each for each in beside if each in text]


@given(st.text(st.characters(exclude_categories=())) | st.sampled_from(["1e3", "null", "0x1F", "1_000", "~", "No"]))
def test_any_text_reads_back(text):
    lines = str(Draft(nodes=[DraftEntry("n", {text: [text]}, note=text)])).splitlines()
    (line,) = (each for each in lines if each.startswith("  ") and not each.startswith("  #"))
    assert parse_value(line.removeprefix("  n: ")) == {text: [text]}


def test_inspect_names_a_budget_that_works():
    graphs.saved(colour_model(name="in\x1b[2J"), "m.onnx")
    shown = tightrope("inspect", "m.onnx").stdout
    assert r"in\x1b[2J  float32 [1, 3, 32, 32]" in shown
    assert "work memory: " in shown
    written("m.onnx")
    budget = shown.partition("smallest budget on host: ")[2].partition(",")[0]
    tightrope("run", "p.yaml", green_photo("green.png"), "--memory", budget)


def test_a_packed_file_on_the_fake_board(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FAKES))
    hbm({"narrow": graphs.layers(1, 8), "wide": graphs.layers(1, 16)}, Path("both.hbm"))
    shown = tightrope("inspect", "both.hbm").stdout
    narrow, wide = shown.partition("entry narrow:")[2].split("entry wide:")
    assert "x  float32 [1, 8]" in narrow
    assert "x  float32 [1, 16]" in wide
    assert "--entry: narrow, wide" in tightrope("init", "both.hbm", status=2).stderr
    assert "entry: wide}" in tightrope("init", "both.hbm", "--entry", "wide").stdout


def test_inspect_can_read_without_measuring():
    graphs.saved(graphs.layers(2, 512), "m.onnx")
    shown = tightrope("inspect", "m.onnx", "--quick").stdout
    assert "weights: 2MiB" in shown
    assert "budget" not in shown


@pytest.mark.parametrize("shape", [[1, 1, 28, 28], ["n", 28, 28, 1]])
def test_a_grey_model_gets_photos(shape):
    nodes = [node("Flatten", ["x"], ["flat"]), node("MatMul", ["flat", "w"], ["y"])]
    weights = {"w": np.tile(np.float32([[-1, 1]]), (28 * 28, 1))}
    written(graphs.saved(graphs.model(nodes, {"x": shape}, {"y": [1, 2]}, weights), "grey.onnx"))
    assert answer(np.full((50, 70, 3), 200, np.uint8))[0].index == 1


def test_a_model_keeps_the_interpreter_that_it_was_read_with():
    written(graphs.saved(graphs.scale(), "twice.onnx"), "--python", sys.executable)
    assert read_yaml(Path("p.yaml")).data["models"]["net"]["python"] == sys.executable
    assert answer(np.ones((1, 4), np.float32)).tolist() == [[2] * 4]
