"""Fan-out, branches, includes, Python nodes, batches and state, on the real engine."""

import threading

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image as pillow

from support.graphs import model, node, one_model, saved, scale
from tightrope import Contract, InputError, Op, Pipeline, TensorType


def call(function, **more):
    return {"op": "python", "call": function, **more}


def floats(*values):
    return np.array([values], np.float32)


def test_nested_loops_see_the_nodes_outside():
    inner = {
        "for_each": "word.letters",
        "as": "letter",
        "nodes": {"loud": call(lambda a, b: a.upper() + b, **{"in": {"a": "letter", "b": "mark"}})},
        "keep": "letter != 'x'",
    }
    spec = {
        "inputs": {"line": "text", "mark": "text"},
        "nodes": {
            "words": call(lambda line: [{"letters": list(each)} for each in line.split()], **{"in": "line"}),
            "out": {
                "for_each": "words",
                "as": "word",
                "nodes": {"kept": inner},
                "outputs": {"all": "kept", "first": "kept.0"},
            },
        },
    }
    with Pipeline(spec) as pipeline:
        assert pipeline.run({"line": "axb x", "mark": "!"}).to_dict() == {
            "out": [{"all": ["A!", "B!"], "first": "A!"}, {"all": [], "first": None}]
        }
        assert pipeline.run({"line": "", "mark": "!"})["out"] == []
        with pytest.raises(InputError, match="several inputs"):
            pipeline.run("axb")
        with pytest.raises(InputError, match="did you mean 'mark'"):
            pipeline.run({"line": "", "marc": ""})


def test_a_skipped_node_is_null_and_its_model_is_never_loaded():
    spec = one_model(scale())
    spec["nodes"] = {
        "y": {"op": "infer", "model": "m", "when": "x.0.0 > 0"},
        "reader": {"op": "softmax"},
        "either": {"op": "infer", "model": "m", "in": "x", "when": "x.0.0 > 0", "else": "x"},
    }
    with Pipeline(spec | {"outputs": ["y", "reader", "either"]}) as pipeline:
        assert pipeline.run(floats(0, 1, 2, 3)).to_dict() == {"y": None, "reader": None, "either": [[0, 1, 2, 3]]}
        assert pipeline.stats().loads == {}
        assert pipeline.run(floats(1, 1, 2, 3)).to_dict()["either"] == [[2, 2, 4, 6]]
        assert pipeline.stats().loads == {"m": 1}


def test_an_include_used_twice_loads_its_model_once(tmp_path):
    saved(scale(), tmp_path / "double.onnx")
    (tmp_path / "inner.yaml").write_text(
        "inputs: {x: tensor}\nmodels: {m: double.onnx}\nnodes:\n  y: {op: infer, model: m}\n  best: {op: top_k}\n"
        "outputs: [y, best]"
    )
    (tmp_path / "outer.yaml").write_text(
        "inputs: {x: tensor}\nnodes:\n  a: {op: pipeline, file: inner.yaml}\n"
        "  b: {op: pipeline, file: inner.yaml, in: a.y, set: {nodes.best.k: 1}}\n"
        "outputs: {whole: b, top: a.best.0.index}"
    )
    with Pipeline.load(tmp_path / "outer.yaml") as pipeline:
        assert pipeline.run(floats(0, 3, 1, 2)).to_dict() == {
            "whole": {"y": [[0, 12, 4, 8]], "best": [{"index": 1, "label": "1", "score": 12}]},
            "top": 1,
        }
        assert pipeline.stats().loads == {"m": 1}


def rows_model(batch):
    """Each row doubled, and beside it the size of the batch that it was in."""
    nodes = [
        node("Add", ["x", "x"], ["y"]),
        node("Shape", ["x"], ["rows"], end=1),
        node("Cast", ["rows"], ["count"], to=TensorProto.FLOAT),
        node("Shape", ["x"], ["shape"]),
        node("Expand", ["count", "shape"], ["size"]),
    ]
    return model(nodes, {"x": [batch, "n"]}, {"y": [batch, "n"], "size": [batch, "n"]})


