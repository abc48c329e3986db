"""Tensors that the caller owns."""

import numpy as np
import pytest

from support.chains import WIDTH, A, B, X, chain
from support.graphs import one_model, plain, scale
from tightrope import DeviceTensor, InputError, Pipeline

EXPECTED = plain(B, {"x": plain(A, {"x": X})["y"]})["y"]


class Foreign:
    """Another library's tensor, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_on_the_host_inputs_are_borrowed_and_dlpack_works_both_ways():
    seen = []
    spec = one_model(scale())
    spec["nodes"] = {"look": {"op": "python", "call": lambda x: seen.append(x) or x}, **spec["nodes"]}
    x = np.ones((1, 4), np.float32)
    with Pipeline(spec) as pipeline:
        out = pipeline.empty("y")
        pipeline.run(Foreign(x), out=Foreign(out))
        with pytest.raises(InputError, match="made on the host"):
            pipeline.run(x, on_device=["y"])
    assert out.tolist() == [[2] * 4] and np.shares_memory(seen[0], x)


def test_out_on_the_device_is_filled_without_a_copy_to_the_host(device):
    with Pipeline(chain(), device=device) as pipeline:
        out = pipeline.empty("b")
        assert (out.place, out.shape, out.dtype) == (device, (1, WIDTH), np.float32)
        assert pipeline.run(X, out=out)["b"] is out
        assert pipeline.stats().bytes_to_host == 0
        array = np.empty((1, WIDTH), np.float32)
        pipeline.run(X, out=array)
    np.testing.assert_allclose(out.numpy(), EXPECTED, atol=1e-4)
    np.testing.assert_array_equal(array, out)


def test_an_output_left_on_the_device_feeds_another_pipeline_after_its_own_has_closed(device):
    with Pipeline(one_model(A), device=device) as first:
        kept = first.run(X, on_device=True)["y"]
        first.run(-X, on_device=["y"])
        assert isinstance(kept, DeviceTensor) and first.stats().bytes_to_host == 0
    with Pipeline(one_model(B), device=device) as second:
        np.testing.assert_allclose(second.run(kept)["y"], EXPECTED, atol=1e-4)
        assert second.stats().bytes_to_device == 0
    with Pipeline(one_model(B), device="cpu") as on_cpu:
        with pytest.raises(InputError, match=r"read on the host.*numpy"):
            on_cpu.run(kept)
        with pytest.raises(InputError, match=f"is on {device}, but that output is made on the host"):
            on_cpu.run(X, out=kept)


def test_a_wrong_out_is_refused_before_anything_runs(device):
    with Pipeline(one_model(scale()), device=device) as other, Pipeline(chain(), device=device) as pipeline:
        for out in (other.empty("y"), np.empty((1, WIDTH)), np.empty((2, WIDTH), np.float32), {"c": X}, [0.0]):
            with pytest.raises(InputError, match="`out`"):
                pipeline.run(X, out=out)
        with pytest.raises(InputError, match="`shape`"):
            pipeline.empty("b", (3, 3))
        assert pipeline.stats().items == 0


def test_webgpu_has_no_dlpack(webgpu):
    with Pipeline(chain(), device=webgpu) as pipeline, pytest.raises(BufferError, match="numpy"):
        np.from_dlpack(pipeline.empty("b"))


def test_cuda_tensors_pass_through_dlpack(cuda):
    torch = pytest.importorskip("torch")
    with Pipeline(chain(), device=cuda) as pipeline, torch.cuda.stream(torch.cuda.Stream()):
        result = pipeline.run(torch.from_numpy(X).cuda() * 1, on_device=True)
        np.testing.assert_allclose(torch.from_dlpack(result["b"]).cpu(), EXPECTED, atol=1e-4)
        assert pipeline.stats().copies == 0
