"""`live`, and `Runtime(idle=)`."""

import queue
import sys
import textwrap
import threading

import numpy as np
import pytest

from support import graphs
from support.memory import MiB, watch
from support.servers import eventually
from tightrope import BudgetError, InputError, Pipeline, PipelineError, Runtime


def calling(function, **options):
    return Pipeline({"inputs": {"x": "tensor"}, "nodes": {"y": {"op": "python", "call": function}}}, **options)


def test_behind_a_source_three_times_too_fast_each_run_takes_the_newest_frame():
    wanted, given = threading.Semaphore(1), queue.Queue()

    def camera():
        buffer = np.zeros(1, np.float32)  # It is filled again for each frame.
        for number in range(31):
            wanted.acquire()
            buffer[0] = number
            yield buffer
            given.put(number)

    def slow(x):
        if x[0] < 30:
            wanted.release(3)
            while given.get() < x[0] + 3:
                pass
        return x[0]

    with calling(slow) as pipeline:
        assert [(number, result["y"]) for number, result in pipeline.live(camera())] == [
            (n, n) for n in range(0, 31, 3)
        ]
        assert (pipeline.stats().items, pipeline.stats().dropped) == (11, 20)


def test_a_failure_of_the_source_comes_after_its_last_frame_and_a_bad_frame_can_be_returned():
    def camera():
        yield np.ones(1)
        raise OSError("unplugged")

    with calling(lambda x: x[1]) as pipeline:
        results = pipeline.live(camera(), errors="return")
        assert isinstance(next(results)[1], InputError)
        with pytest.raises(OSError, match="unplugged"):
            next(results)
        with pytest.raises(InputError):
            next(pipeline.live(camera()))


def test_frames_whose_copies_have_no_room_are_refused():
    with calling(lambda x: 0, memory="64MiB") as pipeline, pytest.raises(BudgetError, match="needs a budget of"):
        next(pipeline.live([np.zeros(30 * MiB, np.uint8)]))


@pytest.mark.slow
def test_memory_is_flat_over_20000_frames():
    script = """
        import time, numpy, psutil, tightrope
        def camera():
            for number in range(20_000):
                time.sleep(0.0001)
                yield numpy.full((240, 320, 3), number % 256, numpy.uint8)
        def find(image):
            level = int(image[0, 0, 0])
            return [{"box": [level * 50, 0, level * 50 + 9, 9]}]
        nodes = {"rgb": {"op": "decode"}, "found": {"op": "python", "call": find}, "followed": {"op": "track"}}
        with tightrope.Runtime("128MiB", whole_process=True) as runtime:
            pipeline = tightrope.Pipeline({"inputs": {"frame": "image"}, "nodes": nodes}, runtime=runtime)
            by_fifth = {number // 4000: psutil.Process().memory_info().rss for number, _ in pipeline.live(camera())}
            print(by_fifth[4] - by_fifth[0], pipeline.stats().items + pipeline.stats().dropped)
    """
    done = watch([sys.executable, "-c", textwrap.dedent(script)], interval=0.05)
    assert done.status == 0, done.stderr
    growth, frames = map(int, done.stdout.split())
    assert (frames, growth < 2 * MiB, done.peak <= 128 * MiB) == (20_000, True, True)


def test_an_idle_runtime_unloads_its_weights_each_time_and_answers_as_before(tmp_path):
    spec = {
        "inputs": {"x": "tensor"},
        "models": {"m": graphs.saved(graphs.scale(), tmp_path / "m.onnx")},
        "nodes": {"y": {"op": "infer", "model": "m"}},
    }
    with Runtime(idle=0.05) as runtime, Pipeline(spec, runtime=runtime) as pipeline:
        for rests in (1, 2):
            assert pipeline.run(np.ones((1, 4), np.float32))["y"].max() == 2
            eventually(lambda rests=rests: pipeline.stats().unloads["m"] == rests)
    with pytest.raises(PipelineError, match="above 0"):
        Runtime(idle=0)
