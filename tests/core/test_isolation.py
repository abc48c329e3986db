"""Whatever a node raises, returns or blocks on, it harms only its own item or pipeline."""

import array
import asyncio
import threading
import time
from concurrent import futures
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageSequence

from support.graphs import layers, one_model, saved
from tightrope import EngineError, InputError, Op, Pipeline, PipelineError, Runtime
from tightrope.nodes.ops.softmax import Softmax
from tightrope.runtime.execution import scheduler
from tightrope.runtime.preparing import stage

PATIENCE = 60


def calling(function, kind="text", **node):
    return {"inputs": {"x": kind}, "nodes": {"out": {"op": "python", "call": function, **node}}}


class Blocked:
    """A function that does not return until it is let go."""

    def __init__(self):
        self.entered, self.let_go = threading.Event(), threading.Event()

    def __call__(self, word):
        self.entered.set()
        assert self.let_go.wait(PATIENCE)
        return word


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), GeneratorExit(), asyncio.CancelledError(), futures.CancelledError(), Unprintable()]
)
def test_any_exception_fails_only_its_own_item(error):
    def fussy(word):
        if word == "bad":
            raise error
        return word

    with Pipeline(calling(fussy), threads=1) as pipeline:
        first, bad, last = pipeline.map(["a", "bad", "c"], errors="return")
    assert (first["out"], last["out"]) == ("a", "c")
    assert isinstance(bad, InputError) and bad.node == "out" and bad.cause.startswith(type(error).__name__)


def test_running_out_of_memory_and_our_own_faults_are_not_the_items(monkeypatch):
    def greedy(word):
        raise MemoryError

    with Pipeline(calling(greedy)) as pipeline, pytest.raises(EngineError, match="out: MemoryError"):
        pipeline.run("a")
    with Pipeline({"inputs": {"x": "tensor"}, "nodes": {"soft": {"op": "softmax"}}}) as pipeline:
        monkeypatch.setattr(Softmax, "run", lambda self, x: {}["a slip"])
        with pytest.raises(EngineError) as fault:
            pipeline.run(np.ones(3, np.float32))
    assert (fault.value.node, fault.value.cause) == ("soft", "KeyError: 'a slip'")


@pytest.mark.parametrize("value", [Path("folder/file.txt"), SimpleNamespace(name="a", age=3)])
def test_an_op_may_give_a_value_with_a_name(value):
    class Gives(Op):
        def run(self, word):
            return value

    with Pipeline({"inputs": {"x": "text"}, "nodes": {"out": {"op": Gives}}}) as pipeline:
        assert pipeline.run("a")["out"] == value


class Frames:
    """A collection that refills one buffer for each item."""

    def __init__(self, wrap):
        self.wrap, self.buffer = wrap, np.zeros(3, np.float32)

    def __len__(self):
        return 8

    def __contains__(self, item):
        return False

    def __iter__(self):
        for number in range(8):
            self.buffer[:] = number
            yield self.wrap(self.buffer)


class Foreign:
    def __init__(self, buffer):
        self.buffer = buffer

    def __array__(self, dtype=None, copy=None):
        return self.buffer


def read_only(buffer):
    view = buffer.view()
    view.flags.writeable = False
    return view


def refilling(container):
    def wrap(buffer):
        container[:] = type(container)("f", buffer) if isinstance(container, array.array) else buffer.tolist()
        return container

    return wrap


@pytest.mark.parametrize("source", [iter, lambda frames: frames])
@pytest.mark.parametrize("wrap", [read_only, memoryview, Foreign, refilling([]), refilling(array.array("f"))])
def test_map_keeps_what_a_source_refills(source, wrap):
    def slowly(x):
        time.sleep(0.002)
        return float(x[0])

    with Pipeline(calling(slowly, "tensor")) as pipeline:
        assert [result["out"] for result in pipeline.map(source(Frames(wrap)))] == list(range(8))


def test_map_keeps_a_picture_that_its_source_paints_over():
    def frames():
        picture = Image.new("RGB", (8, 8))
        for number in range(8):
            picture.paste((number,) * 3, (0, 0, 8, 8))
            yield picture

    with Pipeline({"inputs": {"photo": "image"}, "nodes": {"rgb": {"op": "decode"}}}) as pipeline:
        assert [result["rgb"][0, 0, 0] for result in list(pipeline.map(frames()))] == list(range(8))


def test_map_keeps_each_frame_of_an_animation(tmp_path):
    first, *rest = (Image.new("L", (8, 8), 10 * number) for number in range(8))
    first.save(tmp_path / "pages.tif", save_all=True, append_images=rest)
    spec = {"inputs": {"photo": "image"}, "nodes": {"rgb": {"op": "decode"}}}
    with Pipeline(spec) as pipeline, Image.open(tmp_path / "pages.tif") as pages:
        results = list(pipeline.map(ImageSequence.Iterator(pages)))
    assert [result["rgb"][0, 0, 0] for result in results] == list(range(0, 80, 10))


