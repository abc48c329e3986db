import json
import os
import sys

import numpy as np
import onnx
import pytest

from support import graphs
from support.graphs import node
from support.memory import MiB, watch
from tightrope import Pipeline, PipelineError, Runtime

COMMAND = [sys.executable, "-c", "from tightrope.cli import main; main()"]


def convolutions(blocks=1, width=8, side=12):
    """Residual blocks, with normalisations still apart from their convolutions, and then a classifier."""
    random = np.random.default_rng(0)

    def kernel(outputs, inputs):
        return random.standard_normal((outputs, inputs, 3, 3), np.float32) * np.float32((9 * inputs) ** -0.5)

    weights = {"stem": kernel(width, 3), "head": random.standard_normal((width, 10), np.float32)}
    weights |= {"one": np.ones(width, np.float32), "zero": np.zeros(width, np.float32)}
    nodes = [node("Conv", ["x", "stem"], ["s"], pads=[1] * 4), node("Relu", ["s"], ["h0"])]
    for i in range(blocks):
        weights[f"w{i}"] = kernel(width, width)
        nodes += [
            node("Conv", [f"h{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4),
            node("BatchNormalization", [f"c{i}", "one", "zero", "zero", "one"], [f"b{i}"]),
            node("Add", [f"b{i}", f"h{i}"], [f"a{i}"]),
            node("Relu", [f"a{i}"], [f"h{i + 1}"]),
        ]
    nodes += [
        node("GlobalAveragePool", [f"h{blocks}"], ["g"]),
        node("Flatten", ["g"], ["f"]),
        node("MatMul", ["f", "head"], ["y"]),
    ]
    return graphs.model(nodes, {"x": [1, 3, side, side]}, {"y": [1, 10]}, weights, opset=11)


def tensors_in(folder, shape=(1, 3, 12, 12), count=9, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index, each in enumerate(np.random.default_rng(seed).random((count, *shape), np.float32)):
        np.save(folder / f"{index}.npy", each)
    return folder


def error_of(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def said_of(pipeline, model="m"):
    report = pipeline.plan().models[model]
    return report.precision, "\n".join(report.notes)


def test_matrix_layers_need_no_calibration():
    model, x = graphs.layers(2, 256, rows=4), np.random.default_rng(1).random((4, 256), np.float32)
    with Pipeline(graphs.one_model(model)) as original, Pipeline(graphs.one_model(model), precision="int8") as small:
        assert 0 < error_of(small.run(x)["y"], original.run(x)["y"]) < 0.05
        assert small.fingerprint() != original.fingerprint()
        assert small.plan().models["m"].weight_bytes < original.plan().models["m"].weight_bytes
        precision, notes = said_of(small)
    assert precision == "int8"
    assert "made-up input" in notes
    assert "outputs differ by" in notes


@pytest.mark.slow
def test_convolutions_stay_in_8_bits_across_segments_and_inside_the_budget(tmp_path):
    model = graphs.saved(convolutions(blocks=5, width=384, side=6), tmp_path / "m.onnx")
    (tmp_path / "p.yaml").write_text(json.dumps(graphs.one_model("m.onnx")))
    folder, unseen = tensors_in(tmp_path / "some", (1, 3, 6, 6)), tensors_in(tmp_path / "more", (1, 3, 6, 6), 1, 5)
    options = ["--precision", "int8", "--calibrate", folder, "--memory", "224MiB", "--json"]
    environment = os.environ | {"TIGHTROPE_CACHE": str(tmp_path / "cache")}
    cold = watch([*COMMAND, "run", tmp_path / "p.yaml", unseen, *options], env=environment)
    assert cold.status == 0, cold.stderr
    assert cold.peak_together <= 224 * MiB
    expected = graphs.plain(model, {"x": np.load(unseen / "0.npy")})["y"]
    assert 0 < error_of(np.array(json.loads(cold.stdout)["outputs"]["y"]), expected) < 0.05
    assert "3 samples that calibration did not see" in cold.stderr

    (copy,) = (tmp_path / "cache").glob("*/int8/*/model.onnx")
    nodes = onnx.load(copy, load_external_data=False).graph.node
    makers, read = {each.output[0]: each.op_type for each in nodes}, {name for each in nodes for name in each.input}
    quantised = [makers.get(n.input[0]) for n in nodes if n.op_type == "QuantizeLinear" and n.output[0] in read]
    assert quantised.count("Conv") == 6
    assert "DequantizeLinear" not in quantised
    assert not any((tmp_path / "cache").glob("*/samples/*"))

    warm = watch([*COMMAND, "run", tmp_path / "p.yaml", unseen, *options], env=environment)
    assert warm.stdout == cold.stdout
    assert warm.peak_together == warm.peak, "a warm run starts no child"


@pytest.mark.slow
def test_a_model_fed_by_another_inside_a_loop_is_calibrated_on_what_it_gets(tmp_path):
    # Calibrated on the pipeline's own inputs, it would clip everything.
    first, second = graphs.scale(50.0, (2, 1, 3, 12, 12)), convolutions()
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"first": {"data": first}, "m": {"data": second, "precision": "int8"}},
        "nodes": {
            "large": {"op": "infer", "model": "first"},
            "each": {"for_each": "large", "nodes": {"y": {"op": "infer", "model": "m", "in": "item"}}},
        },
    }
    x = np.random.default_rng(7).random((2, 1, 3, 12, 12), np.float32)
    with Pipeline(spec, calibrate=tensors_in(tmp_path, x.shape)) as pipeline:
        assert 0 < error_of(pipeline.run(x)["each"][1], graphs.plain(second, {"x": 50 * x[1]})["y"]) < 0.05
        assert "calibrated on 12 samples" in said_of(pipeline)[1]
        assert said_of(pipeline, "first")[0] == "original"


def fragile():
    """One huge input that the weights ignore takes up the whole range, so int8 rounds the others to nothing."""
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    weights[0] = 0
    offset = np.eye(1, 64, dtype=np.float32) * 1e5
    nodes = [node("Add", ["x", "offset"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    return graphs.model(nodes, {"x": [1, 64]}, {"y": [1, 64]}, {"w": weights, "offset": offset})


def test_a_broken_result_is_refused_and_fastest_falls_back():
    spec, x = graphs.one_model(fragile(), engine="onnxruntime"), np.ones((1, 64), np.float32)
    with pytest.raises(PipelineError, match=r"model 'm' cannot run in int8, which breaks it .*differ by"):
        Pipeline(spec, precision="int8")
    with Pipeline(spec, precision="fastest") as pipeline:
        np.testing.assert_allclose(pipeline.run(x)["y"], graphs.plain(fragile(), {"x": x})["y"], atol=1e-4)
        precision, notes = said_of(pipeline)
    assert precision == "original"
    assert "fell back" in notes
    assert "too far from the original" in notes


def test_convolutions_without_calibration():
    spec = graphs.one_model(convolutions(), engine="onnxruntime")
    with pytest.raises(PipelineError, match="give --calibrate FOLDER"):
        Pipeline(spec, precision="int8")
    with Pipeline(spec, precision="fastest") as pipeline:
        assert "give --calibrate FOLDER" in said_of(pipeline)[1]


def test_a_private_model_stays_off_the_disk():
    with pytest.raises(PipelineError, match="`cache: false` forbids"):
        Pipeline(graphs.one_model(graphs.layers(1, 8), cache=False), precision="int8")


def test_bad_calibration_folders(tmp_path):
    def fault(folder):
        with pytest.raises(PipelineError) as caught:
            Pipeline(graphs.one_model(convolutions()), precision="int8", calibrate=folder)
        return str(caught.value)

    assert "is not a folder" in fault(tmp_path / "missing")
    assert "is not a folder" in fault("")
    (tmp_path / "notes.txt").write_text("hello")
    assert "holds no .npy or .pb files" in fault(tmp_path)
    assert "is not a folder" in fault(tmp_path / "notes.txt")
    np.save(tmp_path / "flat.npy", np.zeros(3, np.float32))
    assert "none of the calibration files" in fault(tmp_path)
    assert "flat.npy" in fault(tmp_path)


@pytest.mark.slow
def test_a_bad_file_is_skipped_and_other_files_give_another_model(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))  # Only a first load reads the files.
    (tensors_in(tmp_path / "a") / "cut.npy").write_bytes(b"\x93NUMPY")
    prints = []
    for folder in (tmp_path / "a", tensors_in(tmp_path / "b", seed=3)):
        with Pipeline(graphs.one_model(convolutions()), precision="int8", calibrate=folder) as pipeline:
            prints.append(pipeline.fingerprint())
    assert prints[0] != prints[1]
    assert "calibration skipped 1 of 10 files" in caplog.text


def test_several_inputs_have_a_folder_each(tmp_path):
    nodes = [node("Add", ["a", "b"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    weights = {"w": np.random.default_rng(0).standard_normal((16, 16), np.float32)}
    spec = {
        "inputs": {"a": "tensor", "b": "tensor"},
        "models": {"m": {"data": graphs.model(nodes, {"a": [1, 16], "b": [1, 16]}, {"y": [1, 16]}, weights)}},
        "nodes": {"y": {"op": "infer", "model": "m", "in": {"a": "a", "b": "b"}}},
    }
    tensors_in(tmp_path / "a", (1, 16), 3)
    with pytest.raises(PipelineError, match="needs a folder for each input: a, b"):
        Pipeline(spec, precision="int8", calibrate=tmp_path)
    tensors_in(tmp_path / "b", (1, 16), 2)
    with pytest.raises(PipelineError, match="a has 3, b has 2"):
        Pipeline(spec, precision="int8", calibrate=tmp_path)
    tensors_in(tmp_path / "b", (1, 16), 3)
    with Pipeline(spec, precision="int8", calibrate=tmp_path) as pipeline:
        assert "3 calibration samples" in said_of(pipeline)[1]


def test_a_nodes_own_error_while_calibrating_is_reported_as_the_nodes(tmp_path):
    (tmp_path / "steps.py").write_text("def look_up(x):\n    open('no-such-table.csv')\n")
    spec = graphs.one_model(convolutions())
    spec["nodes"] = {"before": {"op": "python", "call": f"{tmp_path}/steps.py:look_up"}, **spec["nodes"]}
    with pytest.raises(PipelineError, match=r"before: .*FileNotFoundError.*no-such-table") as caught:
        Pipeline(spec, precision="int8", calibrate=tensors_in(tmp_path / "some"))
    assert "cannot write to the cache" not in str(caught.value)


@pytest.mark.slow
def test_calibrating_runs_no_later_node_and_leaves_other_pipelines_working(tmp_path):
    (tmp_path / "steps.py").write_text(f"def after(y):\n    open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    spec = graphs.one_model(convolutions())
    spec["nodes"]["after"] = {"op": "python", "call": f"{tmp_path}/steps.py:after"}
    with Runtime(memory="300MiB") as runtime:
        other = Pipeline(graphs.one_model(graphs.scale()), runtime=runtime)
        pipeline = Pipeline(spec, precision="int8", calibrate=tensors_in(tmp_path / "some"), runtime=runtime)
        assert said_of(pipeline)[0] == "int8" and pipeline.stats().items == 0
        assert not (tmp_path / "ran").exists()
        assert other.run([[1, 2, 3, 4]]).to_dict() == {"y": [[2, 4, 6, 8]]}


def dynamically_quantised():
    weights = {"w": np.ones((16, 4), np.int8)}
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "w", "zero"], ["sums"]),
        node("Cast", ["sums"], ["floats"], to=onnx.TensorProto.FLOAT),
        node("Mul", ["floats", "scale"], ["y"]),
    ]
    return graphs.model(nodes, {"x": ["n", 16]}, {"y": ["n", 4]}, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "warns"),
    [
        (dynamically_quantised(), {"batch": 8}, True),
        (dynamically_quantised(), {}, False),
        (graphs.layers(1, 64, rows="n"), {"batch": 8, "precision": "int8"}, True),
        (graphs.layers(1, 64, rows="n"), {"batch": 8}, False),
    ],
    ids=["given", "no batch", "made", "not quantised"],
)
def test_a_batch_of_a_dynamically_quantised_model_is_warned_of(model, settings, warns, caplog):
    with Pipeline(graphs.one_model(model, **settings)) as pipeline:
        for text in (caplog.text, said_of(pipeline)[1]):
            assert ("`batch: 8`, dynamic quantisation" in text) == warns
