"""What `init` makes of models that give masks, depths and pictures, and of the files that describe preprocessing."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from PIL import Image, ImageOps

from support import graphs
from support.data import ROOT
from support.graphs import node
from support.newcomer import colour_model, tightrope
from tightrope import Pipeline
from tightrope.authoring.models import open_model
from tightrope.authoring.preprocessor_classes import DEFAULTS
from tightrope.authoring.starter import starter

TORCH_PYTHON = os.environ.get("TIGHTROPE_TORCH_PYTHON")
FREE = [1, 3, "height", "width"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draft_for(model):
    return starter(*open_model(str(graphs.saved(model, "m.onnx"))))


def convolution(outputs, *, inputs=3, stride=1, then="Identity", name="y", **attributes):
    """A model whose output's shape is not declared."""
    nodes = [node("Conv", ["x", "w"], ["z"], strides=[stride] * 2), node(then, ["z"], [name], **attributes)]
    weights = {"w": np.ones((outputs, inputs, 1, 1), np.float32)}
    return graphs.model(nodes, {"x": [1, inputs, "height", "width"]}, {name: [None] * 4}, weights)


def pose_model():
    """It finds one person in the middle, whose nose is at the centre and whose other keypoints are hidden."""
    output = np.zeros((1, 56, 84), np.float32)
    output[0, :8, 5] = [32, 32, 40, 40, 0.9, 32, 32, 1]
    output[0, 8:, 5] = [20, 40, 0.1] * 16
    model = graphs.model([node("Identity", ["k"], ["y"])], {"x": [1, 3, 64, 64]}, {"y": [1, 56, 84]}, {"k": output})
    helper.set_model_props(model, {"task": "pose", "names": "{0: 'person'}", "kpt_shape": "[17, 3]"})
    return model


@pytest.mark.parametrize(
    ("model", "last"),
    [
        (convolution(21, stride=4), {"op": "to_mask"}),
        (convolution(3, name="segments"), {"op": "to_mask"}),
        (convolution(1, then="Sigmoid"), {"op": "to_mask", "threshold": 0.5}),
        (convolution(1, name="mask"), {"op": "to_mask", "threshold": 0}),
        (convolution(1), {"op": "to_image", "stretch": True, "original": True}),
        (convolution(12, then="DepthToSpace", blocksize=2), {"op": "to_image"}),
        (convolution(4, inputs=1, then="DepthToSpace", blocksize=2), {"op": "to_image", "channels": "gray"}),
        (convolution(64, stride=16), {"op": "infer", "model": "net", "in": "pixels"}),
    ],
)
def test_the_kind_of_answer_is_guessed_from_the_output(model, last):
    draft = draft_for(model)
    assert draft.nodes[-1].value == last
    assert draft.nodes[-1].is_guess == (last["op"] != "infer")


@pytest.mark.slow
def test_an_upscaler_gets_the_whole_photo():
    with Pipeline(draft_for(convolution(12, then="DepthToSpace", blocksize=2)).to_dict()) as pipeline:
        picture = pipeline.run(np.full((30, 50, 3), 20, np.uint8))["picture"]
    assert np.array_equal(picture, np.full((60, 100, 3), 60))


@pytest.mark.slow
def test_keypoints_are_read_by_the_metadata_and_drawn():
    draft = draft_for(pose_model())
    assert not draft.has_guesses
    Path("p.yaml").write_text(str(draft))
    Image.new("RGB", (640, 640)).save("black.png")
    (person,) = json.loads(tightrope("run", "p.yaml", "black.png", "--json", "--draw", "out").stdout)["outputs"][
        "found"
    ]
    assert (person["label"], person["score"], person["keypoints"][0]) == ("person", pytest.approx(0.9), [320, 320, 1])
    drawn = np.asarray(Image.open("out/black.jpg"))
    assert drawn[320, 320].max() > 150 > 20 > drawn[400, 200].max()


@pytest.mark.slow
def test_a_mask_is_drawn_where_it_lies():
    Path("p.yaml").write_text("inputs: {x: image}\nnodes: {a: {op: decode}, b: {op: normalize}, c: {op: to_mask}}")
    pixels = np.zeros((600, 3000, 3), np.uint8)
    pixels[300:, 1500:, 2] = 1
    Image.fromarray(pixels).save("dark.png")
    tightrope("run", "p.yaml", "dark.png", "--draw", "out")
    is_tinted = np.asarray(Image.open("out/dark.jpg")).max(axis=2) > 60
    assert is_tinted[207:, 1026:].all()
    assert is_tinted.mean() == pytest.approx(0.25, abs=0.005)


