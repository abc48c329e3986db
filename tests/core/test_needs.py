"""What a run needs, as a function of its input's axes, and the capped block in which it runs."""

from contextlib import closing

import numpy as np
import pytest
from onnx import TensorProto

from support.graphs import model, node, one_model, saved, scale
from tightrope import Pipeline, TensorType
from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.cache import digest_of
from tightrope.runtime.preparing.facts import facts_of
from tightrope.runtime.system.child import ChildOutOfMemory, call_in_child, children_limited_to
from tightrope.schemas.facts import Job, ModelFile, Probe, Settings

MiB, GiB = 1 << 20, 1 << 30


def floats(*shape):
    return TensorType("float32", shape)


def prepared(proto, folder, **planned):
    path = saved(proto, folder / "m.onnx")
    probes = {name: Probe(kind) for name, kind in planned.items()}
    job = Job(ModelFile("m", path, folder), Settings("onnxruntime"), probes, None)
    return job, facts_of(OrtBackend("cpu"), job, digest_of(path))


@pytest.mark.slow
def test_a_decoder_is_probed_with_a_mask_as_long_as_its_past_and_its_tokens(tmp_path):
    nodes = [
        node("Concat", ["past", "new"], ["present"], axis=1),
        node("Transpose", ["present"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["new", "keys"], ["scores"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("MatMul", ["masked", "present"], ["y"]),
    ]
    inputs = {"past": [1, "p", 8], "new": [1, "n", 8], "mask": [1, "m"]}
    proto = model(nodes, inputs, {"y": None, "present": None})
    _, facts = prepared(proto, tmp_path, past=floats(1, 64, 8), new=floats(1, 64, 8), mask=floats(1, 64))
    assert facts.probed["mask"].type == floats(1, 128)
    for past, new in ((0, 2000), (3000, 1000), (500_000, 8)):
        sizes = facts.sizes_for({"past": floats(1, past, 8), "new": floats(1, new, 8), "mask": floats(1, past + new)})
        scores, present = 4 * new * (past + new), 32 * (past + new)
        assert sizes.output_bytes == {"y": 32 * new, "present": pytest.approx(present)}
        least = present + scores + max(scores, present)
        assert least <= sizes.work_bytes <= 1.5 * least


@pytest.mark.slow
def test_a_fixed_part_is_not_multiplied_and_both_sides_count(tmp_path):
    nodes = [
        node("ReduceMean", ["x"], ["mean"]),
        node("Expand", ["mean", "shape"], ["fixed"]),
        node("Sin", ["x"], ["growing"]),
    ]
    proto = model(nodes, {"x": ["n", "h", "w"]}, {"fixed": None, "growing": None}, {"shape": np.array([4, 1024, 1024])})
    _, facts = prepared(proto, tmp_path, x=floats(1, 64, 64))
    assert facts.sizes_for({"x": floats(1, 8, 8)}).work_bytes == pytest.approx(16 * MiB, rel=0.07)
    large = facts.sizes_for({"x": floats(2, 1024, 4096)})
    assert large.work_bytes == pytest.approx(48 * MiB, rel=0.07)
    assert large.output_shapes["growing"] == (2, 1024, 4096)


@pytest.mark.slow
def test_sizes_that_values_decide_are_fitted_to_small_runs(tmp_path):
    nodes = [node("NonZero", ["x"], ["where"]), node("Tile", ["where", "times"], ["y"])]
    proto = model(nodes, {"x": [1, "n"]}, {"y": (TensorProto.INT64, None)}, {"times": np.array([1, 2048])})
    _, facts = prepared(proto, tmp_path, x=floats(1, 64))
    assert 128 * MiB * 0.9 <= facts.sizes_for({"x": floats(1, 4096)}).work_bytes <= 128 * MiB * 1.4


@pytest.mark.slow
def test_a_kernel_that_keeps_its_weights_in_the_arena_is_capped_too(tmp_path):
    weights = {"w": np.ones((256, 256, 4), np.float32)}
    proto = model([node("ConvTranspose", ["x", "w"], ["y"])], {"x": [1, 256, "n"]}, {"y": None}, weights)
    job, facts = prepared(proto, tmp_path, x=floats(1, 256, 64))
    (segment,) = facts.segments
    assert segment.fixed_bytes >= weights["w"].nbytes
    with closing(OrtBackend("cpu")) as backend, closing(backend.open(job.file, segment, job.settings, 1)) as opened:
        backend.resize_work(facts.work_bytes)
        opened.load()
        assert opened.run([np.ones((1, 256, 64), np.float32)], NoBudgetCaller())[0][0, 0, 0] == 256
        with pytest.raises(WorkExceeded):
            opened.run([np.ones((1, 256, 20_000), np.float32)], NoBudgetCaller())


@pytest.mark.slow
def test_a_tensor_of_over_2_gib_in_a_block_for_many_lanes():
    nodes = [node("Expand", ["x", "shape"], ["wide"]), node("ReduceMax", ["wide"], ["y"], keepdims=0)]
    proto = model(nodes, {"x": [1, "n"]}, {"y": []}, {"shape": np.array([2048, 1])})
    with Pipeline(one_model(proto, shapes={"x": [1, "1..5000"]}), threads=64, memory="3GiB") as pipeline:
        assert pipeline.run(np.full((1, 5000), 3, np.float32))["y"] == 3
    with Pipeline(one_model(proto), threads=1, memory="3GiB") as pipeline:
        assert pipeline.run(np.full((1, 280_000), 5, np.float32))["y"] == 5


@pytest.mark.slow
def test_a_failed_grant_is_undone():
    with Pipeline(one_model(scale())) as earlier, closing(OrtBackend("cpu")) as backend:
        with pytest.raises(Exception, match="cast"):
            backend.resize_work(1 << 70)
        with Pipeline(one_model(scale(3))) as later:
            assert later.run([[1, 2, 3, 4]]).to_dict() == {"y": [[3, 6, 9, 12]]}
        assert earlier.run([[1, 2, 3, 4]]).to_dict() == {"y": [[2, 4, 6, 8]]}


def test_a_child_cannot_take_more_than_its_room():
    with children_limited_to(lambda: 100 * MiB):
        assert call_in_child("filling", np.ones, 3).tolist() == [1, 1, 1]
        with pytest.raises(ChildOutOfMemory, match="filling needs about"):
            call_in_child("filling", np.ones, GiB // 8)


@pytest.mark.parametrize(
    ("given", "kernel", "stride", "positions"),
    [((1, 20, 300), (3,), 2, 150), ((1, 5, 176, 176), (16, 16), 16, 121)],
    ids=["sound", "picture"],
)
def test_sizes_that_the_weights_force_on_free_axes_are_found(given, kernel, stride, positions, tmp_path):
    random = np.random.default_rng(0)
    sides = len(kernel)
    nodes = [
        node("Conv", ["x", "kernel"], ["features"], strides=[stride] * sides, pads=[kernel[0] % 2] * 2 * sides),
        node("Reshape", ["features", "flat_shape"], ["flat"]),
        node("Transpose", ["flat"], ["tokens"], perm=[0, 2, 1]),
        node("Add", ["tokens", "table"], ["y"]),
    ]
    weights = {
        "kernel": random.random((8, given[1], *kernel), np.float32),
        "flat_shape": np.array([0, 8, -1]),
        "table": random.random((positions, 8), np.float32),
    }
    proto = model(nodes, {"x": ["batch", "channels", "height", "width"][: len(given)]}, {"y": None}, weights)
    _, facts = prepared(proto, tmp_path, x=floats(1, *[64] * (len(given) - 1)))
    assert facts.probed["x"].type == floats(*given)
    assert facts.sizes_for({"x": floats(*given)}).output_bytes == {"y": positions * 8 * 4}
