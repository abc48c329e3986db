"""Starting, stopping, and holding to the limits, each with a server of its own."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from support import graphs
from support.data import ROOT
from support.servers import PROGRAM, Server, answer_on, eventually, need, npy
from tightrope.schemas.units import MiB, parse_size


def refusal(folder, *arguments):
    done = subprocess.run(
        [PROGRAM, "serve", *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def smallest(folder, *arguments):
    return re.search(
        r"smallest budget that works is (\S+)", refusal(folder, *arguments, "--port", 0, "--memory", "60MiB")
    )[1]


def is_dropped(connection):
    with suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass
    return True


@pytest.mark.slow
def test_bad_calls(folder):
    assert "two pipelines would be named 'gate'" in refusal(folder, "gate.yaml", "./gate.yaml")
    assert "not served" in refusal(folder, "gate.yaml", "--set", "gat:memory=1GiB")
    assert "not empty" in refusal(folder, "gate.yaml", "--token", " ")
    need("grpc")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in refusal(folder, "gate.yaml", "--port", port)
        assert "another --grpc-port" in refusal(folder, "gate.yaml", "--port", 0, "--grpc-port", port)


def test_a_token_guards_all_but_health(folder):
    triton = need("tritonclient.grpc")
    with Server(folder, "gate.yaml", "--grpc-port", 0, token="sesame") as server:
        assert server.http.startswith("127.0.0.1:") and server.grpc.startswith("127.0.0.1:")
        for wrong in ("", "Bearer sesam", "Basic sesame", "Bearer \xe9"):
            for path, body in [("/v2", None), ("/metrics", None), ("/run/gate", b"a"), ("/run/nothing", b"a")]:
                assert server.call(path, body, {"Authorization": wrong}).status == 401
        assert server.call("/v2/health/ready", None, {"Authorization": ""}).status == 200
        assert server.call("/run/gate", b"a").status == 200
        with triton.InferenceServerClient(server.grpc) as client:
            word = triton.InferInput("word", [1], "BYTES").set_data_from_numpy(np.array([b"a"], object))
            for call in (client.get_server_metadata, lambda: client.infer("gate", [word])):
                with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
                    call()
            assert client.is_server_ready()
            assert client.infer("gate", [word], headers={"authorization": "Bearer sesame"}).as_numpy("out")[0] == b'"A"'


def test_sigterm_drains(folder, gate):
    triton = need("tritonclient.grpc")
    with Server(folder, "gate.yaml", "--threads", 1, "--grpc-port", 0) as server, ThreadPoolExecutor() as pool:
        held, idle = gate.hold(server), server.connect()
        word = triton.InferInput("word", [1], "BYTES").set_data_from_numpy(np.array([b"queued"], object))
        queued = pool.submit(triton.InferenceServerClient(server.grpc).infer, "gate", [word])
        server.wait_for(requests=2)
        server.process.terminate()
        assert is_dropped(idle)
        with pytest.raises(ConnectionError):
            server.call("/run/gate", b"new")
        gate.open()
        assert answer_on(held).json["outputs"] == {"out": "HOLD"}
        assert queued.result().as_numpy("out")[0] == b'"QUEUED"'
        assert server.process.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("signal", "status"), [(2, 130), (15, 0)])
def test_work_that_never_ends_does_not_keep_it_alive(folder, gate, signal, status):
    with Server(folder, "gate.yaml", "--drain-timeout", 0.2) as server:
        gate.hold(server)
        server.process.send_signal(signal)
        assert server.process.wait(60) == status


@pytest.mark.slow
def test_overload_is_refused_before_the_body(folder, gate):
    with Server(folder, "gate.yaml", "--request-memory", "4MiB", "--max-requests", 16) as server:
        stalled = [gate.hold(server)]
        for _ in range(13):
            stalled.append(server.begin("/run/gate", b"a" * 150_000))
            server.wait_for(requests=len(stalled))
        full = answer_on(server.begin("/run/gate", length=MiB))
        assert (full.status, full.headers["retry-after"]) == (503, "1") and "4MiB" in full.json["error"]
        stalled += [server.begin("/run/gate", length=9) for _ in range(2)]
        server.wait_for(requests=16)
        assert "16 requests are under way" in answer_on(server.begin("/run/gate", length=9)).json["error"]
        stalled += [server.connect() for _ in range(128)]
        # Those refused above may expire meanwhile, and leave room for one more.
        eventually(lambda: "128 connections are" in answer_on(server.begin("/run/gate", length=9)).json["error"])
        for each in stalled:
            each.close()
        gate.open()
        eventually(lambda: server.call("/run/gate", b"a").status == 200)


@pytest.mark.slow
def test_stalled_clients_and_idle_streams_are_dropped(folder):
    grpc, pipelines = need("grpc"), ["gate.yaml", "ramp.yaml", "total.yaml"]
    options = ["--client-timeout", 1, "--stream-timeout", 0.2, "--grpc-port", 0]
    with Server(folder, *pipelines, *options) as server, grpc.insecure_channel(server.grpc) as channel:
        assert server.call("/run/total?sequence_id=a&sequence_start=true", npy(np.float32([1]))).status == 200
        silent, in_headers, in_body = server.connect(), server.connect(), server.begin("/run/gate", b"a", length=9)
        in_headers.sendall(b"POST /run/gate HTTP/1.1\r\nHost")
        server.begin("/run/ramp", b"2000000")  # Its answer is never read.
        assert answer_on(in_body).status == 408
        assert is_dropped(silent) and is_dropped(in_headers)
        ours, theirs = socket.socketpair()
        with ours, theirs, pytest.raises(grpc.RpcError, match="did not arrive within 1 s"):
            channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(iter(lambda: ours.recv(1), b""))
        eventually(lambda: server.metric('tightrope_requests_total{pipeline="ramp",protocol="http",status="499"}'))
        eventually(lambda: server.metric("tightrope_request_memory_bytes") == server.metric("tightrope_streams") == 0)
        assert "idle for 0.2 s" in server.call("/run/total?sequence_id=a", npy(np.float32([1]))).json["error"]


@pytest.mark.slow
def test_the_budget_named_suits_all_pipelines(folder, tmp_path):
    for name, count, width in [("small", 4, 1024), ("wide", 3, 1400)]:
        graphs.saved(graphs.layers(count, width), tmp_path / f"{name}.onnx")
        (tmp_path / f"{name}.yaml").write_text(json.dumps(graphs.one_model(f"{name}.onnx")))
    budget = smallest(tmp_path, "small.yaml", "wide.yaml")
    with Server(tmp_path, "small.yaml", "wide.yaml", "--memory", budget) as server:
        for name, width in [("small", 1024), ("wide", 1400)] * 3:
            x = np.full((1, width), 0.5, np.float32)
            answer = server.call(f"/run/{name}", npy(x)).json["outputs"]["y"]
            np.testing.assert_allclose(answer, graphs.plain(tmp_path / f"{name}.onnx", {"x": x})["y"], atol=1e-4)
        assert server.peak <= parse_size(budget)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_large_requests_and_answers_stay_inside_the_smallest_budget(folder, photo, protocol):
    triton = need(f"tritonclient.{protocol}")
    arguments = ["look.yaml", "ramp.yaml", "--request-memory", "16MiB", *(["--grpc-port", 0] * (protocol == "grpc"))]
    budget = smallest(folder, *arguments)
    padded = photo.read_bytes().ljust(5 * MiB - 1000, b"\1")

    def send(number):
        name, model, data = ("count", "ramp", b"700000") if number % 3 == 0 else ("photo", "look", padded)
        tensor = triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([data], object))
        if number % 4 == 1:
            filler = [b"0.5,", b"[],", b'{"a":1},', b'"ab",'][number // 4 % 4] * (30_000 << number // 16)
            return server.call("/v2/models/look/infer", b'{"inputs":[' + filler + b"1]}").status
        with triton.InferenceServerClient(getattr(server, protocol)) as client:
            try:
                client.infer(model, [tensor])
            except triton.InferenceServerException as error:
                assert "the server is busy" in str(error)
                return 503
        return 200

    with Server(folder, *arguments, "--memory", budget) as server, ThreadPoolExecutor(24) as pool:
        for _ in range(60):
            server.connect().sendall(b"GET /v2 HTTP/1.1\r\nX: " + b"a" * 15_000)
        statuses = list(pool.map(send, range(64)))
        assert set(statuses) <= {200, 400, 413, 503}
        assert [send(number) for number in (0, 2) * 4] == [200] * 8
        assert server.peak <= parse_size(budget)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_short_load_run(folder, protocol):
    need(f"tritonclient.{protocol}")
    command = [sys.executable, ROOT / "benchmarks" / "server.py", "photos", "--pipelines", "look.yaml", "glance.yaml"]
    command += ["--requests", "280", "--protocol", protocol, "--seconds", "120"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["right"] + report["refused"] + report["busy"] == 280
    assert report["right"] >= 200 and report["refused"] >= 20


HOST = """
import json, sys
from fastapi.testclient import TestClient
from fastapi_app import app

def convert():
    return client.get("/fahrenheit", params={"celsius": 100}).json()

with TestClient(app) as client:
    seen = [convert(), client.post("/classify", content=open(sys.argv[1], "rb").read()).json(), convert()]
    seen.append(client.post("/classify", content=sys.argv[1]).status_code)
print(json.dumps([*seen, convert()]))
"""


def test_the_fastapi_sample_keeps_its_own_session(folder, photo, expected):
    need("fastapi")
    paths = os.pathsep.join([str(ROOT / "samples"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PIPELINE": str(folder / "look.yaml"), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", HOST, photo], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [212, expected, 212, 400, 212]
