"""One suite for every engine. To add one, give it a way to make its file from ONNX."""

import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from click.testing import CliRunner

from support.graphs import layers, model, node, one_model, plain, saved
from support.vendors import MINDSPORE_PYTHON, chain, hbm, mindir, needs_mindspore, om
from tightrope import Pipeline, TightropeError
from tightrope.cli.commands.conformance import command

needs_openvino = pytest.mark.skipif(
    not find_spec("openvino") and not os.environ.get("TIGHTROPE_TEST_ALL"), reason="OpenVINO is not installed"
)


def packed(proto, path):
    return hbm({"only": proto}, path)


def engine(name, write, suffix, fake=None, marks=(), **settings):
    return pytest.param((write, suffix, fake, settings), id=name, marks=marks)


@pytest.fixture(
    params=[
        engine("onnxruntime", saved, ".onnx"),
        engine("onnxruntime-worker", saved, ".onnx", python=sys.executable),
        engine("openvino", saved, ".onnx", marks=needs_openvino, engine="openvino"),
        engine("openvino-worker", saved, ".onnx", marks=needs_openvino, engine="openvino", python=sys.executable),
        engine("mindspore-worker", saved, ".onnx", marks=needs_mindspore, engine="mindspore", python=MINDSPORE_PYTHON),
        engine("fake-mindspore-ascend", mindir, ".mindir", "lite", device="ascend:0"),
        engine("fake-ascend", om, ".om", "npu", device="ascend:0"),
        engine("fake-horizon", packed, ".hbm", "board"),
    ]
)
def compiled(request, tmp_path):
    write, suffix, fake, settings = request.param
    if fake:
        request.getfixturevalue(fake)
    return lambda proto, name="model": {"path": str(write(proto, tmp_path / f"{name}{suffix}")), **settings}


@pytest.mark.slow
def test_conformance_with_several_inputs_and_outputs(compiled, tmp_path):
    weights = {"w": np.random.default_rng(0).standard_normal((6, 5), np.float32)}
    nodes = [node("MatMul", ["a", "w"], ["m"]), node("Sub", ["m", "b"], ["z"]), node("Tanh", ["m"], ["y"])]
    proto = model(nodes, {"b": [3, 5], "a": [3, 6]}, {"z": [3, 5], "y": [3, 5]}, weights)
    settings = compiled(proto)
    options = [f"--{key}={value}" for key, value in settings.items() if key != "path"]
    reference = ["--reference", str(saved(proto, tmp_path / "reference.onnx")), "--tolerance", "1e-4"]
    result = CliRunner().invoke(command, [settings["path"], *options, *reference], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert [line.split()[0] for line in result.output.splitlines()] == ["ok"] * 9


@pytest.mark.slow
def test_it_feeds_and_is_fed_by_onnxruntime(compiled):
    first, middle, last = (layers(2, 32, seed) for seed in range(3))
    items = list(np.random.default_rng(1).standard_normal((12, 1, 32), np.float32))
    with Pipeline(chain(a=first, b=compiled(middle), c=last)) as pipeline:
        results = [each["y"] for each in pipeline.map(items)]
    for proto in (first, middle, last):
        items = [plain(proto, {"x": each})["y"] for each in items]
    np.testing.assert_allclose(results, items, atol=1e-4)


def test_a_damaged_file_is_refused_by_name(compiled):
    settings = compiled(layers(1, 8))
    with open(settings["path"], "wb") as file:  # noqa: PTH123
        file.write(b"not a model at all")
    with pytest.raises(TightropeError, match=r"model\.\w+"):
        Pipeline(one_model(settings.pop("path"), **settings))


def test_conformance_reports_a_wrong_answer(tmp_path):
    paths = [str(saved(layers(1, 8, seed), tmp_path / f"{seed}.onnx")) for seed in range(2)]
    result = CliRunner().invoke(command, [paths[0], "--reference", paths[1]])
    assert result.exit_code == 1
    assert "FAILED  it agrees with 1.onnx\n        y differs by" in result.output
