"""The real library on the CPU, under Python 3.7; then newer features and devices, against the strict fake."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from support.data import ROOT
from support.graphs import layers, model, node, one_model, plain, saved, scale
from support.memory import MiB, watch
from support.vendors import MINDSPORE_PYTHON, chain, mindir, needs_mindspore
from tightrope import EngineError, Pipeline, PipelineError

REAL = {"engine": "mindspore", "python": MINDSPORE_PYTHON}
CONVERT = """
import sys, mindspore_lite as lite
for kind in (lite.ModelType.MINDIR, lite.ModelType.MINDIR_LITE):
    converter = lite.Converter()
    converter.save_type = kind
    converter.convert(lite.FmkType.ONNX, sys.argv[1], sys.argv[1][:-5])
"""


def convolution(side, channels=4):
    weights = {"w": np.random.default_rng(0).standard_normal((channels, 3, 3, 3), np.float32)}
    nodes = [node("Conv", ["x", "w"], ["c"], kernel_shape=[3, 3], pads=[1] * 4), node("Relu", ["c"], ["y"])]
    return model(nodes, {"x": [1, 3, side, side]}, {"y": [1, channels, side, side]}, weights, opset=13)


@needs_mindspore
def test_real_files_run_with_onnx_and_agree_with_all_onnx(tmp_path):
    first, last = layers(3, 64, rows="n"), layers(2, 64, seed=1, rows="n")
    source = saved(first, tmp_path / "first.onnx")
    subprocess.run([MINDSPORE_PYTHON, "-c", CONVERT, source], check=True, capture_output=True)
    (tmp_path / "lite.ini").write_text("\ufeff[common]\r\nnote=kept\r\n")
    options = {"affinity": "none", "parallel_operators": 1, "config_file": tmp_path / "lite.ini"}
    mixed = chain(
        a={"path": source.with_suffix(".mindir"), "python": MINDSPORE_PYTHON, "options": options},
        b=last,
        c={"data": source.with_suffix(".ms").read_bytes(), "cache": False, **REAL},
    )
    items = [np.random.default_rng(rows).standard_normal((rows, 64), np.float32) for rows in (1, 5, 2, 5, 1)]
    with Pipeline(mixed) as pipeline, Pipeline(chain(a=first, b=last, c=first)) as all_onnx:
        for found, expected in zip(list(pipeline.map(items)), all_onnx.map(items), strict=True):
            np.testing.assert_allclose(found["y"], expected["y"], atol=1e-4)


@needs_mindspore
def test_real_conversion_of_a_convolution_that_states_no_strides():
    item = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    with Pipeline(one_model(convolution(8), **REAL)) as pipeline:
        np.testing.assert_allclose(pipeline.run(item)["y"], plain(convolution(8), {"x": item})["y"], atol=1e-4)


@needs_mindspore
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"group": "g"}}, "2.0.0 has no model groups"),
        ({"device": "ascend:0"}, r"cannot (build|convert) it"),
    ],
)
def test_what_the_real_one_lacks_is_named(settings, message):
    with pytest.raises(PipelineError, match=message):
        Pipeline(one_model(scale(), **REAL, **settings))


@needs_mindspore
def test_both_processes_together_keep_the_smallest_budget(tmp_path):
    paths = {
        name: str(saved(layers(2, 1024, seed, rows=512), tmp_path / f"{name}.onnx")) for seed, name in enumerate("ab")
    }
    spec = chain(**{name: {"path": path, **REAL} for name, path in paths.items()})
    spec["nodes"]["mean"], spec["outputs"] = {"op": "mean", "axis": 1}, ["mean"]
    (tmp_path / "p.yaml").write_text(json.dumps(spec))
    for index in range(5):
        np.save(tmp_path / f"{index}.npy", np.full((512, 1024), index / 9, np.float32))
    command = [sys.executable, "-c", "from tightrope.cli import main; main()", "run", tmp_path / "p.yaml"]
    command += [*sorted(tmp_path.glob("*.npy")), "--json", "--memory"]
    budget = int(re.search(r"smallest budget that works is (\d+)MiB", watch([*command, "200MiB"], 0.1).stderr)[1])
    run = watch([*command, f"{budget}MiB"])
    assert (run.status, len(run.stdout.splitlines())) == (0, 5), run.stderr
    assert run.peak + 200 * MiB < run.peak_together <= budget * MiB < run.peak_together * 1.25


@needs_mindspore
def test_every_driver_imports_under_the_old_python():
    files = [each for each in ROOT.glob("runtime/**/*.py") if re.search("keep to Python 3.7", each.read_text(), re.I)]
    modules = [".".join(each.relative_to(ROOT).with_suffix("").parts) for each in files]
    script = "import main; main._import_from_parent(); " + "; ".join(f"import tightrope.{each}" for each in modules)
    assert len(modules) > 10
    subprocess.run([MINDSPORE_PYTHON, "-B", "-c", script], cwd=ROOT / "runtime/backends/worker", check=True)


def run_once(spec, shape=(1, 4), **options):
    with Pipeline(spec, **options) as pipeline:
        return pipeline.run(np.ones(shape, np.float32))["y"]


def test_precision_modes(lite, tmp_path):
    spec = one_model(mindir(scale(), tmp_path / "m.mindir"))
    ascend = {"original": "enforce_origin", "prefer_fp32": "preferred_fp32", "fastest": "preferred_optimal"}
    ascend |= {"fp32": "enforce_fp32", "fp16": "enforce_fp16"}
    cases = [("cuda:1", "gpu", "prefer_fp16", "preferred_fp16"), *(("ascend:1", "ascend", *e) for e in ascend.items())]
    for device, target, precision, mode in cases:
        run_once(spec, device=device, precision=precision)
        context = lite.builds[-1].context
        chosen = getattr(context, target)
        assert (context.target, chosen.precision_mode, chosen.device_id) == ([target], mode, 1)


def test_context_and_config_with_paths_from_the_pipeline(lite, tmp_path):
    mindir(scale(), tmp_path / "m.mindir")
    (tmp_path / "lite.ini").write_text("[ascend_context]\nrank_table_file=a\nKept=1\n")
    options = {"provider": "ge", "rank_id": 3, "affinity": "little_cores", "parallel_operators": 2}
    options |= {
        "config_file": "lite.ini",
        "weight_path": "m.mindir",
        "config": {"ascend_context": {"rank_table_file": "b"}},
    }
    (tmp_path / "p.yaml").write_text(json.dumps(one_model("m.mindir", device="ascend:0", options=options)))
    run_once(tmp_path / "p.yaml")
    ascend, cpu = lite.builds[-1].context.ascend, lite.builds[-1].context.cpu
    assert (ascend.provider, ascend.rank_id, cpu.thread_affinity_mode, cpu.inter_op_parallel_num) == ("ge", 3, 2, 2)
    assert lite.builds[-1].config == {
        "ascend_context": {"rank_table_file": "b", "Kept": "1"},
        "model_file": {"mindir_path": str(tmp_path / "m.mindir")},
    }


@pytest.mark.parametrize(
    ("device", "axis", "config"),
    [
        (
            "cuda:0",
            "1..8",
            {
                "input_shape": "x:[-1,1,1,4];k:[4];z:[-1,1,1,4]",
                "dynamic_dims": "[1~8];[];[1~8]",
                "opt_dims": "[2];[];[8]",
            },
        ),
        (
            "ascend:0",
            [1, 2, 8],
            {"input_shape": "x:[-1,1,1,4];z:[-1,1,1,4]", "dynamic_dims": "[1],[2],[8];[1],[2],[8]"},
        ),
    ],
)
def test_dynamic_shapes_beside_a_fixed_one(lite, device, axis, config):
    free = ["n", 1, 1, 4]
    proto = model([node("Sum", ["x", "k", "z"], ["y"])], {"x": free, "k": [4], "z": free}, {"y": free})
    settings = {"engine": "mindspore", "device": device, "options": {"optimal_dims": {"x": [2, 1, 1, 4]}}}
    spec = one_model(proto, **settings, shapes={"x": [axis, 1, 1, 4], "k": [4], "z": [axis, 1, 1, 4]})
    spec["inputs"]["k"], spec["nodes"]["y"]["in"] = "tensor", {"x": "x", "k": "k", "z": "x"}
    with Pipeline(spec) as pipeline:
        result = pipeline.run({"x": np.ones((2, 1, 1, 4), np.float32), "k": np.ones(4, np.float32)})
    assert result["y"].ravel().tolist() == [3] * 8
    assert list(lite.builds[-1].config.values()) == [config]


@pytest.mark.parametrize("shape", [[[1, 2], 4], [[1, 2], 3, [8, 16], [8, 16]], [1, 3, 8, [8, 16]]])
def test_shapes_that_ascend_cannot_take_are_refused(lite, shape):
    proto = scale(shape=[f"axis{axis}" for axis in range(len(shape))])
    with pytest.raises(PipelineError, match="only an input with four axes vary"):
        Pipeline(one_model(proto, engine="mindspore", device="ascend:0", shapes={"x": shape}))


def test_onnx_for_ascend_is_converted_in_the_precision_that_was_asked_for(lite):
    run_once(one_model(scale(), engine="mindspore", device="ascend:0"))
    assert lite.builds[-1].compiled == "enforce_origin"


@pytest.mark.parametrize("share", ["workspace", "weights"])
def test_a_group_hands_tensors_over_on_the_device(lite, tmp_path, share):
    options = {"group": "pair", "share": share, "provider": "ge"}
    models = {name: {"path": mindir(scale(), tmp_path / f"{name}.mindir"), "options": options} for name in "ab"}
    assert run_once(chain(**models), device="ascend:0").tolist() == [[4] * 4]
    (group,) = lite.groups
    assert [each.group for each in lite.builds] == [group, group]
    assert lite.reads == 1


def test_strict_half_precision_is_refused_on_the_cpu(lite, tmp_path):
    with pytest.raises(EngineError, match=r"cannot run .* in fp16 on cpu"):
        Pipeline(one_model(mindir(scale(), tmp_path / "m.mindir"), precision="fp16"))