@pytest.mark.parametrize(
    ("axis", "settings", "count", "sizes"),
    [
        (1, {}, 3, [1, 1, 1]),
        (4, {"batch": 4}, 5, [4] * 5),
        ("b", {}, 3, [1, 1, 1]),
        ("b", {"batch": 4}, 6, [4, 4, 4, 4, 2, 2]),
        ("b", {"batch": 8, "shapes": {"x": [[2, 8], "1..9"]}}, 3, [8, 8, 8]),
    ],
)
def test_elements_are_batched_only_as_declared(axis, settings, count, sizes):
    spec = one_model(rows_model(axis), **settings)
    spec["nodes"] = {"all": {"for_each": "x", "nodes": {"out": {"op": "infer", "model": "m"}}}}
    elements = np.arange(count * 2, dtype=np.float32).reshape(count, 1, 2)
    with Pipeline(spec) as pipeline:
        results = pipeline.run(elements)["all"]
    assert np.array_equal([each.y for each in results], 2 * elements)
    assert [each["size"][0, 0] for each in results] == sizes


def test_an_item_longer_than_the_batch_is_split_and_joined():
    with Pipeline(one_model(rows_model(4), batch=4)) as pipeline:
        items = [
            np.arange(rows * width, dtype=np.float32).reshape(rows, width) for rows, width in [(9, 2), (1, 3), (2, 2)]
        ]
        for item, result in zip(items, pipeline.map(items), strict=True):
            assert np.array_equal(result["y"].y, 2 * item)


def test_a_bad_row_does_not_fail_its_batch_mates():
    table = {"table": np.arange(10, dtype=np.float32) * 10}
    lookup = model([node("Gather", ["table", "x"], ["y"])], {"x": (TensorProto.INT64, ["b"])}, {"y": ["b"]}, table)
    with Pipeline(one_model(lookup, batch=4), threads=1) as pipeline:
        first, bad, last = pipeline.map([[1], [99], [3]], errors="return")
    assert (first.to_dict(), last.to_dict()) == ({"y": [10]}, {"y": [30]})
    assert "out of data bounds" in str(bad)


def test_a_python_node_cannot_change_what_others_read_and_fails_by_name():
    def spoil(x):
        x[...] = 0

    with (
        Pipeline(
            {"inputs": {"x": "tensor"}, "nodes": {"twice": call(lambda x: x * 2), "spoiler": call(spoil)}}
        ) as pipeline,
        pytest.raises(InputError, match=r"spoiler: ValueError: .*read-only"),
    ):
        pipeline.run(floats(1))


def test_a_python_node_may_reuse_its_buffer():
    buffer = np.zeros(1)

    def into_buffer(x):
        buffer[:] = x
        return buffer

    with Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": call(into_buffer)}}) as pipeline:
        assert [each["y"][0] for each in list(pipeline.map([[1], [2], [3]]))] == [1, 2, 3]


def test_a_python_node_can_give_an_image_to_other_ops():
    nodes = {
        "rgb": {"op": "decode"},
        "inverse": call(lambda pixels: 255 - pixels),
        "one": {"op": "resize", "size": [1, 1]},
    }
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes}) as pipeline:
        assert pipeline.run(pillow.new("RGB", (4, 4), (255, 0, 5))).to_dict() == {"one": [[[0, 255, 250]]]}


class Shift(Op):
    by: float

    def contract(self, x):
        return Contract(x if isinstance(x, TensorType) else TensorType())

    def run(self, x):
        return x + self.by


def test_ops_from_a_class_a_file_and_an_entry_point(tmp_path, monkeypatch):
    source = (
        "from tightrope import Op\nclass Times(Op):\n    by: int\n    def run(self, x):\n        return x * self.by\n"
    )
    (tmp_path / "my_ops.py").write_text(source)
    (info := tmp_path / "my_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-ops\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tightrope.ops]\ntimes = my_ops:Times\n")
    monkeypatch.syspath_prepend(tmp_path)
    nodes = {
        "a": {"op": Shift, "by": 1},
        "b": {"op": Shift(by=2)},
        "c": {"op": f"{tmp_path}/my_ops.py:Times", "by": 10},
        "d": {"op": "my_ops:Times", "by": 2},
        "e": {"op": "times", "by": 3},
    }
    with Pipeline({"inputs": {"x": "tensor"}, "nodes": nodes}) as pipeline:
        assert pipeline.run([1]).to_dict() == {"e": [240]}


ADD = model([node("Add", ["x", "h"], ["y"])], {"x": [1, 1], "h": [1, 1]}, {"y": [1, 1]})
SEED = model([node("Identity", ["k"], ["start"])], {}, {"start": [1, 1]}, {"k": floats(100)})