@pytest.mark.parametrize("source", [list, iter])
def test_a_stream_without_state_keeps_its_order(source):
    class Slow(Op):
        def run(self, word):
            time.sleep(0.004 * (int(word) % 2 == 0))
            return word

    seen, words = [], [str(number) for number in range(20)]
    spec = {"inputs": {"x": "text"}, "nodes": {"slow": {"op": Slow}, "note": {"op": "python", "call": seen.append}}}
    with Pipeline(spec, threads=2) as pipeline:
        assert len(list(pipeline.stream().map(source(words)))) == 20
    assert seen == words


@pytest.mark.parametrize("closed", ["pipeline", "runtime", "other"])
def test_closing_from_inside_a_node_is_an_error(closed):
    with Runtime() as runtime:
        things = {"runtime": runtime, "other": Pipeline(calling(str.upper), runtime=runtime)}
        things["pipeline"] = Pipeline(calling(lambda word: things[closed].close()), runtime=runtime)
        with pytest.raises(InputError, match="cannot wait for its own runtime"):
            things["pipeline"].submit("a").result(PATIENCE)
        assert things["other"].run("a")["out"] == "A"


@pytest.mark.parametrize("memory", [None, "48MiB"])
def test_a_stuck_call_stops_only_its_own_pipeline(monkeypatch, memory):
    monkeypatch.setattr(scheduler, "_STALL_SECONDS", 0.05)
    blocked = Blocked()
    with Runtime(memory) as runtime:
        stuck = Pipeline(calling(blocked, memory="8MiB"), runtime=runtime, threads=2)
        healthy = Pipeline(calling(str.upper), runtime=runtime, threads=2)
        waiting = [stuck.submit(str(number)) for number in range(5)]
        assert blocked.entered.wait(PATIENCE)
        try:
            assert healthy.submit("a").result(PATIENCE)["out"] == "A"
            with Pipeline(calling(str.lower), runtime=runtime) as later:
                assert later.submit("B").result(PATIENCE)["out"] == "b"
            assert not any(future.done() for future in waiting)
        finally:
            blocked.let_go.set()
        assert [future.result(PATIENCE)["out"] for future in waiting] == list("01234")


def test_an_item_takes_an_idle_lane_past_another_pipelines_queue(monkeypatch):
    monkeypatch.setattr(scheduler, "_STALL_SECONDS", 10 * PATIENCE)
    blocked = Blocked()
    with Runtime() as runtime:
        slow = Pipeline(calling(blocked), runtime=runtime, threads=1)
        instant = Pipeline(calling(str.upper), runtime=runtime, threads=2)
        for word in "abc":
            slow.submit(word)
        try:
            assert instant.submit("a").result(PATIENCE)["out"] == "A"
        finally:
            blocked.let_go.set()


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "400MiB"])
def test_preparing_a_pipeline_does_not_pause_the_others(tmp_path, monkeypatch, memory):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    answers, prepare = [], stage.prepare

    def prepare_and_ask(*arguments, **options):
        facts = prepare(*arguments, **options)
        answers.append(working.submit("a").result(PATIENCE)["out"])
        return facts

    monkeypatch.setattr(stage, "prepare", prepare_and_ask)
    with Runtime(memory) as runtime:
        working = Pipeline(calling(str.upper), runtime=runtime)
        Pipeline(one_model(saved(layers(1, 8), tmp_path / "m.onnx")), runtime=runtime)
    assert answers == ["A"]


def test_an_item_that_needs_the_room_of_a_child_waits_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    waiting, prepare = [], stage.prepare

    class Greedy(Op):
        def cost(self, word):
            return 300 << 20

        def run(self, word):
            return word

    def prepare_and_submit(*arguments, **options):
        facts = prepare(*arguments, **options)
        waiting.append(working.submit("a"))
        assert futures.wait(waiting, 0.1).not_done
        return facts

    monkeypatch.setattr(stage, "prepare", prepare_and_submit)
    with Runtime("400MiB") as runtime:
        working = Pipeline({"inputs": {"x": "text"}, "nodes": {"out": {"op": Greedy}}}, runtime=runtime)
        Pipeline(one_model(saved(layers(1, 8), tmp_path / "m.onnx")), runtime=runtime)
        assert waiting[0].result(PATIENCE)["out"] == "a"


def test_cancelling_waiting_items_takes_linear_work():
    class Counted(float):
        """A priority whose comparisons are counted, as a measure of work that does not depend on time."""

        comparisons = 0

        def __rsub__(self, other):
            return Counted(other - float(self))

        def __eq__(self, other):
            Counted.comparisons += 1
            return float(self) == float(other)

        __hash__ = float.__hash__

    blocked = Blocked()
    with Pipeline(calling(blocked), threads=1) as pipeline:
        pipeline.submit("first")
        assert blocked.entered.wait(PATIENCE)
        waiting = [pipeline.submit("a", priority=Counted()) for _ in range(1000)]
        Counted.comparisons = 0
        assert all(future.cancel() for future in waiting[::2] + waiting[1::2])
        blocked.let_go.set()
        assert pipeline.run("last")["out"] == "last"
    assert 0 < Counted.comparisons < 30 * 1000


def test_a_closed_stream_takes_no_more_items():
    with Pipeline(calling(str.upper)) as pipeline:
        with pipeline.stream() as stream:
            assert stream.run("a")["out"] == "A"
        with pytest.raises(PipelineError, match="the stream is closed"):
            stream.run("b")
