"""Real models in real processes: kills, signals, and memory over many items."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from support import graphs
from support.memory import MiB, watch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /proc")
SIGNALS = [(signal.SIGINT, 130), (signal.SIGTERM, 143)]

# As many turns as its input says, so that preparing it is quick and running it need not be.
ENDLESS = """
<ir_version: 9, opset_import: ["": 17]>
g (int64 turns) => (float[1] y) {
    zero = Constant<value = float[1] {0}>()
    go = Constant<value = bool {1}>()
    y = Loop(turns, go, zero) <body = turn (int64 i, bool more, float[1] a) => (bool again, float[1] b) {
        again = Identity(more)
        b = Cos(a)
    }>
}
"""
ONE_MODEL = "inputs: {x: tensor}\nmodels: {m: m.onnx}\nnodes:\n  y: {op: infer, model: m, in: x}\n"


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def tensors(count):
    Path("in").mkdir()
    for number in range(count):
        np.save(f"in/{number:05}.npy", np.array([[number, 0.5, -1]], np.float32))
    return [f"in/{number:05}.npy" for number in range(count)]


@pytest.mark.slow
def test_every_line_comes_once_wherever_the_run_is_killed(tightrope):
    names, chance, results = tensors(3000), random.Random(0), Path("r.jsonl")
    Path(names[77]).write_bytes(b"not a tensor")
    arguments = ("run", "negate.yaml", "in", "--show", "y", "--output", "r.jsonl", "--resume")
    for size in [0, *sorted(chance.randrange(300_000) for _ in range(3))]:
        process = tightrope.start(*arguments, stderr=sys.__stderr__)
        wait_for(process, lambda size=size: results.exists() and results.stat().st_size >= size)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        os.truncate(results, max(0, results.stat().st_size - chance.randrange(50)))  # As a power cut may leave it.
    assert tightrope(*arguments).status == 1
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert [line["input"] for line in lines] == names
    assert [line["outputs"]["y"][0][0] if "outputs" in line else None for line in lines] == [
        None if number == 77 else -number for number in range(3000)
    ]


@pytest.mark.slow
def test_2000_items_peak_within_5_mib_of_200(tightrope):
    names, peaks = tensors(2000), []
    assert tightrope.here("prepare", "negate.yaml").status == 0
    for count in (200, 2000):
        Path("list.txt").write_text("\n".join(names[:count]))
        command = [tightrope.program, "run", "negate.yaml", "--inputs-from", "list.txt", "--json", "--trace", count]
        done = watch(command, interval=0.02)
        assert (done.status, done.stdout.count("\n")) == (0, count)
        peaks.append(done.peak)
    assert peaks[1] - peaks[0] < 5 * MiB


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), SIGNALS)
def test_a_signal_stops_a_long_model(tightrope, number, status):
    onnx.save(onnx.parser.parse_model(ENDLESS), "m.onnx")
    Path("p.yaml").write_text(ONE_MODEL)
    np.save("short.npy", np.int64(1))
    np.save("long.npy", np.int64(1 << 60))
    process = tightrope.start("run", "p.yaml", "short.npy", "long.npy", "--json", "--trace", "t.json")
    assert json.loads(process.stdout.readline())["outputs"] == {"y": [1]}
    watched = psutil.Process(process.pid)
    busy = watched.cpu_times().user + 0.2
    wait_for(process, lambda: watched.cpu_times().user > busy)
    process.send_signal(number)
    assert process.wait(30) == status
    assert process.stdout.read() == b""
    assert b"Traceback" not in process.stderr.read()
    assert json.loads(Path("t.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_a_signal_during_preparation_leaves_no_child_and_a_usable_cache(tightrope, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(Path("own").absolute()))
    graphs.saved(graphs.scale(3, (1, 3)), "m.onnx")
    Path("p.yaml").write_text(ONE_MODEL)
    for number, status in SIGNALS:
        process = tightrope.start("run", "p.yaml", "x.npy", "--output", "r.jsonl")
        assert process.stderr.readline().startswith(b"preparing")
        wait_for(process, psutil.Process(process.pid).children)
        process.send_signal(number)
        assert process.wait(30) == status
        assert b"Traceback" not in process.stderr.read()  # This ends only when every child has.
        assert not Path("r.jsonl").exists()
    assert tightrope.here("run", "p.yaml", "x.npy", "--json").lines[0]["outputs"] == {"y": [[9, 3, 6]]}
