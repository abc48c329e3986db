"""State, streams, waiting results, pending items and freed heap, as real resident memory read from outside."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.command import lines_of, named_budget, tightrope, written
from support.graphs import layers, model, node, one_model, saved
from support.host_program import watched_host_program
from support.memory import MiB
from tightrope import BudgetError, InputError, Op, Pipeline, PipelineError


def peak_added(script):
    """Give what the script prints, and how far its process rose above `before`."""
    (before, printed), done = watched_host_program(f"{script}\nprint(json.dumps([before, result]))")
    return printed, done.peak - before


def growing_state(folder, width, most):
    proto = model(
        [node("Concat", ["past", "x"], ["present"], axis=0), node("ReduceSum", ["present"], ["y"], keepdims=0)],
        {"x": [1, width], "past": ["n", width]},
        {"present": ["m", width], "y": []},
    )
    return {
        "inputs": {"x": "tensor"},
        "models": {"m": str(saved(proto, folder / "m.onnx"))},
        "state": {"past": {"shape": [f"0..{most}", width], "next": "step.present"}},
        "nodes": {"step": {"op": "infer", "model": "m", "in": {"x": "x", "past": "past"}}},
        "outputs": {"y": "step.y"},
    }


def test_a_state_starts_at_the_lower_end_of_its_range_and_stops_at_the_upper(tmp_path):
    spec, x = growing_state(tmp_path, 4, 3), np.ones((1, 4), np.float32)
    with Pipeline(spec) as pipeline:
        assert [pipeline.run(x)["y"] for _ in range(3)] == [4, 8, 12]
        with pytest.raises(InputError, match=r"may be 0\.\.3 on axis 0"):
            pipeline.run(x)
        assert pipeline.stream().run(x)["y"] == 4
    for shape, initial, complaint in [(["3..1", 4], 0, "is not a size"), (["2..3", 4], [[0] * 4], r"may be 2\.\.3")]:
        spec["state"]["past"] |= {"shape": shape, "initial": initial}
        with pytest.raises(PipelineError, match=complaint):
            Pipeline(spec)


@pytest.mark.slow
def test_state_is_counted_as_it_grows(tmp_path):
    width = MiB // 4
    (steps, counted, after), added = peak_added(f"""
pipeline, x, steps = Pipeline({growing_state(tmp_path, width, 20)!r}, memory="128MiB"), np.ones((1, {width}), "f4"), 0
streams = [pipeline.stream() for _ in range(40)]
for turn in range(1, 9):
    for stream in streams:
        try:
            steps += bool(stream.run(x)["y"])
        except BudgetError:
            pass
counted = pipeline.stats().peak_bytes["host"]
for stream in streams:
    stream.close()
result = steps, counted, [pipeline.run(x)["y"].item() for _ in range(5)]""")
    assert 40 <= steps < 128
    assert steps * MiB < counted <= 128 * MiB
    assert added <= 128 * MiB
    assert after == [width * count for count in range(1, 6)]


def test_the_stream_that_is_one_too_many_is_refused():
    spec = {
        "inputs": {"x": "tensor"},
        "state": {"big": {"shape": [MiB], "next": "next"}},
        "nodes": {"next": {"op": "python", "call": "operator:add", "in": ["big", "x"], "memory": "8MiB"}},
    }
    spec["nodes"]["mean"] = {"op": "mean", "axis": 0}
    (opened, answers, named), added = peak_added(f"""
pipeline, streams = Pipeline({spec!r}, memory="128MiB"), []
try:
    while len(streams) < 100:
        streams.append(pipeline.stream())
except BudgetError as error:
    named = error.smallest_bytes
answers = [stream.run(np.ones(1, "f4"))["mean"].item() for _ in range(2) for stream in streams]
streams.pop().close()
streams.append(pipeline.stream())
result = len(streams), answers, named""")
    assert 10 < opened < 32 and named > 128 * MiB
    assert answers == [1] * opened + [2] * opened
    assert added <= 128 * MiB


@pytest.mark.slow
@pytest.mark.parametrize("items", ["photos", "iter(photos)"])
def test_large_results_wait_inside_the_budget(tmp_path, items):
    Image.new("RGB", (4000, 3000), "blue").save(tmp_path / "large.jpg")
    (shapes, counted), added = peak_added(f"""
