import asyncio
import os
import signal
import threading
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from support.graphs import model, node, one_model, scale
from tightrope import Busy, EngineError, InputError, Pipeline, PipelineError, Runtime
from tightrope.pipeline import view_of
from tightrope.runtime.execution import queue

PATIENCE = 60


class Gate:
    """A one-lane pipeline that notes each item, and stops at "wait" until it is opened."""

    def __init__(self, **options):
        self.seen, self.entered, self.open = [], threading.Event(), threading.Event()
        spec = {"inputs": {"word": "text"}, "nodes": {"out": {"op": "python", "call": self.step}}}
        self.pipeline = Pipeline(spec, threads=1, **options)

    def step(self, word):
        self.seen.append(word)
        if word == "wait":
            self.entered.set()
            assert self.open.wait(PATIENCE)
        return 1 / len(word)

    def __enter__(self):
        self.first = self.pipeline.submit("wait")
        assert self.entered.wait(PATIENCE)
        return self

    def __exit__(self, *_):
        self.open.set()
        self.pipeline.close()


def test_a_high_priority_item_waits_only_for_the_running_window():
    with Gate() as gate:
        waiting = [gate.pipeline.submit(f"low {number}", tag=number) for number in range(200)]
        waiting += [gate.pipeline.submit(word, priority=5) for word in ("high 0", "high 1")]
        gate.open.set()
        assert not futures.wait(waiting, PATIENCE).not_done
    assert gate.seen == ["wait", "high 0", "high 1", *(f"low {number}" for number in range(200))]
    assert waiting[7].tag == 7


def test_waiting_raises_an_items_priority(monkeypatch):
    monkeypatch.setattr(queue, "SECONDS_PER_LEVEL", 0.001)
    with Gate() as gate:
        waiting = [gate.pipeline.submit("old")]
        time.sleep(0.02)
        waiting.append(gate.pipeline.submit("urgent", priority=5))
        gate.open.set()
        futures.wait(waiting, PATIENCE)
    assert gate.seen == ["wait", "old", "urgent"]


def test_timeouts_cancellation_and_errors():
    with Gate() as gate:
        unwanted, bad, good = map(gate.pipeline.submit, ("unwanted", "", "ok"))
        with pytest.raises(TimeoutError):
            good.result(0.01)
        assert unwanted.cancel()
        gate.open.set()
        assert not futures.wait([unwanted, bad, good], PATIENCE).not_done
    assert isinstance(bad.exception(), InputError) and good.result()["out"] == 0.5
    assert "unwanted" not in gate.seen


def test_the_queue_is_bounded_in_count_and_bytes():
    with Gate(max_pending=3) as gate:
        queued = [gate.pipeline.submit("a") for _ in range(2)]
        with pytest.raises(Busy, match="max_pending"):
            gate.pipeline.submit("b")
        queued[0].cancel()
        gate.pipeline.submit("c")
    with Runtime(max_pending_bytes="1MiB") as runtime, Gate(runtime=runtime) as gate:
        gate.pipeline.submit("x" * 600_000)
        with pytest.raises(Busy, match="max_pending_bytes"):
            gate.pipeline.submit("x" * 600_000)


def test_callers_share_batches():
    size = [node("Shape", ["x"], ["n"]), node("Expand", ["n", "n"], ["y"])]
    spec = one_model(model(size, {"x": ["b"]}, {"y": (TensorProto.INT64, ["b"])}), batch=4)
    with Runtime() as runtime, Gate(runtime=runtime) as gate:
        gate.open.set()
        batched = Pipeline(spec, runtime=runtime, threads=1)
        gate.open.clear(), gate.entered.clear(), gate.pipeline.submit("wait"), gate.entered.wait(PATIENCE)
        with futures.ThreadPoolExecutor(4) as callers:
            waiting = list(callers.map(batched.submit, [[0.0]] * 4))
        gate.open.set()
        assert [each.result(PATIENCE)["y"][0] for each in waiting] == [4] * 4


def test_close_cancels_pending_work_and_can_be_repeated():
    with Gate() as gate:
        queued = gate.pipeline.submit("queued")
        closing = threading.Thread(target=gate.pipeline.close)
        closing.start()
        while not view_of(gate.pipeline).is_closed:
            time.sleep(0.001)
        gate.open.set()
        closing.join()
        assert not futures.wait([gate.first, queued], PATIENCE).not_done
        assert gate.first.cancelled() and queued.cancelled() and gate.seen == ["wait"]
        for use in (gate.pipeline.run, gate.pipeline.submit, lambda item: list(gate.pipeline.map([item]))):
            with pytest.raises(PipelineError, match="closed"):
                use("late")


def test_cancelling_stops_a_model_that_would_run_for_hours():
    body = model(
        [node("Sin", ["value"], ["next"]), node("Identity", ["go"], ["on"])],
        {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, []), "value": [1]},
        {"on": (TensorProto.BOOL, []), "next": [1]},
    ).graph
    loop = [node("Loop", ["x", "", "start"], ["y"], body=body)]
    proto = model(loop, {"x": (TensorProto.INT64, [])}, {"y": [1]}, {"start": np.ones(1, np.float32)})
    with Pipeline(one_model(proto), threads=1) as pipeline:
        endless = pipeline.submit(10**12)
        time.sleep(0.3)
        assert endless.cancel()
        assert pipeline.submit(1).result(PATIENCE)["y"] == pytest.approx(np.sin(1))


def test_a_callback_may_call_run_but_a_node_may_not():
    done = futures.Future()
    with Pipeline(one_model(scale()), threads=1) as pipeline:
        pipeline.submit([[1, 1, 1, 1]], callback=lambda first: done.set_result(pipeline.run(first.result()["y"])))
        assert done.result(PATIENCE).to_dict() == {"y": [[4] * 4]}
    spec = {"inputs": {"word": "text"}, "nodes": {"again": {"op": "python", "call": lambda word: looped.run(word)}}}
    with Pipeline(spec) as looped, pytest.raises(InputError, match="cannot wait for its own runtime"):
        looped.run("once")


def test_arun():
    async def several(pipeline):
        return await asyncio.gather(*(pipeline.arun([[number] * 4]) for number in range(5)))

    with Pipeline(one_model(scale())) as pipeline:
        assert [each["y"][0, 0] for each in asyncio.run(several(pipeline))] == [0, 2, 4, 6, 8]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork_a_pipeline_must_be_loaded_again_and_the_parent_goes_on():
    with Pipeline(one_model(scale())) as pipeline:
        pipeline.run([[1] * 4])
        if (child := os.fork()) == 0:
            try:
                pipeline.run([[1] * 4])
            except EngineError as error:
                pipeline.close()
                signal.alarm(PATIENCE)
                again = Pipeline(one_model(scale())).run([[1] * 4])
                os._exit(0 if "fork" in str(error) and again["y"].sum() == 8 else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        assert pipeline.run([[1] * 4])["y"].sum() == 8


def test_an_idle_pipeline_never_wakes():
    def wakings():
        statuses = {each: (each / "status").read_text().splitlines() for each in set(tasks.iterdir()) - before}
        return {each: [line for line in lines if "ctxt" in line or "State" in line] for each, lines in statuses.items()}

    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    with Pipeline(one_model(scale()), threads=2) as pipeline:
        pipeline.submit([[1] * 4]).result()
        list(pipeline.map([[[1] * 4]] * 8))
        time.sleep(0.5)
        settled = wakings()
        time.sleep(0.3)
        assert settled and wakings() == settled
        assert all("sleeping" in lines[0] for lines in settled.values())
