"""Workers, and the engine that docs/engines.md adds through an entry point."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib

import numpy as np
import psutil
import pytest

from support.data import ROOT
from support.graphs import model, node, one_model, saved, scale
from support.memory import MiB, watch
from support.vendors import MINDSPORE_PYTHON, chain, needs_mindspore
from tightrope import EngineError, Pipeline, PipelineError

ONES = np.ones((1, 4), np.float32)
# 7 crashes it, and 8 hangs it without letting go of the interpreter's lock.
MOODY = """
import ctypes, os, pathlib
from tightrope.runtime.backends.worker.driver import *

class Run(Session):
    def describe(self):
        return Description({"x": Port("float32", [1, 4])}, {"y": Port("float32", [1, 4])})

    def run(self, inputs):
        if inputs["x"][0, 0] == 7:
            os.write(2, b"the last words")
            os._exit(3)
        if inputs["x"][0, 0] == 8:
            pathlib.Path(__file__).with_name("hung").write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(600)
        return {"y": inputs["x"]}

class Moody(Driver):
    def load(self, spec):
        return Run()
"""
MOODY_BACKEND = """
from tightrope.runtime.backends.worker.backend import DriverBackend

class Backend(DriverBackend):
    driver, library = "moody_driver:Moody", "numpy"
"""


@pytest.fixture
def moody(tmp_path, monkeypatch):
    (tmp_path / "moody_driver.py").write_text(MOODY)
    (tmp_path / "moody.py").write_text(MOODY_BACKEND)
    monkeypatch.syspath_prepend(tmp_path)
    return one_model(str(tmp_path / "moody.py"), engine="moody:Backend", python=sys.executable)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def hung_worker(folder):
    return psutil.Process(int(eventually(lambda: (folder / "hung").exists() and (folder / "hung").read_text())))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_fails_its_item_and_the_worker_restarts(moody):
    before = set(psutil.Process().children())
    with Pipeline(moody) as pipeline:
        with pytest.raises(EngineError, match="ended with exit status 3\n  the last words"):
            pipeline.run(7 * ONES)
        results = list(pipeline.map([ONES, 7 * ONES, 2 * ONES, 3 * ONES], errors="return"))
        assert [results[index]["y"][0, 0] for index in (0, 2, 3)] == [1, 2, 3]
        pipeline.run(ONES)  # Items overlap, so the crash may have come last.
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        eventually(lambda: has_ended(worker))
        assert pipeline.run(ONES)["y"].tolist() == ONES.tolist()


def test_cancelling_stops_a_hung_worker(moody, tmp_path):
    with Pipeline(moody) as pipeline:
        future = pipeline.submit(8 * ONES)
        worker = hung_worker(tmp_path)
        future.cancel()
        assert pipeline.run(ONES)["y"].tolist() == ONES.tolist()
        assert has_ended(worker)


def test_a_busy_worker_dies_with_its_parent(moody, tmp_path):
    script = f"import numpy, tightrope; tightrope.Pipeline({moody!r}).run(numpy.full((1, 4), 8, 'float32'))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent:
        try:
            worker = hung_worker(tmp_path)
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    assert eventually(lambda: has_ended(worker))


def test_large_tensors_of_changing_size_stay_inside_the_budget(tmp_path):
    nodes = [node("Tanh", ["x"], ["t"]), node("Add", ["t", "x"], ["y"])]
    path = str(saved(model(nodes, {"x": ["n", 1024]}, {"y": ["n", 1024]}), tmp_path / "m.onnx"))
    spec = chain(m={"path": path, "python": sys.executable, "shapes": {"x": ["1..4096", 1024]}})
    spec["nodes"]["mean"], spec["outputs"] = {"op": "mean", "axis": 0}, ["mean"]
    (tmp_path / "p.yaml").write_text(json.dumps(spec))
    for index, rows in enumerate((1, 4096, 100, 4096, 3000)):
        np.save(tmp_path / f"{index}.npy", np.ones((rows, 1024), np.float32))
    command = [sys.executable, "-c", "from tightrope.cli import main; main()", "run", tmp_path / "p.yaml"]
    command += [*sorted(tmp_path.glob("*.npy")), "--json", "--memory"]
    budget = int(re.search(r"smallest budget that works is (\d+)MiB", watch([*command, "99MiB"], 0.1).stderr)[1])
    run = watch([*command, f"{budget}MiB"])
    assert run.status == 0, run.stderr
    assert run.peak + 64 * MiB < run.peak_together <= budget * MiB


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("m.om", {}, "acl is not installed; install the CANN toolkit"),
        ("m.hbm", {"python": sys.executable}, "has no module hbm_runtime; in its environment, install the board's"),
        ("m.mindir", {}, "pip install mindspore-lite`, or set `python`"),
        ("m.onnx", {"python": "env/bin/python"}, "`python` is env/bin/python, which is not a program"),
        ("m.onnx", {"python": "true"}, "does not act like Python"),
        ("m.onnx", {"python": sys.executable, "entry": "a"}, "holds one model"),
    ],
)
def test_what_is_missing_is_named(tmp_path, monkeypatch, name, settings, message):
    for fake in ("acl", "hbm_runtime", "mindspore_lite"):
        monkeypatch.delitem(sys.modules, fake, raising=False)
    (tmp_path / name).write_bytes(scale().SerializeToString())
    with pytest.raises(PipelineError, match=message):
        Pipeline(one_model(tmp_path / name, **settings))


@pytest.mark.parametrize("python", [None, pytest.param(MINDSPORE_PYTHON, marks=needs_mindspore, id="python3.7")])
def test_the_documented_engine(tmp_path, monkeypatch, python):
    blocks = dict(re.findall(r"```\w+\n# (\w+\.(?:py|toml))\n(.*?)```", (ROOT / "docs/engines.md").read_text(), re.S))
    points = tomllib.loads(blocks.pop("pyproject.toml"))["project"]["entry-points"]["tightrope.engines"]
    ((engine, target),) = points.items()
    for name, code in blocks.items():
        (tmp_path / name).write_text(code)
    (info := tmp_path / "matrix-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: matrix\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tightrope.engines]\n{engine} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    np.save(tmp_path / "w.npy", np.arange(8, dtype=np.float32).reshape(4, 2))
    with Pipeline(one_model(tmp_path / "w.npy", engine=engine, python=python)) as pipeline:
        assert pipeline.run(ONES)["y"].tolist() == [[12, 16]]