import time
pipeline = Pipeline({{"inputs": {{"photo": "image"}}, "nodes": {{"rgb": {{"op": "decode"}}}}}}, memory="256MiB")
photos, shapes = [{str(tmp_path / "large.jpg")!r}] * 14, []
for done in pipeline.map({items}):
    shapes.append(done["rgb"].shape)
    time.sleep(0.6 if len(shapes) < 3 else 0)
    del done
result = shapes, [pipeline.stats().items, pipeline.stats().failed]""")
    assert shapes == [[3000, 4000, 3]] * 14
    assert counted == [14, 0]
    assert added <= 256 * MiB


def test_an_item_fits_whatever_results_wait_behind_it():
    """The first item is slow and then needs most of the budget, of which the results behind it have taken much."""

    class Pause(Op):
        def run(self, size):
            time.sleep(0.1 if size == 50 * MiB else 0)
            return size

    class Filled(Op):
        def cost(self, size):
            return int(size)

        def run(self, size):
            return np.zeros(int(size), np.uint8)

    spec = {"inputs": {"size": "tensor"}, "nodes": {"pause": {"op": Pause}, "filled": {"op": Filled}}}
    sizes = [50, 30, 30, 1, 50, 30]
    with Pipeline(spec, memory="80MiB", threads=2) as pipeline:
        results = pipeline.map([np.array(size * MiB) for size in sizes])
        assert [result["filled"].size // MiB for result in results] == sizes
        assert (pipeline.stats().items, pipeline.stats().failed) == (6, 0)
        assert pipeline.stats().peak_bytes["host"] <= 80 * MiB
        with pytest.raises(BudgetError) as refusal:
            pipeline.run(np.array(90 * MiB))
        assert refusal.value.node == "filled"


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "all_fit"), [(48, False), (80, True)])
def test_pending_items_are_counted(budget, all_fit):
    (accepted, done), added = peak_added(f"""
import threading
gate, waiting = threading.Event(), []
spec = {{"inputs": {{"word": "text"}}, "nodes": {{"out": {{"op": "python", "call": lambda word: gate.wait()}}}}}}
pipeline = Pipeline(spec, memory="{budget}MiB")
try:
    for _ in range(10_000):
        waiting.append(pipeline.submit("a"))
except Busy:
    pass
gate.set()
result = len(waiting), sum(future.result()["out"] for future in waiting)""")
    assert 1000 < accepted == done
    assert accepted == 10_000 or not all_fit
    assert added <= budget * MiB


@pytest.mark.slow
def test_tensors_of_many_sizes_leave_no_holes_past_the_budget(tmp_path):
    weights = {"w": np.full((16, 3, 3, 3), 0.1, np.float32)}
    nodes = [node("Conv", ["x", "w"], ["a"]), node("Relu", ["a"], ["y"])]
    proto = model(nodes, {"x": [1, 3, "h", "w_"]}, {"y": [1, 16, "oh", "ow"]}, weights)
    spec = one_model(saved(proto, tmp_path / "m.onnx"), shapes={"x": [1, 3, "8..400", "8..400"]})
    spec["nodes"] |= {f"mean{axis}": {"op": "mean", "axis": axis} for axis in (3, 2)}
    (folder := tmp_path / "inputs").mkdir()
    for index, sides in enumerate(np.random.default_rng(0).integers(100, 401, (160, 2))):
        np.save(folder / f"{index}.npy", np.ones((1, 3, *sides), np.float32))
    run = ["run", written(spec, tmp_path / "p.yaml"), folder, "--json", "--memory"]
    smallest = named_budget(tightrope(*run, "16MiB").stderr)
    done = tightrope(*run, smallest)
    assert (done.status, len(lines_of(done))) == (0, 160), done.stderr
    assert done.peak <= smallest


@pytest.mark.slow
@pytest.mark.parametrize("whole_process", [False, True])
def test_loading_and_closing_beside_a_working_pipeline_does_not_raise_the_floor(tmp_path, whole_process):
    working, passing = (one_model(str(saved(layers(3, 700, seed), tmp_path / f"{seed}.onnx"))) for seed in range(2))
    (floors, work_before, work_after, wrong), done = watched_host_program(f"""
