"""Kernels do nothing on the stand-in, so these models only move bytes. That is enough to follow every tensor."""

import ctypes
import gc
import sys

import numpy as np
import pytest
from onnx import TensorProto

from support.command import written
from support.graphs import layers, model, node, one_model, saved
from support.memory import MiB, watch
from support.vendors import chain
from tightrope import EngineError, Pipeline, PipelineError
from tightrope.schemas.dtypes import DTYPES

GPU = "cuda:0"


class Counters:
    """What the stand-in has counted since this was made."""

    def __init__(self):
        gc.collect()
        library = ctypes.CDLL("libcuda.so.1")
        self._used, self._peak, self._allocations = (
            ctypes.c_size_t.in_dll(library, f"stand_in_{name}") for name in ("used", "peak", "allocations")
        )
        self._before = self._peak.value = self._used.value
        self._allocations.value = 0

    used = property(lambda self: self._used.value - self._before)
    peak = property(lambda self: self._peak.value - self._before)
    allocations = property(lambda self: self._allocations.value)


def copying(shape, dtype=TensorProto.FLOAT):
    return model([node("Identity", ["x"], ["y"])], {"x": list(shape)}, {"y": list(shape)}, dtype=dtype)


def numbers(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)


@pytest.mark.parametrize("models", ["a", "ab"])
def test_growing_inputs_keep_the_budget_and_closing_frees_it(models):
    counted = Counters()
    spec = chain(**{name: {"data": copying([name])} for name in models})
    with Pipeline(spec, device=GPU, memory={GPU: "128MiB"}) as pipeline:
        for mebibytes in (0.5, 1, 2, 3, 5, 8, 12, 17, 21, 26, 26, 0.5):
            item = numbers(int(mebibytes * MiB) // 4)
            assert np.array_equal(pipeline.run(item)["y"], item)
        assert counted.used < 16 * MiB
    print(f"peak {counted.peak / MiB:.1f} MiB, and {counted.used} bytes after closing")
    assert 52 * MiB <= counted.peak <= 128 * MiB
    assert counted.used == 0


def test_many_items_at_once_keep_the_budget_and_one_too_large_fails_alone():
    counted = Counters()
    sizes = np.random.default_rng(0).integers(1, 3 * MiB, 40)
    with Pipeline(one_model(copying("n")), device=GPU, memory={GPU: "64MiB"}) as pipeline:
        with pytest.raises(Exception, match=GPU):
            pipeline.run(numbers(10 * MiB))
        results = pipeline.map(numbers(size, start) for start, size in enumerate(sizes))
        for start, (size, result) in enumerate(zip(sizes, results, strict=True)):
            assert np.array_equal(result["y"], numbers(size, start))
    assert 24 * MiB < counted.peak <= 64 * MiB
    assert counted.used == 0


def test_tensors_are_used_again():
    spec = chain(a={"data": copying([1, 150_000])}, b={"data": copying([1, 150_000])})
    with Pipeline(spec, device="cuda") as pipeline:
        kept = pipeline.run(numbers(150_000, -1)[None], on_device=True)["y"]
        pipeline.run(numbers(150_000)[None])
        counted = Counters()
        for start in range(20):
            assert pipeline.run(numbers(150_000, start)[None])["y"][0, 0] == start
        assert counted.allocations == 0
    assert (kept.place, kept.numpy()[0, 0]) == (GPU, -1)


def test_a_tensor_that_was_lent_is_not_used_again():
    import onnxruntime

    with Pipeline(one_model(copying([8])), device=GPU) as pipeline:
        borrowed = onnxruntime.OrtValue.from_dlpack(pipeline.run(numbers(8), on_device=True)["y"])
        for _ in range(3):
            pipeline.run(numbers(8, 100))
        assert borrowed.numpy().tolist() == pipeline.run(borrowed)["y"].tolist() == list(range(8))


def test_every_dtype_and_a_scalar_and_an_empty_tensor():
    declared = {name: (element.onnx, ["n"]) for name, element in DTYPES.items()}
    declared |= {"scalar": (TensorProto.FLOAT, []), "empty": (TensorProto.FLOAT, ["m", 3])}
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in declared]
    spec = {
        "inputs": dict.fromkeys(declared, "tensor"),
        "models": {"m": {"data": model(nodes, declared, {f"{name}_out": kind for name, kind in declared.items()})}},
        "nodes": {"y": {"op": "infer", "model": "m", "in": {name: name for name in declared}}},
    }
    item = {name: np.arange(5).astype(name) for name in DTYPES}
    item |= {"scalar": np.array(7, np.float32), "empty": np.zeros((0, 3), np.float32)}
    with Pipeline(spec, device=GPU) as pipeline:
        result = pipeline.run(item)["y"]
    for name, array in item.items():
        np.testing.assert_array_equal(result[f"{name}_out"], array, strict=True)


def test_weights_that_do_not_fit_pass_through(tmp_path):
    counted = Counters()
    path = saved(layers(12, 1024), tmp_path / "m.onnx")
    with Pipeline(one_model(path), device=GPU, memory={GPU: "32MiB"}) as pipeline:
        assert len(list(pipeline.map([np.ones((1, 1024), np.float32)] * 6))) == 6
    assert 8 * MiB < counted.peak <= 32 * MiB
    assert counted.used == 0


# The stand-in has no file in /dev, without which `auto` would not look for a GPU.
WITH_A_DEVICE_FILE = """
from tightrope.runtime.backends import identity
identity.accelerator_nodes = lambda: ["/dev/nvidia0"]
from tightrope.cli import main
main()
"""


def test_auto_leaves_a_gpu_that_the_hosts_budget_cannot_pay_for(tmp_path):
    pipeline = written(one_model(saved(layers(1, 64), tmp_path / "m.onnx")), tmp_path / "p.yaml")
    plan = [sys.executable, "-c", WITH_A_DEVICE_FILE, "plan", pipeline]
    ample = watch(plan, interval=0.1)
    assert "cuda:0 takes" in ample.stdout and "onnxruntime:" not in ample.stderr
    tight = watch([*plan, "--memory", "112MiB"], interval=0.1)
    assert "on cpu" in tight.stdout and "on the host, where the budget leaves" in tight.stdout, tight.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"enable_cuda_graph": True}, "would give wrong answers"),
        ({"tensorrt": True, "trt_cuda_graph_enable": "True"}, "would give wrong answers"),
        ({"tensorrt": True}, "libraries of TensorRT"),
    ],
)
def test_options_that_cannot_work(options, said):
    with pytest.raises((EngineError, PipelineError), match=said):
        Pipeline(one_model(copying([4]), options=options), device=GPU)