def running_sum(initial):
    def refuse_negatives(x):
        if x < 0:
            raise ValueError("negative")

    return {
        "inputs": {"x": "tensor"},
        "models": {"add": ADD, "seed": SEED},
        "state": {"h": {"shape": [1, 1], "dtype": "float32", "initial": initial, "next": "sum.y"}},
        "nodes": {
            "sum": {"op": "infer", "model": "add", "in": {"x": "x", "h": "h"}},
            "guard": call(lambda total, x: refuse_negatives(x), **{"in": {"total": "sum", "x": "x"}}),
        },
        "outputs": ["sum"],
    }


@pytest.mark.parametrize("initial", [100, [[100]], "file", {"model": "seed"}])
def test_state_starts_from_a_constant_a_file_or_a_model(initial, tmp_path):
    np.save(tmp_path / "h.npy", floats(100))
    with Pipeline(running_sum(str(tmp_path / "h.npy") if initial == "file" else initial)) as pipeline:
        assert [each["sum"].item() for each in pipeline.map([[[1]], [[2]], [[3]]])] == [101, 103, 106]


def test_streams_are_apart_and_a_failed_item_changes_nothing():
    with Pipeline(running_sum(0)) as pipeline, pipeline.stream() as first, pipeline.stream() as second:
        futures = [(first.submit([[1]]), second.submit([[10]])) for _ in range(20)]
        assert [(a.result()["sum"].item(), b.result()["sum"].item()) for a, b in futures] == [
            (n, 10 * n) for n in range(1, 21)
        ]
        with pytest.raises(InputError, match="negative"):
            first.run([[-5]])
        first.run([[1]])["sum"][...] = 0  # Nor does changing a result.
        assert first.run([[1]])["sum"].item() == 22


def test_a_kept_result_is_not_changed_by_later_runs():
    spec = one_model(scale()) | {"outputs": ["x", "y"]}
    with Pipeline(spec) as pipeline:
        given = floats(1, 2, 3, 4)
        kept = pipeline.run(given)
        given[...] = 0
        assert pipeline.run(given).to_dict() == {"x": [[0] * 4], "y": [[0] * 4]}
    assert kept.to_dict() == {"x": [[1, 2, 3, 4]], "y": [[2, 4, 6, 8]]}


@pytest.mark.parametrize(
    "laid_out",
    [
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: np.repeat(a, 2, 1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
    ],
)
def test_any_layout_gives_the_values_of_a_plain_copy(laid_out):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    with Pipeline(one_model(scale(shape=(2, 3)))) as pipeline:
        assert np.array_equal(pipeline.run(laid_out(array))["y"], 2 * array)


def test_a_wrong_tensor_fails_its_item_with_both_types():
    with Pipeline(one_model(scale())) as pipeline:
        wrong_type, wrong_shape, good = pipeline.map([np.ones((1, 4)), floats(1), floats(1, 1, 1, 1)], errors="return")
    assert "float32 [1, 4]" in str(wrong_type) and "float64 [1, 4]" in str(wrong_type)
    assert "float32 [1, 1]" in str(wrong_shape)
    assert good["y"].sum() == 8


def test_a_generator_gets_each_result_before_it_gives_the_next():
    answered = threading.Semaphore(0)

    def camera():
        frame = floats(0, 0, 0, 0)
        for number in range(5):
            frame[...] = number
            yield frame
            assert answered.acquire(timeout=60)
        raise OSError("unplugged")

    seen = []
    with Pipeline(one_model(scale())) as pipeline, pytest.raises(OSError, match="unplugged"):
        for result in pipeline.map(camera()):
            seen.append(result["y"][0, 0])
            answered.release()
    assert seen == [0, 2, 4, 6, 8]


def test_map_reads_an_endless_generator_only_a_little_ahead():
    taken = 0

    def endless():
        nonlocal taken
        frame = floats(0, 0, 0, 0)
        while True:
            frame[...] = taken
            taken += 1
            yield frame

    with Pipeline(one_model(scale()), threads=2) as pipeline:
        firsts = [result["y"][0, 0] for result, _ in zip(pipeline.map(endless()), range(50), strict=False)]
    assert firsts == list(range(0, 100, 2))
    assert taken < 70
