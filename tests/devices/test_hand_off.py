"""Tensors stay on a real device, from one model to the next."""

import json
import sys
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from support.chains import TOP_K, TOP_K_BYTES, WIDTH, A, B, X, chain, copies_in
from support.graphs import layers, model, node, one_model, plain, saved
from support.memory import MiB, watch
from tightrope import BudgetError, EngineError, InputError, Pipeline, TightropeError


def assert_same_choices(got, expected):
    assert [each.index for each in got] == [each.index for each in expected]
    assert [each.score for each in got] == pytest.approx([each.score for each in expected], rel=1e-4)


@pytest.fixture(scope="module")
def on_cpu():
    with Pipeline(chain(last=TOP_K), device="cpu") as pipeline:
        return pipeline.run(X)["best"]


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """Watches onnxruntime itself: each call that copies between host and device, and every session's profile."""

    class Watcher:
        def __init__(self):
            self.up, self.down, self.sessions = [], [], []

        def nodes(self):
            events = [each for session in self.sessions for each in json.load(open(session.end_profiling()))]  # noqa: PTH123, SIM115
            return Counter((e["args"]["provider"], e["args"]["op_name"]) for e in events if e["cat"] == "Node")

    watcher, value, binding = Watcher(), onnxruntime.OrtValue, onnxruntime.IOBinding

    def spy(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **named: (note(*args), real(*args, **named))[1])

    def profiled(session, source, options, *_):
        if isinstance(source, str):  # Not the trivial model that opens the device.
            options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / f"p{len(watcher.sessions)}")
            watcher.sessions.append(session)

    def bound(_, name, tensor):
        assert tensor.device_name() != "cpu"

    spy(value, "update_inplace", lambda _, data: isinstance(data, np.ndarray) and watcher.up.append(data.nbytes))
    spy(value, "numpy", lambda tensor: watcher.down.append(tensor.tensor_size_in_bytes()))
    spy(onnxruntime, "copy_tensors", lambda sources, _: watcher.down.append(sources[0].tensor_size_in_bytes()))
    spy(onnxruntime.InferenceSession, "__init__", profiled)
    spy(binding, "bind_ortvalue_input", bound)
    spy(binding, "bind_ortvalue_output", bound)
    for name in ("bind_cpu_input", "copy_outputs_to_cpu"):
        spy(binding, name, lambda *_: pytest.fail("a tensor went through the host"))
    return watcher


def without_fences(sizes):
    """On WebGPU, reading four bytes is the only way to wait for the queue."""
    return sorted(size for size in sizes if size != 4)


@pytest.mark.slow
def test_only_the_input_goes_up_and_only_the_result_comes_down(device, on_cpu, engine):
    with Pipeline(chain(last=TOP_K), device=device) as pipeline:
        assert_same_choices(pipeline.run(X)["best"], on_cpu)
        stats = pipeline.stats()
        assert (stats.bytes_to_device, stats.bytes_to_host) == (X.nbytes, TOP_K_BYTES)
        assert stats.loads == {"a": 1, "b": 1}
        assert [step.place for step in copies_in(pipeline)] == [device, "host", "host"]
        engine.up.clear()  # The first run also sent the weights.
        engine.down.clear()
        pipeline.run(X)
        assert (engine.up, without_fences(engine.down)) == ([X.nbytes], [5 * 4, 5 * 8])
        ran = engine.nodes()
    assert sum(count for (_, op), count in ran.items() if op == "TopK") == 2
    assert not [(provider, op) for provider, op in ran if provider.startswith("CPU") or op.startswith("Memcpy")]


def test_an_output_outlives_its_unloaded_producer(device, on_cpu, engine):
    with Pipeline(chain(last=TOP_K), device=device) as pipeline:
        budget = pipeline.plan().smallest_bytes[device] + MiB // 2
    with Pipeline(chain(last=TOP_K), device=device, memory={device: budget}) as pipeline:
        engine.down.clear()
        assert_same_choices(pipeline.run(X)["best"], on_cpu)
        assert pipeline.stats().unloads["a"] == 1  # Before b ran, and so while its output lived.
        assert_same_choices(pipeline.run(X)["best"], on_cpu)
        stats = pipeline.stats()
    assert stats.loads == {"a": 2, "b": 2}
    assert (stats.bytes_to_device, stats.bytes_to_host) == (2 * X.nbytes, 2 * TOP_K_BYTES)
    assert without_fences(engine.down) == [20, 20, 40, 40]
    assert stats.peak_bytes[device] <= budget


def test_a_device_then_the_cpu_makes_one_copy_between_them(device, on_cpu, engine):
    with Pipeline(chain({"device": device}, {"device": "cpu"}, last=TOP_K)) as pipeline:
        assert_same_choices(pipeline.run(X)["best"], on_cpu)
        _, between = copies_in(pipeline)
        stats = pipeline.stats()
    assert "b runs on cpu" in between.detail
    assert (stats.copies, stats.bytes_to_host, without_fences(engine.down)) == (2, 4 * WIDTH, [4 * WIDTH])


def test_many_items_in_several_lanes(device):
    items = [X * scale for scale in np.linspace(-1, 1, 24, dtype=np.float32)]
    with Pipeline(chain(), device=device, threads=2) as pipeline:
        for item, result in zip(items, pipeline.map(items), strict=True):
            np.testing.assert_allclose(result["b"], plain(B, {"x": plain(A, {"x": item})["y"]})["y"], atol=1e-4)


