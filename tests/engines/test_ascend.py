"""Against the strict fake. The `npu` fixture also checks that no call was refused, and that nothing is left."""

import json
import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from support.graphs import layers, model, node, one_model, plain, scale
from support.vendors import FAKES, chain, om
from tightrope import BudgetError, EngineError, Pipeline, PipelineError, Runtime
from tightrope.runtime.backends.ascend.driver import AscendDriver
from tightrope.runtime.backends.ascend.memory import SPARE_BYTES, padded
from tightrope.runtime.backends.worker.driver import Spec

NPU = "ascend:0"
TO_DEVICE, TO_HOST = 1, 2


def rows(count, width, height=1):
    return list(np.random.default_rng(0).standard_normal((count, height, width), np.float32))


def through(item, *protos):
    for proto in protos:
        item = plain(proto, {"x": item})["y"]
    return item


@pytest.mark.slow
def test_two_models_take_turns_in_room_for_one(npu, tmp_path):
    a, b = layers(2, 384, seed=1), layers(3, 384, seed=2)
    spec = chain(a=om(a, tmp_path / "a.om", work=300_000), b=om(b, tmp_path / "b.om", work=200_000))
    with pytest.raises(BudgetError) as refusal:
        Pipeline(spec, memory={NPU: "1MiB"}, device=NPU)
    items = rows(100, 384)
    expected = through(np.concatenate(items), layers(2, 384, 1, rows=100), layers(3, 384, 2, rows=100))[:, None]
    for spare in (0, 400_000):  # With some to spare, lanes and windows of items share the slab.
        budget = refusal.value.smallest_bytes + spare
        assert budget < a.ByteSize() + b.ByteSize()
        npu.reset(capacity=budget)
        with Pipeline(spec, memory={NPU: budget}, device=NPU) as pipeline:
            results = [pipeline.run(items[0])]
            assert npu.calls["malloc"] == 1
            results += pipeline.map(items[1:]) if spare else map(pipeline.run, items[1:])
            loads = pipeline.stats().loads
        assert (npu.calls["malloc"], npu.calls["load_from_file"]) == (1, 0)
        assert npu.copies[TO_DEVICE] == npu.copies[TO_HOST] == 100
        assert min(loads["a"], loads["b"]) >= (2 if spare else 100)
        assert npu.leftovers() == npu.refusals == []
        np.testing.assert_allclose([each["y"] for each in results], expected, atol=1e-5)


