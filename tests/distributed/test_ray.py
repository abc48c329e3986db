"""Real Ray clusters on this machine. Ray runs only in child processes, which keep to loopback."""

import importlib.util
import ipaddress
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from support import graphs
from tightrope import InputError
from tightrope.distributed import PipelineActor

pytestmark = pytest.mark.slow

needs_ray = pytest.mark.skipif(
    not (importlib.util.find_spec("ray") or os.environ.get("TIGHTROPE_TEST_ALL")), reason="needs the ray extra"
)
RUN = [Path(sys.executable).with_name("tightrope"), "run"]

STEPS = """\
import os, pathlib, time

def level(image, seen):
    return {"level": float(image.mean()), "seen": seen + 1}

def held(y):
    '''While the file `gate` exists, a worker stops at its first item past the middle, and says who it is.'''
    while y[0, 0] >= 100 and os.path.exists("gate"):
        pathlib.Path(f"held-{os.getpid()}").touch()
        time.sleep(0.05)
    return y
"""
DOUBLE = """\
inputs: {x: tensor}
models: {m: m.onnx}
nodes:
  y: {op: infer, model: m, in: x}
  out: {op: python, call: 'steps.py:held'}
"""
COUNT = """\
inputs: {photo: image}
state:
  seen: {shape: [1], dtype: float32, next: out.seen}
nodes:
  rgb: {op: decode, in: photo}
  out: {op: python, call: 'steps.py:level', in: {image: rgb, seen: seen}}
"""
MAP_BATCHES = """\
import json, sys
import ray
from tightrope.distributed import PipelineActor

ray.init(sys.argv[1], log_to_driver=False)
rows = ray.data.from_items([{"x": f"{sys.argv[2]}/in/{name}.npy"} for name in ("001", "gone", "002")])
arguments = PipelineActor.arguments(f"{sys.argv[2]}/double.yaml", memory="128MiB")
results = rows.map_batches(PipelineActor, batch_size=2, **arguments)
open("rows.json", "w").write(json.dumps(results.take_all()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("steps.py").write_text(STEPS)
    Path("double.yaml").write_text(DOUBLE)
    Path("count.yaml").write_text(COUNT)
    graphs.saved(graphs.scale(2, (1, 2)), "m.onnx")
    Path("in").mkdir()
    for number in range(100):
        np.save(f"in/{number:03}.npy", np.array([[number, 0.1]], np.float32))
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_worker_register_timeout_seconds", "300")  # For a busy machine.
    monkeypatch.setenv("HOME", str(tmp_path))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path has 107 bytes at most.
        monkeypatch.setenv("RAY_TMPDIR", short)
        yield tmp_path


@pytest.fixture
def cluster(folder, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Drivers keep to loopback too.
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    command = [sys.executable, Path(__file__).with_name("two_workers.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/") as process:
        yield json.loads(process.stdout.readline())


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=600, check=False)


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


@needs_ray
def test_a_cluster_runs_map_batches_and_refuses_a_small_budget(cluster, folder):
    subprocess.run([sys.executable, "-c", MAP_BATCHES, cluster["address"], folder], check=True, timeout=600)
    rows = {Path(row["x"]).name: row for row in json.loads(Path("rows.json").read_text())}
    assert (json.loads(rows["002.npy"]["outputs"])["out"][0][0], rows["002.npy"]["error"]) == (4, None)
    assert (len(rows), rows["gone.npy"]["outputs"], "gone.npy" in rows["gone.npy"]["error"]) == (3, None, True)

    refused = run("double.yaml", "in", "--ray", cluster["address"], "--memory", "1MiB", "-o", "ray.jsonl")
    assert (refused.returncode, Path("ray.jsonl").exists()) == (2, False)
    assert "the smallest budget that works" in refused.stderr


@needs_ray
def test_a_cluster_that_loses_a_node_gives_the_local_runs_lines(cluster, folder):
    for broken in ("in/007.npy", "in/090.npy"):
        Path(broken).write_bytes(b"not a tensor")
    local = run("double.yaml", "in", "--json")
    Path("gate").touch()
    command = [*RUN, "double.yaml", "in", "--ray", cluster["address"], "--memory", "128MiB", "-o", "ray.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 600
            while len(list(folder.glob("held-*"))) < 2 or not Path("ray.jsonl").stat().st_size:
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.1)
            node = family(cluster["raylets"][0])
            assert sum(Path(f"held-{each.pid}").exists() for each in node) == 1
            for each in node:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            Path("gate").unlink()
            messages = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert (process.returncode, local.returncode) == (1, 1), messages
    assert "2 of 100 items failed" in messages
    assert Path("ray.jsonl").read_text() == local.stdout
    assert local.stdout.count("\n") == 100


@needs_ray
def test_a_local_cluster_resumes_inside_a_video_and_keeps_to_loopback(folder):
    writer = cv2.VideoWriter("a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for level in range(4):
        writer.write(np.full((32, 32, 3), 20 * level, np.uint8))
    writer.release()
    arguments = ["count.yaml", "a.avi", "a.avi", "gone.mp4", "a.avi", "-o", "r.jsonl", "--resume"]
    assert run(*arguments).returncode == 1
    whole = Path("r.jsonl").read_text()
    assert whole.count('"seen": [4.0]') == 3
    Path("r.jsonl").write_text("".join(whole.splitlines(keepends=True)[:6]) + '{"inp')

    addresses, seen = set(), {}
    with subprocess.Popen([*RUN, *arguments, "--ray", "local"]) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for each in family(process.pid):
                    seen[each] = " ".join(each.cmdline())
                    addresses |= {end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
            time.sleep(1)
    assert (process.returncode, Path("r.jsonl").read_text()) == (1, whole)
    assert addresses
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses), addresses
    assert not any("dashboard.py" in line for line in seen.values())  # The process that asks metadata addresses.
    alive = psutil.wait_procs(seen, timeout=60)[1]
    assert not [seen[each] for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_an_actor_keeps_its_columns_and_fails_rows_alone(folder):
    actor = PipelineActor("double.yaml")
    batch = actor({"x": np.array(["in/003.npy", "gone\udce9.npy"], object), "id": np.arange(2)})
    assert (batch["id"].tolist(), batch["outputs"][1], batch["error"][0]) == ([0, 1], None, None)
    assert json.loads(batch["outputs"][0])["out"][0][0] == 6
    assert b"gone" in batch["error"][1].encode()
    assert json.loads(actor({"x": np.ones((3, 1, 2), np.float32)})["outputs"][2]) == {"out": [[2, 2]]}
    with pytest.raises(InputError, match="'x' needs a column"):
        actor({"path": np.array(["in/003.npy"])})


def test_an_actor_declares_its_cores_budget_and_devices(folder):
    plain = PipelineActor.arguments("double.yaml")
    assert (plain["num_cpus"], {"memory", "num_gpus"} & plain.keys()) == (1, set())
    stated = PipelineActor.arguments("double.yaml", threads=4, device="cuda:1", set={"memory": "1GiB"})
    assert (stated["num_cpus"], stated["num_gpus"], stated["fn_constructor_kwargs"]["threads"]) == (4, 2, 4)
    assert 1 << 30 < stated["memory"] < 2 << 30