@pytest.mark.slow
def test_a_model_larger_than_the_device_streams_through_it_and_the_host_pays(webgpu, tmp_path):
    """In a process of its own, since the software driver's memory is resident memory."""
    large, x = layers(12, 1024), np.ones((1, 1024), np.float32)  # 48 MiB.
    (tmp_path / "p.yaml").write_text(json.dumps(one_model(str(saved(large, tmp_path / "m.onnx")))))
    (tmp_path / "items").mkdir()
    for index in range(5):
        np.save(tmp_path / "items" / f"{index}.npy", x)

    def tightrope(verb, *more):
        command = [sys.executable, "-c", "from tightrope.cli import main; main()", verb, tmp_path / "p.yaml", *more]
        done = watch([*command, "--json", "--device", webgpu, "--memory", f"{webgpu}=12MiB"])
        assert done.status == 0, done.stderr
        return done

    plan = json.loads(tightrope("plan").stdout)
    assert plan["models"]["m"]["segments"] >= 6 and plan["fixed_bytes"]["host"][webgpu] >= 8 * MiB
    budget = plan["smallest_bytes"]["host"]
    done = tightrope("run", tmp_path / "items", "--memory", budget)
    assert done.peak <= budget
    last = json.loads(done.stdout.splitlines()[-1])
    np.testing.assert_allclose(last["outputs"]["y"], plain(large, {"x": x})["y"], atol=1e-3)


def test_too_small_a_device_budget_is_refused_by_place(device):
    with pytest.raises(BudgetError, match=f"on {device} is too little") as refused:
        Pipeline(chain(), device=device, memory={device: "1MiB"})
    assert refused.value.place == device
    with Pipeline(chain(), device=device, memory={device: refused.value.smallest_bytes + 16 * MiB}) as pipeline:
        assert pipeline.run(X)["b"].shape == (1, WIDTH)


def test_state_stays_on_the_device_and_survives_a_failed_item(device):
    total = model([node("Add", ["x", "h"], ["y"])], {"x": [1, 4], "h": [1, 4]}, {"y": [1, 4]})
    spec = one_model(total) | {"state": {"h": {"shape": [1, 4], "initial": 1, "next": "y.y"}}}
    spec["nodes"]["y"]["in"] = {"x": "x", "h": "h"}
    x = np.ones((1, 4), np.float32)
    with Pipeline(spec, device=device) as pipeline:
        assert [pipeline.run(x)["y"][0, 0] for _ in range(3)] == [2, 3, 4]
        with pytest.raises(InputError):
            pipeline.run(np.ones(3, np.float32))
        assert pipeline.run(x)["y"][0, 0] == 5
        assert pipeline.stats().bytes_to_device == (4 + 1) * x.nbytes  # The initial value goes once.
        with pipeline.stream() as stream:
            assert stream.run(x)["y"][0, 0] == 2


def test_batches_run_on_the_device_with_shapes_that_vary(device):
    batched = layers(1, 8, rows=None)
    items = [np.full((rows, 8), rows / 10, np.float32) for rows in (1, 3, 6, 1, 2)]
    with Pipeline(one_model(batched, batch=4), device=device) as pipeline:
        for item, result in zip(items, pipeline.map(items), strict=True):
            np.testing.assert_allclose(result["y"], plain(batched, {"x": item})["y"], atol=1e-4)
        stats = pipeline.stats()
        assert stats.bytes_to_device == stats.bytes_to_host == sum(item.nbytes for item in items)
        assert "joined on the host" in pipeline.plan().models["m"].reason


def test_running_out_of_device_memory_fails_that_item_alone(device):
    nodes = [node("Expand", ["x", "size"], ["wide"]), node("ReduceMax", ["wide"], ["y"])]
    spec = one_model(model(nodes, {"x": [1, 1], "size": (TensorProto.INT64, [2])}, {"y": [1, 1]}))
    spec["inputs"]["size"] = "tensor"
    spec["nodes"]["y"]["in"] = {"x": "x", "size": "size"}
    items = [{"x": np.float32([[7]]), "size": np.array([side, side])} for side in (2, 1 << 19, 3)]
    with Pipeline(spec, device=device) as pipeline:
        first, failed, last = pipeline.map(items, errors="return")
    assert isinstance(failed, TightropeError) and device in str(failed)
    assert first["y"].item() == last["y"].item() == 7


def test_nodes_that_fall_back_to_the_cpu_are_in_the_plan(webgpu):
    rounding = model([node("Round", ["x"], ["r"]), node("Neg", ["r"], ["y"])], {"x": [1, 2]}, {"y": [1, 2]})
    with Pipeline(one_model(rounding), device=webgpu) as pipeline:
        assert "on the CPU, with copies of its own: 1 Round" in str(pipeline.plan())
        assert pipeline.run(np.float32([[1.2, 2.7]]))["y"].tolist() == [[-1, -3]]


def test_precisions_on_a_device(device):
    with Pipeline(one_model(A, precision="prefer_fp16"), device=device) as pipeline:
        report = pipeline.plan().models["m"]
        error = np.abs(pipeline.run(X)["y"] - plain(A, {"x": X})["y"]).max()
    assert report.precision == "fp16" and 1e-5 < error < 0.05
    with pytest.raises(EngineError, match=f"cannot run it in bf16 on {device}"):
        Pipeline(one_model(A, precision="bf16"), device=device)