def test_device_run_mode_policy_and_a_model_kept_off_the_disk(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_ACL_DEVICES", "2")
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    npu.run_mode = 0
    data = om(scale(), tmp_path / "m.om").read_bytes()
    spec = one_model(data, engine="ascend", cache=False, device="ascend:1", options={"allocation": "normal_only"})
    with Pipeline(spec) as pipeline:
        assert pipeline.run(np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]
        assert list(npu.contexts.values()) == [1]
    assert (set(npu.copies), npu.policies, npu.calls["load_from_mem_with_mem"]) == ({3}, {2}, 1)
    assert not list((tmp_path / "cache").rglob("answer.json"))


def test_a_boards_memory_counts_against_the_hosts_budget_too(npu, tmp_path):
    spec, smallest = one_model(om(scale(), tmp_path / "m.om", work=40_000_000), device=NPU), []
    for npu.run_mode in (1, 0):
        with pytest.raises(BudgetError) as refusal:
            Pipeline(spec, memory="16MiB")
        smallest.append(refusal.value.smallest_bytes)
    assert smallest[1] - smallest[0] == pytest.approx(40_000_000, rel=0.25)


def test_a_yuv_input_has_the_shape_of_its_buffer(npu, tmp_path):
    shape = [1, 6, 4, 1]
    proto = model([node("Identity", ["x"], ["y"])], {"x": shape}, {"y": shape}, dtype=TensorProto.UINT8)
    planes = np.arange(24, dtype=np.uint8).reshape(shape)
    with Pipeline(one_model(om(proto, tmp_path / "m.om", yuv=True))) as pipeline:
        np.testing.assert_array_equal(pipeline.run(planes)["y"], planes)


def test_a_signature_is_read_without_loading(npu, tmp_path):
    driver = AscendDriver(NPU)
    found = driver.describe(Spec(str(om(scale(), tmp_path / "m.om")), None, None, {}, {}, None, 1, None))
    driver.close()
    assert (list(found.inputs), found.outputs["y"].shape, npu.calls["malloc"]) == (["x"], [1, 4], 0)


def test_a_config_for_acl_is_passed_to_it(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_ACL_CONFIG", str(tmp_path / "missing.json"))
    with pytest.raises(PipelineError, match=r"acl\.init failed with 100003"):
        Pipeline(one_model(om(scale(), tmp_path / "m.om"), device=NPU))


def test_a_batch_is_padded_up_to_a_gear(npu, tmp_path):
    proto = layers(1, 16, rows="n")
    path = om(proto, tmp_path / "m.om", batches=[1, 4, 8])
    with Pipeline(one_model(path)) as pipeline:
        for count in (3, 1, 8, 5):
            (item,) = rows(1, 16, count)
            np.testing.assert_allclose(pipeline.run(item)["y"], through(item, proto), atol=1e-6)
        with pytest.raises(EngineError, match=r"9 is beyond the model's gears, \[1, 4, 8\]"):
            pipeline.run(np.ones((9, 16), np.float32))
    with Pipeline(one_model(path, batch=8)) as pipeline:
        results = [each["y"] for each in pipeline.map(rows(21, 16))]
    np.testing.assert_allclose(results, through(np.concatenate(rows(21, 16)), proto)[:, None], atol=1e-6)


def test_an_image_must_be_of_a_gear(npu, tmp_path):
    path = om(scale(shape=(1, 3, "h", "w")), tmp_path / "m.om", sizes=[[8, 8], [16, 24]])
    with Pipeline(one_model(path)) as pipeline:
        for size in ((8, 8), (16, 24)):
            item = np.random.default_rng(0).random((1, 3, *size), np.float32)
            np.testing.assert_array_equal(pipeline.run(item)["y"], 2 * item)
        with pytest.raises(EngineError, match="8x16 is not one of the model's gears; resize to one of 8x8, 16x24"):
            pipeline.run(np.ones((1, 3, 8, 16), np.float32))


def test_acl_manages_a_model_whose_sizes_cannot_be_queried(npu, tmp_path):
    free, fixed = layers(1, 16, rows="n"), layers(1, 16, seed=1, rows=5)
    spec = chain(a=om(free, tmp_path / "a.om", work=900_000, free=True), b=om(fixed, tmp_path / "b.om"))
    with Pipeline(spec) as pipeline:
        (item,) = rows(1, 16, 5)
        np.testing.assert_allclose(pipeline.run(item)["y"], through(item, free, fixed), atol=1e-6)
        plan = pipeline.plan()
        assert npu.used <= plan.peak_bytes[NPU]
    assert "ACL manages its memory" in str(plan)
    assert npu.calls["load_from_file"] == 1


def test_a_failed_call_is_named_and_leaks_nothing(npu, tmp_path):
    spec = one_model(om(scale(), tmp_path / "m.om"), device=NPU)
    loading = ["malloc", "load_from_file_with_mem", "get_desc", "get_input_dims_v2"]
    for call in (*loading, "memcpy", "add_dataset_buffer", "execute_async"):
        with Pipeline(spec) as pipeline:
            npu.failing[call] = 207001
            with pytest.raises(EngineError, match=rf"\.{call} failed with 207001 \(the device is out of memory"):
                pipeline.run(np.ones((1, 4), np.float32))
            assert pipeline.run(np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]
            assert (len(npu.models), len(npu.memory)) == (1, 1)
        assert npu.leftovers() == []


def test_state_on_the_device_survives_a_new_plan(npu, tmp_path):
    adding = model([node("Add", ["x", "h"], ["y"])], {"x": [1, 4], "h": [1, 4]}, {"y": [1, 4]})
    summing = one_model(om(adding, tmp_path / "sum.om"), device=NPU)
    summing["nodes"]["y"]["in"] = {"x": "x", "h": "h"}
    summing["state"] = {"h": {"shape": [1, 4], "next": "y"}}
    ones = np.ones((1, 4), np.float32)
    with Runtime() as runtime:
        first = Pipeline(summing, runtime=runtime)
        first.run(ones)
        second = Pipeline(one_model(om(layers(1, 256), tmp_path / "m.om"), device=NPU), runtime=runtime)
        second.run(np.ones((1, 256), np.float32))
        assert first.run(ones)["y"].tolist() == [[2] * 4]
        assert len(npu.memory) == 1


def test_whatever_adds_up_fits_the_slab(npu, tmp_path):
    path = om(scale(), tmp_path / "m.om", work=1000)
    spec, room = Spec(str(path), None, None, {}, {}, None, 1, None), 1 << 20

    @settings(max_examples=25)
    @given(
        st.lists(
            st.tuples(st.integers(0, 9), st.sampled_from([1, 63, 70_001, 150_000, 333_333])), min_size=10, max_size=40
        )
    )
    def check(steps):
        before, driver, live = npu.calls["malloc"], AscendDriver(NPU), {}
        driver.grant(room + SPARE_BYTES, [], [])
        hole = driver.memory.take(5000, lambda: None)
        session = driver.load(spec)
        driver.memory.release(hole)  # So that the model has to move too.
        for index, (name, nbytes) in enumerate(steps):
            if name in live:
                live.pop(name)[0].free()
            if sum(padded(each.size) for _, each in live.values()) + nbytes <= room + SPARE_BYTES * 2 // 3:
                content = np.random.default_rng(index).integers(0, 255, nbytes, np.uint8)
                live[name] = driver.upload(content), content
        assert all((tensor.download() == content).all() for tensor, content in live.values())
        assert session.run({"x": driver.upload(np.ones((1, 4), np.float32))})["y"].download().tolist() == [[2] * 4]
        assert npu.calls["malloc"] == before + 1
        session.close()
        driver.close()

    check()
    assert npu.copies[3] and npu.calls["load_from_file_with_mem"] > npu.calls["malloc"]


def test_in_a_worker_it_tears_down_and_finalises(tmp_path, monkeypatch):
    python = tmp_path / "python"  # Like CANN's set_env.sh, it puts pyACL on the path.
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{FAKES}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("FAKE_ACL_REPORT", os.fspath(report := tmp_path / "report.json"))
    a, b = layers(1, 16), layers(1, 16, seed=1)
    spec = chain(**{n: {"path": om(p, tmp_path / f"{n}.om"), "python": python} for n, p in {"a": a, "b": b}.items()})
    with Pipeline(spec, device=NPU) as pipeline:
        report.unlink()
        (item,) = rows(1, 16)
        np.testing.assert_allclose(pipeline.run(item)["y"], through(item, a, b), atol=1e-6)
        assert pipeline.stats().copies == 2
    assert json.loads(report.read_text()) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "ascend:5"}, r"acl\.rt\.set_device failed with 107001 \(there is no such device\)"),
        ({"device": "cpu"}, "use ascend:N"),
        ({"options": {"alocation": "huge_only"}}, "did you mean 'allocation'"),
        ({"precision": "int8", "device": NPU}, "cannot run .* in int8"),
    ],
)
def test_bad_settings(npu, tmp_path, settings, message):
    with pytest.raises((PipelineError, EngineError), match=message):
        Pipeline(one_model(om(scale(), tmp_path / "m.om"), **settings))
