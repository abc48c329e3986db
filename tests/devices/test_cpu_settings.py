"""Cores, parallel operators and custom operators."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from support.chains import A, X
from support.graphs import model, node, one_model, plain, saved
from tightrope import EngineError, Pipeline, PipelineError, Runtime


def threads():
    return {int(each.name) for each in Path("/proc/self/task").iterdir()}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins threads")
def test_cores_pin_lanes_and_engine_threads_but_not_the_caller():
    allowed, seen = os.sched_getaffinity(0), []
    spec = one_model(A)
    spec["nodes"]["look"] = {"op": "python", "call": lambda y: seen.append(os.sched_getaffinity(0)) or y}
    with Runtime() as runtime:
        free = Pipeline(spec, runtime=runtime)
        pinned = Pipeline(spec | {"devices": {"cpu": {"cores": [max(allowed)], "threads": 2}}}, runtime=runtime)
        before = threads()
        for _ in range(3):  # Later runs are quick, which would otherwise put them on this thread.
            pinned.run(X)
        started = [os.sched_getaffinity(each) for each in threads() - before]
        free.submit(X).result()
    assert len(started) >= 2 and all(each == {max(allowed)} for each in started)
    assert seen == [{max(allowed)}] * 3 + [allowed]
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.slow
def test_parallel_operators_get_threads_and_the_same_answer():
    counts = []
    for options in ({}, {"parallel_ops": 4}):
        with Pipeline(one_model(A) | {"devices": {"cpu": {"options": options}}}, threads=1) as pipeline:
            before = threads()
            np.testing.assert_allclose(pipeline.run(X)["y"], plain(A, {"x": X})["y"], atol=1e-5)
            counts.append(len(threads() - before))
    assert counts[1] > counts[0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"options": {"paralel_ops": 2}}, "did you mean 'parallel_ops'"),
        ({"options": {"parallel_ops": True}}, "how many"),
        ({"options": {"custom_ops": "none.so"}}, "none.so.*not a file"),
        ({"cores": [9999]}, "cores"),
    ],
)
def test_bad_settings_are_refused(settings, said):
    with pytest.raises(PipelineError, match=said):
        Pipeline(one_model(A) | {"devices": {"cpu": settings}})


@pytest.mark.slow
def test_a_library_of_custom_operators_beside_the_pipeline(tmp_path):
    if not (package := find_spec("onnxruntime_extensions")) and not os.environ.get("TIGHTROPE_TEST_ALL"):
        pytest.skip("onnxruntime-extensions has the operators")
    shutil.copy(next(Path(package.origin).parent.glob("_extensions_pydll*.so")), tmp_path / "ops.so")
    (tmp_path / "junk.so").write_text("not a library")
    custom = model([node("NegPos", ["x"], ["y", "z"], domain="ai.onnx.contrib")], {"x": [1, 2]}, {"y": [1, 2]})
    custom.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    saved(custom, tmp_path / "m.onnx")
    (tmp_path / "p.yaml").write_text(str(one_model("m.onnx", options={"custom_ops": "ops.so"})))
    with Pipeline.load(tmp_path / "p.yaml") as pipeline:
        assert pipeline.run(np.float32([[-1, 2]]))["y"].tolist() == [[-1, 0]]
    with pytest.raises((EngineError, PipelineError), match=r"cannot load the operators in .*junk\.so"):
        Pipeline.load(tmp_path / "p.yaml", set={"models.m.options.custom_ops": "junk.so"})
