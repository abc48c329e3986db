"""Which device is chosen, and what is said when one is missing."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from support.chains import A, X, chain
from support.graphs import one_model, plain
from support.strict_engine import WIDTH, StrictBackend, strict_model
from tightrope import EngineError, Pipeline, PipelineError, TensorType
from tightrope.runtime.backends.base import Device
from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.backends.ort.device.files import tensorrt_profile
from tightrope.runtime.backends.ort.device.providers import provider_for

MiB = 1 << 20


class Quick(StrictBackend):
    """A fake with hardware: `toy` is ten times as fast as the CPU, which takes a millisecond for each `add`."""

    @classmethod
    def devices(cls):
        return [Device("cpu"), Device("toy", memory_bytes=100 * MiB)]

    @classmethod
    def prepare(cls, job):
        facts = super().prepare(job)
        seconds = sum(each.recipe["add"] for each in facts.segments) / 1000
        return replace(facts, seconds=seconds if job.settings.device == "cpu" else seconds / 10)


@pytest.mark.parametrize(
    ("weights", "milliseconds", "memory", "chosen", "why"),
    [
        ([4], 5, None, "toy", "cpu takes 5 ms; toy takes 0.5 ms"),
        ([4], 0.01, None, "cpu", "for copies"),
        ([200], 5, None, "cpu", "toy has too little memory"),
        ([8] * 10, 0.5, {"toy": "20MiB"}, "cpu", "10.5 for loads"),
        ([8] * 10, 50, {"toy": "20MiB"}, "toy", "10.5 for loads"),
    ],
)
def test_auto_weighs_speed_copies_loads_and_room(weights, milliseconds, memory, chosen, why):
    spec = one_model("") | {"models": {"m": strict_model(weights, add=milliseconds, engine=f"{__name__}:Quick")}}
    with Pipeline(spec, memory=memory) as pipeline:
        report = pipeline.plan().models["m"]
        assert pipeline.run(np.zeros((1, WIDTH), np.float32))["y"][0, 0] == pytest.approx(milliseconds * len(weights))
    assert report.device == chosen and why in report.reason


def test_auto_never_picks_a_software_adapter(webgpu, monkeypatch):
    if "SOFTWARE" not in "".join(os.environ):
        pytest.skip("this adapter is hardware")
    monkeypatch.setattr(OrtBackend, "may_have_accelerators", lambda: True)  # As on a machine with a GPU's files.
    with Pipeline(chain({"device": webgpu}, {"device": "auto"})) as pipeline:
        report = pipeline.plan().models["b"]
    assert (report.device, report.reason) == ("cpu", "webgpu is a software adapter")


def test_a_model_that_names_no_device_follows_its_producer(device):
    with Pipeline(chain({"device": device})) as pipeline:
        report = pipeline.plan().models["b"]
    assert report.device == device and "made there, by a" in report.reason


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cuda:0", r"cannot use cuda:0: .*onnxruntime-gpu"),
        ("ascend:0", r"needs numpy 1.*compile the model to an \.om file"),
        ("NoSuchExecutionProvider", r"no NoSuchExecutionProvider.*`library`"),
        ("cuda", r"cannot use cuda:0"),
        ("gpu:0", r"did you mean 'cuda:0'"),
    ],
)
def test_a_missing_device_is_an_error_with_its_fix(name, said, absent):
    absent("cuda:0")
    with pytest.raises(EngineError, match=said):
        Pipeline(one_model(A), device=name)


def test_a_budget_for_a_place_that_does_not_exist_is_refused():
    with pytest.raises(PipelineError, match="no place 'hots' on this machine; did you mean 'host'"):
        Pipeline(one_model(A), memory={"hots": "1GiB"})


def test_a_misspelt_device_in_the_settings_is_refused():
    with pytest.raises(PipelineError, match="did you mean 'cpu'"):
        Pipeline(one_model(A) | {"devices": {"CPU": {"threads": 1}, "cuda:0": {}}})


def test_a_plugin_by_name_with_its_library(webgpu):
    import onnxruntime_ep_webgpu as plugin

    spec = one_model(A, options={"library": plugin.get_library_path(), "preferredLayout": "NCHW"})
    with Pipeline(spec, device=plugin.get_ep_name()) as pipeline:
        np.testing.assert_allclose(pipeline.run(X)["y"], plain(A, {"x": X})["y"], atol=1e-4)
    spec = one_model(A) | {"devices": {webgpu: {"options": {"preferredLayout": "sideways"}}}}
    with pytest.raises(EngineError, match="sideways"):
        Pipeline(spec, device=webgpu)


@pytest.mark.slow
def test_the_devices_command_and_a_missing_driver(webgpu, tmp_path):
    command = [sys.executable, "-c", "from tightrope.cli import main; main()"]
    listed = subprocess.run([*command, "devices"], capture_output=True, text=True, check=True).stdout
    assert "  cpu" in listed and "  webgpu" in listed
    (tmp_path / "m.onnx").write_bytes(A.SerializeToString())
    (tmp_path / "p.yaml").write_text(str(one_model("m.onnx")))
    broken = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "none.json")}
    done = subprocess.run(
        [*command, "plan", tmp_path / "p.yaml", "--device", webgpu], capture_output=True, text=True, env=broken
    )
    assert done.returncode == 2 and "cannot use webgpu" in done.stderr and "Traceback" not in done.stderr


def test_what_cuda_and_tensorrt_are_told():
    cuda = provider_for("cuda:1")
    asked = {"tensorrt": True, "gpu_mem_limit": 5, "session.x": 1, "trt_max_workspace_size": 7}
    (first, tensorrt), (second, rest) = cuda.chain(cuda.precision_options("fp16", asked) | asked)
    assert (first, second) == ("TensorrtExecutionProvider", "CUDAExecutionProvider")
    assert tensorrt.items() >= {"device_id": "1", "trt_fp16_enable": "True", "trt_max_workspace_size": "7"}.items()
    assert rest.items() >= {"device_id": "1", "gpu_mem_limit": "5"}.items()
    assert not any(key.startswith(("trt", "session", "tensorrt")) for key in rest)


def test_tensorrt_gets_its_profile_from_shapes_and_batch():
    inputs = {"t1": ("x", TensorType("float32", (None, 3, None))), "t2": ("k", TensorType("float32", (1,)))}
    profile = tensorrt_profile(inputs, {"x": (1, 3, "32..640")}, 8)
    assert list(profile.values()) == ["t1:1x3x32", "t1:8x3x640", "t1:8x3x640"]
    assert tensorrt_profile(inputs, {}, 8) == {}
