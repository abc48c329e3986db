import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import graphs
from support.graphs import node
from support.memory import MiB, watch
from tightrope import EngineError, Pipeline, PipelineError

pytestmark = pytest.mark.usefixtures("openvino")
COMMAND = [sys.executable, "-c", "from tightrope.cli import main; main()"]
MODEL = graphs.layers(2, 256, rows=4)
X = np.random.default_rng(1).random((4, 256), np.float32)


def has_bf16():
    from tightrope.runtime.backends.openvino.engine import has_bf16

    return has_bf16()


def test_the_original_precision_is_kept_with_runs_overlapping():
    with Pipeline(graphs.one_model(MODEL, engine="openvino"), threads=2) as pipeline, ThreadPoolExecutor(4) as callers:
        for factor, result in enumerate(callers.map(lambda factor: pipeline.run(X * factor), range(16))):
            np.testing.assert_allclose(result["y"], graphs.plain(MODEL, {"x": X * factor})["y"], atol=1e-4)


def test_its_own_format_beside_onnxruntime(openvino, tmp_path):
    openvino.save_model(openvino.Core().read_model(MODEL.SerializeToString()), tmp_path / "m.xml", False)
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"own": tmp_path / "m.xml", "other": {"data": graphs.scale(3.0, (4, 256))}},
        "nodes": {"first": {"op": "infer", "model": "own"}, "y": {"op": "infer", "model": "other"}},
    }
    with Pipeline(spec) as pipeline:
        np.testing.assert_allclose(pipeline.run(X)["y"], 3 * graphs.plain(MODEL, {"x": X})["y"], atol=1e-4)
        assert [each.engine for each in pipeline.plan().models.values()] == ["openvino", "onnxruntime"]
    with pytest.raises(PipelineError, match="only ONNX models can be quantised"):
        Pipeline(graphs.one_model(tmp_path / "m.xml"), precision="int8")
    (tmp_path / "m.bin").write_bytes(b"short")
    with pytest.raises(PipelineError, match=r"m\.bin is cut off"):
        Pipeline(spec)
    (tmp_path / "m.xml").write_text("<net")
    with pytest.raises(PipelineError, match="is not an OpenVINO model"):
        Pipeline(spec)


def test_bf16_or_a_clear_refusal():
    if not has_bf16():
        with pytest.raises(EngineError, match="no bf16 instructions"):
            Pipeline(graphs.one_model(MODEL), precision="bf16")
        return
    with Pipeline(graphs.one_model(MODEL), precision="bf16") as pipeline:
        assert 1e-4 < np.abs(pipeline.run(X)["y"] - graphs.plain(MODEL, {"x": X})["y"]).max() < 0.05
        report = pipeline.plan().models["m"]
    assert (report.engine, report.precision) == ("openvino", "bf16")


def test_fastest_reports_every_candidate_and_remembers():
    with Pipeline(graphs.one_model(MODEL), precision="fastest") as pipeline:
        np.testing.assert_allclose(pipeline.run(X)["y"], graphs.plain(MODEL, {"x": X})["y"], atol=0.1)
        notes = pipeline.plan().models["m"].notes
    for candidate in ("int8 on onnxruntime", "bf16 on openvino", "original on openvino"):
        assert any(note.startswith(candidate) for note in notes)
    with Pipeline(graphs.one_model(MODEL), precision="fastest") as again:
        assert again.plan().models["m"].notes == notes


