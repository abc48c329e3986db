"""A server that runs for long: it gives memory back, and takes new files."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support import graphs
from support.data import ROOT
from support.memory import MiB
from support.servers import Server, eventually, npy

pytestmark = pytest.mark.slow
ONES = npy(np.ones((1, 4), np.float32))


def reloaded(server, expected="reloaded"):
    before = server.log.count(expected)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(expected) > before)


def test_an_idle_server_gives_its_memory_back_and_answers_as_before(folder):
    photo = (ROOT / "samples/coffee.jpg").read_bytes()
    with Server(folder, "ensemble", "--idle", 2) as server:
        process = psutil.Process(server.process.pid)
        first = server.call("/run/ensemble", photo).json
        assert server.peak > 256 * MiB
        eventually(lambda: process.memory_info().rss <= 128 * MiB)
        assert server.call("/run/ensemble", photo).json == first
        assert first["outputs"]["best"][0]["label"] == "espresso"


def test_sighup_replaces_a_model_under_load_and_a_bad_file_changes_nothing(folder, tmp_path):
    pipeline = tmp_path / "scale.yaml"
    pipeline.write_text((folder / "double.yaml").read_text())
    graphs.saved(graphs.scale(2), tmp_path / "double.onnx")
    finished = threading.Event()

    def factor():
        answer = server.call("/run/scale", ONES)
        assert answer.status == 200, answer.body
        return answer.json["outputs"]["y"][0][0]

    def client():
        factors = []
        while not finished.wait(0.02):
            factors.append(factor())
        return factors

    with Server(tmp_path, pipeline, "--memory", "224MiB") as server, ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(3)]
        try:
            graphs.saved(graphs.scale(3), tmp_path / "double.onnx")
            assert factor() == 2
            reloaded(server)
            assert factor() == 3
            pipeline.write_text("nodes: [")
            reloaded(server, "stay as they were")
            assert factor() == 3
        finally:
            finished.set()
        for factors in (each.result() for each in clients):
            assert factors == sorted(factors)
        assert server.peak <= 224 * MiB


def test_a_sequence_outlives_a_reload_and_replaced_pipelines_are_closed(folder, tmp_path):
    (tmp_path / "steps.py").write_text((folder / "steps.py").read_text())
    (tmp_path / "total.yaml").write_text((folder / "total.yaml").read_text())
    # Each version holds 8 MiB of labels, so the budget has no room for all of them.
    (tmp_path / "labels.txt").write_text("".join(f"{number:0100}\n" for number in range(80_000)))
    (tmp_path / "best.yaml").write_text("inputs: {x: tensor}\nnodes:\n  best: {op: top_k, labels: labels.txt}\n")
    one = npy(np.ones(1, np.float32))
    with Server(tmp_path, "total.yaml", "best.yaml", "--memory", "192MiB") as server:
        server.call("/run/total?sequence_id=7&sequence_start=true", one)
        for total in range(2, 16):
            reloaded(server)
            assert server.call("/run/total?sequence_id=7", one).json["outputs"] == {"out": [total]}
        assert server.peak <= 192 * MiB
