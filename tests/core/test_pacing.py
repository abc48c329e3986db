"""Lanes, cores for a lone item and batches follow what was timed. No test here depends on how long anything takes."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.graphs import layers, model, node, one_model, saved
from support.strict_engine import WIDTH, strict_model
from tightrope import Pipeline
from tightrope.runtime.preparing import stage
from tightrope.schemas.facts import Timing


@pytest.mark.parametrize(
    ("seconds", "scaling", "lanes", "sessions"),
    [
        (0.5, None, 4, 2),
        (0.5, (1.8, 1.9), 4, 2),
        (0.5, (1.9, 1.2), 1, 1),  # Two runs get in each other's way.
        (0.01, (1.9, 1.2), 4, 2),  # The same, but the work around so quick a model matters more.
        (0.5, (1.0, 1.9), 4, 1),  # Its operators cannot be divided between threads.
    ],
)
def test_lanes_and_cores(seconds, scaling, lanes, sessions):
    spec = {**one_model(b""), "models": {"m": strict_model([50], seconds=seconds, scaling=scaling)}}
    with Pipeline(spec, threads=4) as pipeline:
        plan = pipeline.plan()
        assert pipeline.run(np.zeros((1, WIDTH), np.float32))["y"][0, 0] == 1
    assert (plan.lanes, plan.threads) == (lanes, 4 // lanes)
    assert (plan.peak_bytes["host"] - sum(plan.fixed_bytes["host"].values())) // (50 << 20) == sessions
    assert ("two cores ran it" in str(plan)) == bool(scaling)


def test_a_batch_that_is_no_faster_is_not_used(monkeypatch):
    monkeypatch.setattr(stage, "timing_of", lambda *_: Timing(best_batch=2))
    size = [node("Shape", ["x"], ["n"]), node("Expand", ["n", "n"], ["y"])]
    with Pipeline(one_model(model(size, {"x": ["b"]}, {"y": (TensorProto.INT64, ["b"])}), batch=8)) as pipeline:
        assert pipeline.run(np.zeros(5, np.float32))["y"].tolist() == [2, 2, 2, 2, 1]
        assert "batches of 2" in str(pipeline.plan())


@pytest.mark.slow
def test_a_model_is_timed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path))
    proto = layers(4, 1024)
    for value in (*proto.graph.input, *proto.graph.output):  # 1.7 GFLOP a row: between 2 ms and 2 s on any core.
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, ["batch", 200, 1024]))
    spec = one_model(saved(proto, tmp_path / "m.onnx"), variant="cut", batch=2)
    x = np.ones((3, 200, 1024), np.float32)
    stamps = []
    for _ in range(2):
        with Pipeline(spec) as pipeline:
            assert pipeline.run(x)["y"].shape == x.shape
        stamps.append([each.stat().st_mtime_ns for each in tmp_path.glob("*/timings/*/answer.json")])
    assert len(stamps[0]) == 1 and stamps[0] == stamps[1]


def test_lanes_get_more_work_memory_than_the_sum_of_their_runs_if_there_is_room():
    spec = {**one_model(b""), "models": {"m": strict_model([1], work=8)}}
    with Pipeline(spec, threads=2) as pipeline:
        assert pipeline.plan().fixed_bytes["host"]["work memory"] >= 20 << 20
