"""Each common mistake gets one message, with the place and the fix, and no traceback."""

from pathlib import Path

import pytest
from onnx import TensorProto

from support import graphs
from support.newcomer import colour_model, green_photo, tightrope
from tightrope import Pipeline, PipelineError

GOOD = """\
version: 1
memory: 512MiB
inputs:
  photo: image
models:
  net: colours.onnx
nodes:
  rgb: {op: decode, in: photo}
  small: {op: resize, size: 32}
  pixels: {op: normalize, mean: 0.5, std: 0.5}
  scores: {op: infer, model: net}
  best: {op: top_k, k: 1, labels: labels.txt}
outputs: [best]
"""
# What is replaced in GOOD, by what, the line to blame, and words that tell the fix.
IN_THE_FILE = {
    "misspelt op": ("op: resize", "op: resise", 9, "did you mean 'resize'"),
    "misspelt parameter": ("size: 32", "sise: 32", 9, "did you mean 'size'"),
    "misspelt section": ("outputs:", "output:", 13, "did you mean 'outputs'"),
    "misspelt reference": ("in: photo", "in: foto", 8, "did you mean 'photo'"),
    "misspelt model": ("model: net", "model: nett", 11, "did you mean 'net'"),
    "misspelt input type": ("photo: image", "photo: imge", 4, "did you mean 'image'"),
    "misspelt field": ("[best]", "[best.0.lable]", 13, "did you mean 'label'"),
    "field of a list": ("[best]", "[best.label]", 13, "best.0.label"),
    "input for in": ("in: photo", "input: photo", 8, "did you mean 'in'"),
    "wrong layout": ("colours.onnx", "nhwc.onnx", 11, "set `layout: nhwc`"),
    "wrong dtype": ("colours.onnx", "half.onnx", 11, "set `dtype: float16`"),
    "a grey model": ("colours.onnx", "grey.onnx", 11, "set `channels: gray`"),
    "wrong size": ("size: 32", "size: 64", 11, "resize or crop the image to 32x32"),
    "size as WxH": ("size: 32", "size: 32x32", 9, "[height, width]"),
    "no decode": ("  rgb: {op: decode, in: photo}\n", "", 8, "put a `decode` node before it"),
    "no normalize": ("  pixels: {op: normalize, mean: 0.5, std: 0.5}\n", "", 10, "put `normalize` before it"),
    "two means": ("mean: 0.5", "mean: [0.5, 0.5]", 10, "one for each of 3 channels"),
    "a tuple for a list": ("mean: 0.5", "mean: (0.5, 0.5, 0.5)", 10, "[0.5, 0.5, 0.5]"),
    "no space after a colon": ("k: 1", "k:1", 12, "space after the colon"),
    "a path for a model's name": ("model: net", "model: colours.onnx", 11, "the choices are net"),
    "missing model file": ("colours.onnx", "colors.onnx", 6, "did you mean 'colours.onnx'"),
    "hub name without hf": ("colours.onnx", "timm/resnet18.a1_in1k", 6, "hf://timm/resnet18.a1_in1k"),
    "a PyTorch file": ("colours.onnx", "weights.pt", 6, "export the model to ONNX"),
    "a Git LFS pointer": ("colours.onnx", "pointer.onnx", 6, "git lfs pull"),
    "missing labels": ("labels.txt", "lables.txt", 12, "did you mean 'labels.txt'"),
    "too many labels": ("labels.txt", "four.txt", 12, "scores 3 classes, but four.txt has 4 names"),
    "bad unit": ("512MiB", "512 megs", 2, "such as 192MiB"),
    "a Markdown fence": ("version: 1", "```yaml\nversion: 1", 1, "remove the Markdown fence"),
    "a no-break space": ("version: 1", "version:\u00a01", 2, "line 1 has a no-break space"),
    "a quoted number": ("version: 1", "version: '1'", 1, "without quotes"),
    "capitals": ("photo: image", "photo: IMAGE", 4, "did you mean 'image'"),
    "tab as indent": ("  small:", "\tsmall:", 9, "spaces"),
    "a name used twice": ("  small:", "  small: {op: resize, size: 32}\n  small:", 10, "line 9 and line 10"),
    "= in a condition": ("k: 1,", "k: 1, when: 'scores.0.0 = 1',", 12, "compare with =="),
}
ON_THE_COMMAND_LINE = {
    "misspelt built-in": (["run", "clasify", "green.png"], 2, "did you mean 'classify'"),
    "a model for a pipeline": (["run", "colours.onnx", "green.png"], 2, "tightrope init colours.onnx"),
    "a pipeline for a model": (["inspect", "p.yaml"], 2, "tightrope plan"),
    "hub name without hf": (["init", "timm/resnet18.a1_in1k"], 2, "hf://"),
    "budget without a unit": (["run", "p.yaml", "green.png", "--memory", "512"], 2, "MiB"),
    "budget too small": (["run", "p.yaml", "green.png", "--memory", "20MiB"], 2, "the smallest budget that works is"),
    "misspelt override": (["check", "p.yaml", "--set", "nodes.bset.k=2"], 2, "did you mean 'best'"),
    "unknown device": (["run", "p.yaml", "green.png", "--device", "cpu0"], 2, "did you mean 'cpu'"),
    "gpu for cuda": (["run", "p.yaml", "green.png", "--device", "gpu0"], 2, "did you mean 'cuda:0'"),
    "missing photo": (["run", "p.yaml", "gren.png"], 1, "gren.png"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    graphs.saved(colour_model(), folder / "colours.onnx")
    graphs.saved(colour_model(shape=(1, 32, 32, 3)), folder / "nhwc.onnx")
    graphs.saved(colour_model(dtype=TensorProto.FLOAT16), folder / "half.onnx")
    flatten = graphs.model([graphs.node("Flatten", ["x"], ["y"])], {"x": [1, 1, 32, 32]}, {"y": [1, 1024]})
    graphs.saved(flatten, folder / "grey.onnx")
    (folder / "weights.pt").write_bytes(b"PK\x03\x04" + bytes(200))
    (folder / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    (folder / "labels.txt").write_text("red\ngreen\nblue\n")
    (folder / "four.txt").write_text("background\nred\ngreen\nblue\n")
    green_photo(folder / "green.png")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("p.yaml").write_text(GOOD)


def test_the_pipeline_is_right_without_them():
    assert "green  index=1" in tightrope("run", "p.yaml", "green.png").stdout


@pytest.mark.parametrize(("right", "wrong", "line", "fix"), IN_THE_FILE.values(), ids=IN_THE_FILE)
def test_in_the_file(right, wrong, line, fix):
    assert GOOD.count(right) == 1
    Path("p.yaml").write_text(GOOD.replace(right, wrong), encoding="utf-8")
    with pytest.raises(PipelineError) as raised:
        Pipeline.load("p.yaml")
    (problem,) = raised.value.problems
    assert problem.where == f"p.yaml:{line}"
    assert fix in problem.message


def test_the_command_prints_several_at_once():
    Path("p.yaml").write_text(GOOD.replace("op: resize", "op: resise").replace("512MiB", "lots"))
    lines = tightrope("check", "p.yaml", status=2).stderr.splitlines()
    assert [line.split(": ")[:2] for line in lines] == [["error", "p.yaml:2"], ["error", "p.yaml:9"]]


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status", "fix"), ON_THE_COMMAND_LINE.values(), ids=ON_THE_COMMAND_LINE)
def test_on_the_command_line(arguments, status, fix):
    done = tightrope(*arguments, status=status)
    assert fix in done.stderr + done.stdout


def test_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("raise ImportError('No module named tokenizers')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("p.yaml").write_text("inputs: {words: text}\nnodes:\n  tokens: {op: tokenize, file: labels.txt}\n")
    message = tightrope("check", "p.yaml", status=2).stderr
    assert "p.yaml:3" in message
    assert "tightrope[text]" in message