def run_script(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_telemetry_is_imported_and_nothing_is_written(tmp_path):
    (home := tmp_path / "home").mkdir()
    script = """
import sys, numpy as np, tightrope
sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.")) and print(event))
spec = {"inputs": {"x": "tensor"}, "models": {"m": {"path": sys.argv[1], "engine": "openvino"}},
        "nodes": {"y": {"op": "infer", "model": "m"}}}
tightrope.Pipeline(spec).run(np.ones((1, 4), np.float32))
print([name for name in sys.modules if "telemetry" in name or "openvino.tools" in name])
"""
    path = graphs.saved(graphs.scale(), tmp_path / "m.onnx")
    assert run_script(script, path, HOME=str(home), TIGHTROPE_CACHE=str(tmp_path / "cache"), CI="") == "[]\n"
    assert not any(home.iterdir())


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(EngineError, match=r"tightrope\[openvino\]"):
        Pipeline(graphs.one_model(MODEL), precision="bf16")
    with Pipeline(graphs.one_model(MODEL), precision="fastest") as pipeline:
        assert "tightrope[openvino]" in "".join(pipeline.plan().models["m"].notes)


@pytest.mark.slow
def test_a_model_larger_than_the_budget_is_cut_and_swapped(tmp_path):
    model = graphs.saved(graphs.layers(16, 1536), tmp_path / "m.onnx")  # 144 MiB
    (tmp_path / "p.yaml").write_text(json.dumps(graphs.one_model("m.onnx", engine="openvino")))
    (folder := tmp_path / "items").mkdir()
    for index in range(12):
        np.save(folder / f"{index}.npy", x := np.full((1, 1536), 0.1, np.float32))
    common = [tmp_path / "p.yaml", "--memory", "200MiB", "--threads", "2", "--json"]
    smallest = json.loads(watch([*COMMAND, "plan", *common]).stdout)["smallest_bytes"]["host"]
    done = watch([*COMMAND, "run", *common, folder, "--memory", smallest])
    assert done.status == 0, done.stderr
    assert done.peak <= smallest < 200 * MiB
    got = json.loads(done.stdout.splitlines()[-1])["outputs"]["y"]
    np.testing.assert_allclose(got, graphs.plain(model, {"x": x})["y"], atol=1e-4)


@pytest.mark.slow
def test_memory_falls_after_a_large_input_and_after_unloading(tmp_path):
    random = np.random.default_rng(0)
    weights = {"a": random.random((64, 3, 3, 3), np.float32), "b": random.random((64, 64, 1, 1), np.float32)}
    weights["w"] = random.random((64, 1 << 17), np.float32)  # 32 MiB
    nodes = [
        node("Conv", ["x", "a"], ["h"], pads=[1] * 4),
        node("Conv", ["h", "b"], ["i"]),
        node("ReduceMean", ["i"], ["m"], axes=[2, 3], keepdims=0),
        node("MatMul", ["m", "w"], ["y"]),
    ]
    path = graphs.saved(graphs.model(nodes, {"x": [1, 3, "h", "w"]}, {"y": [1, 1 << 17]}, weights), tmp_path / "m.onnx")
    script = """
import sys, numpy as np, psutil, tightrope
spec = {"inputs": {"x": "tensor"}, "models": {"m": {"path": sys.argv[1], "engine": "openvino", "variant": "whole"}},
        "nodes": {"y": {"op": "infer", "model": "m"}}}
runtime = tightrope.Runtime()
pipeline = tightrope.Pipeline(spec, runtime=runtime, threads=1)
for side in (64, 512, 64, 0, 64, 0, 64, 0):
    pipeline.run(np.ones((1, 3, side, side), np.float32)) if side else runtime.trim()
    print(psutil.Process().memory_info().rss >> 20)
"""
    first, _, after_large, *cycles = map(int, run_script(script, path).split())
    assert after_large < first + 16
    assert max(cycles[::2]) < first - 24


def test_first_runs_that_overlap_do_not_deadlock(tmp_path):
    # OpenVINO's first look at numpy imports it while holding a C++ lock. A slow import makes the runs meet there.
    script = """
import builtins, faulthandler, sys, time, numpy as np
from concurrent.futures import ThreadPoolExecutor
from tightrope.runtime.backends.openvino.model import CompiledModel, CompileRecipe
from tightrope.runtime.backends.measuring import NoBudgetCaller
model = CompiledModel(open(sys.argv[1], "rb").read(), CompileRecipe("f32", 2, [None]), 1, {}, 0)
model.load()
plain = builtins.__import__
builtins.__import__ = lambda name, *rest, **named: time.sleep(0.1 * (name == "numpy")) or plain(name, *rest, **named)
faulthandler.dump_traceback_later(30, exit=True)
print(*ThreadPoolExecutor(2).map(lambda x: model.run([x], NoBudgetCaller())[0].sum(), np.ones((2, 4), np.float32)))
"""
    (tmp_path / "m.onnx").write_bytes(graphs.scale(3.0, (4,)).SerializeToString())
    assert run_script(script, tmp_path / "m.onnx").split() == ["12.0", "12.0"]


def test_weights_are_held_once_and_what_is_dropped_comes_back(tmp_path):
    """A table stays in the file, whose pages are dropped after compiling. On the heap that would wipe them."""
    table = np.random.default_rng(0).random((12288, 1024), np.float32)
    nodes = [node("ArgMax", ["x"], ["rows"], axis=1, keepdims=0), node("Gather", ["table", "rows"], ["y"])]
    proto = graphs.model(nodes, {"x": [2, 12288]}, {"y": [2, 1024]}, {"table": table})
    path = graphs.saved(proto, tmp_path / "m.onnx")
    (tmp_path / "p.yaml").write_text(json.dumps(graphs.one_model(str(path), engine="openvino")))
    script = """
import sys, numpy as np, psutil, tightrope
x = np.zeros((2, 12288), np.float32)
x[0, 0] = x[1, -1] = 1
with tightrope.Pipeline.load(sys.argv[1]) as pipeline:
    before = psutil.Process().memory_info().rss
    np.save(sys.argv[2], pipeline.run(x)["y"])
    print(psutil.Process().memory_info().rss - before)
"""
    grown = int(run_script(script, tmp_path / "p.yaml", tmp_path / "y.npy"))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), table[[0, -1]])
    assert grown < table.nbytes * 0.75