def preprocessing(file, settings):
    Path(file).write_text(json.dumps(settings))
    draft = draft_for(colour_model(FREE))
    nodes = [entry for entry in draft.nodes if entry.name in ("small", "square", "pixels")]
    return {entry.name: entry.value for entry in nodes}, any(entry.is_guess for entry in nodes)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("DeiTFeatureExtractor", {"size": 256, "crop_size": 224}, {"small": {"size": 256}}),
        ("LevitImageProcessor", {"size": 224}, {"small": {"short_side": 256}, "square": {"size": 224}}),
        ("MobileViTFeatureExtractor", {"size": 288}, {"pixels": {"channels": "bgr"}, "square": {"size": 256}}),
        ("EfficientNetImageProcessor", {"rescale_offset": True}, {"pixels": {"mean": 1.5, "std": 0.25}}),
        ("ViTImageProcessorFast", {"do_resize": False}, {"pixels": {"mean": 0.5}}),
    ],
)
def test_a_known_class_supplies_what_its_file_leaves_out(name, settings, expected):
    nodes, is_guess = preprocessing("preprocessor_config.json", {"image_processor_type": name, **settings})
    assert not is_guess
    assert ("small" in nodes) == settings.get("do_resize", True)
    assert all(nodes[key].items() >= wanted.items() for key, wanted in expected.items()), nodes


@pytest.mark.parametrize("settings", [{"size": 32}, {"size": 32, "image_processor_type": "NovelImageProcessor"}])
def test_any_other_class_is_a_guess(settings):
    nodes, is_guess = preprocessing("preprocessor_config.json", settings)
    assert (nodes["small"]["size"], is_guess) == (32, True)


def test_timm_may_keep_the_whole_photo_inside_a_border():
    settings = {"input_size": [3, 32, 32], "crop_pct": 1, "crop_mode": "border", "mean": [0, 0.2, 1]}
    nodes, _ = preprocessing("config.json", {"pretrained_cfg": settings})
    assert nodes["small"] == {"op": "letterbox", "size": 32, "fill": [0, 51, 255], "filter": "bicubic"}


WITH_TRANSFORMERS = """
import sys, numpy, transformers
from PIL import Image
for folder in sys.argv[1:]:
    processor = getattr(transformers, folder.partition(".")[0] + "ImageProcessor").from_pretrained(folder)
    numpy.save(f"{folder}/pixels.npy", processor(Image.open("photo.png"), return_tensors="np")["pixel_values"])
"""


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON, reason="TIGHTROPE_TORCH_PYTHON names no Python with torch and transformers")
def test_every_known_class_agrees_with_transformers():
    cases = {name: {} for name in DEFAULTS if name != "MobileViT"}
    cases |= {f"{name}.old": {"size": 288} for name in DEFAULTS}
    cases["EfficientNet.offset"] = {"rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}
    cases["DPT.aspect"] = {"size": 280, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
    # Smooth, so that two ways of rounding a crop's corner differ little.
    ImageOps.fit(Image.open(ROOT / "samples" / "coffee.jpg").reduce(40), (600, 400)).save("photo.png")
    for case, settings in cases.items():
        Path(case).mkdir()
        named = {"image_processor_type": f"{case.partition('.')[0]}ImageProcessor"}
        Path(case, "preprocessor_config.json").write_text(json.dumps(named | settings))
        graphs.saved(colour_model(FREE), f"{case}/model.onnx")
    subprocess.run([TORCH_PYTHON, "-c", WITH_TRANSFORMERS, *cases], check=True)
    errors = {}
    for case in cases:
        spec = starter(*open_model(case)).to_dict()
        nodes = {name: value for name, value in spec["nodes"].items() if name not in ("raw", "best")}
        with Pipeline({"inputs": spec["inputs"], "nodes": nodes}) as pipeline:
            ours, theirs = pipeline.run("photo.png")["pixels"], np.load(f"{case}/pixels.npy")
        errors[case] = np.abs(ours - theirs).mean() / theirs.std() if ours.shape == theirs.shape else np.inf
    assert {case: error for case, error in errors.items() if error > 0.02} == {}