import threading
x, stop, wrong, floors = np.ones((1, 700), "f4"), threading.Event(), [], []
with Runtime("128MiB", whole_process={whole_process}) as runtime:
    first = Pipeline({working!r}, runtime=runtime)
    wanted, sessions = first.run(x)["y"], first.plan().fixed_bytes["host"]["sessions"]
    def work():
        while not stop.is_set():
            wrong.extend(1 for done in first.map([x] * 8) if not np.allclose(done["y"], wanted, atol=1e-4))
    (thread := threading.Thread(target=work)).start()
    for _ in range(200):
        with Pipeline({passing!r}, runtime=runtime) as second:
            second.run(x)
        floors.append(first.plan().fixed_bytes["host"]["floor"])
    stop.set(), thread.join()
    print(json.dumps([floors, sessions, first.plan().fixed_bytes["host"]["sessions"], wrong]))""")
    assert max(floors[5:]) - floors[5] < 3 * MiB
    assert (work_after, wrong) == (work_before, [])
    assert done.peak <= (128 if whole_process else 160) * MiB


@pytest.mark.slow
def test_a_named_budget_works_whatever_the_page_cache_holds(tmp_path):
    """A library of its own stands in for one whose pages the kernel maps in large pieces."""
    (tmp_path / "library.so").write_bytes(bytes(24 * MiB))
    (tmp_path / "loads.py").write_text("""
import mmap, os
with open(os.path.join(os.path.dirname(__file__), "library.so"), "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
for offset in range(0, int(os.environ["RESIDENT"]), 4096):
    pages[offset]
def same(x):
    return x
""")
    spec = one_model(saved(layers(2, 2000), tmp_path / "m.onnx"))
    spec["nodes"]["same"] = {"op": "python", "call": "loads.py:same"}
    np.save(tmp_path / "x.npy", np.ones((1, 2000), np.float32))
    run = ["run", written(spec, tmp_path / "p.yaml"), tmp_path / "x.npy", "--json", "--memory"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESIDENT", "0")
        named = named_budget(tightrope(*run, "16MiB", cache=tmp_path / "cache").stderr)
        patch.setenv("RESIDENT", str(12 * MiB))
        done = tightrope(*run, named, cache=tmp_path / "cache")
    assert done.status == 0, done.stderr
    assert done.peak <= named


def test_a_refusal_names_the_size_that_it_assumed(tmp_path):
    proto = model([node("Relu", ["x"], ["y"])], {"x": [1, 3, "h", "w"]}, {"y": [1, 3, "h", "w"]})
    spec = one_model(saved(proto, tmp_path / "m.onnx"))
    with pytest.raises(BudgetError, match=r"planned for m.x as float32 \[1, 3, 64, 64\] \(the model's `shapes`"):
        Pipeline(spec, memory="1MiB")
    spec["inputs"] = {"photo": "image"}
    spec["nodes"] = {"rgb": {"op": "decode"}, "pixels": {"op": "normalize"}, "y": {"op": "infer", "model": "m"}}
    with pytest.raises(BudgetError, match=r"planned for an image of 256x256 \(`max_pixels`"):
        Pipeline(spec, memory="1MiB")


def test_plan_prepares_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    with Pipeline(one_model(saved(layers(4, 1024), tmp_path / "m.onnx"))) as pipeline:
        before = sorted(Path(os.environ["TIGHTROPE_CACHE"]).rglob("*"))
        assert "`tightrope plan` finds" in str(pipeline.plan())
        assert sorted(Path(os.environ["TIGHTROPE_CACHE"]).rglob("*")) == before
