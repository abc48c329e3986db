"""A slow client, a stuck pipeline or a fault harms nobody else, and the server says how it is doing."""

import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.command import named_budget, tightrope
from support.servers import Server, answer_on, eventually, need, npy
from tightrope.schemas.units import MiB

pytestmark = pytest.mark.slow

FAULTS = """\
import os, time
from tightrope import Op

class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")

class Fault(Op):
    def run(self, word):
        while word == "hold" and os.path.exists("closed"):
            time.sleep(0.01)
        if word == "memory":
            raise MemoryError
        return ["a" * 100_000, Unprintable()] if word == "unprintable" else word
"""
HELD = "tightrope_request_memory_bytes"
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def running(folder):
    need("grpc")
    (folder / "faults.py").write_text(FAULTS)
    (folder / "fault.yaml").write_text("inputs: {word: text}\nnodes:\n  out: {op: 'faults.py:Fault'}\n")
    pipelines = ["gate.yaml", "look.yaml", "double.yaml", "fault.yaml", "ramp.yaml"]
    options = ["--memory", "384MiB", "--grpc-port", 0, "--stuck-timeout", 1, "--max-requests", 16]
    with Server(folder, *pipelines, *options, "--client-timeout", 600) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.disconnect()
    running.wait_for(requests=0)
    assert running.metric(HELD) == 0


@pytest.fixture
def triton(server):
    module = need("tritonclient.grpc")
    with module.InferenceServerClient(server.grpc) as client:

        def infer(model, name, data):
            tensor = module.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([data], object))
            return client.infer(model, [tensor])

        client.send, client.Refused = infer, module.InferenceServerException
        yield client


def padded(photo, nbytes):
    return photo.read_bytes().ljust(nbytes, b"\1")


def test_an_upload_is_charged_for_what_has_arrived(server, photo, expected):
    bodies = [padded(photo, nbytes) for nbytes in (10_000_000, 6_700_000)]
    slow = [server.begin("/run/look", body[:1000], length=len(body)) for body in bodies]
    server.wait_for(requests=2)
    assert server.metric(HELD) < MiB
    assert server.call("/run/look", bodies[0]).json["outputs"] == expected
    for connection, body in zip(slow, bodies, strict=True):
        connection.sendall(body[1000:])
        assert answer_on(connection).json["outputs"] == expected


def test_large_uploads_that_arrive_together_all_finish(server, photo):
    body = padded(photo, 9_000_000)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: server.call("/run/look", body).status, range(6))) == [200] * 6


def test_an_upload_that_stalls_near_its_end_makes_way(server, photo):
    body = padded(photo, 10_000_000)
    stalled = [server.begin("/run/look", body[:-1], length=len(body)) for _ in range(2)]
    eventually(lambda: server.metric(HELD) > 2 * len(body))
    assert server.call("/run/look", body).status == 200
    assert answer_on(stalled[1]).status == 408
    stalled[0].sendall(body[-1:])
    assert answer_on(stalled[0]).status == 200


def test_answers_that_are_never_read_make_way(server, photo):
    for _ in range(2):
        assert select.select([server.begin("/run/ramp", b"2500000")], [], [], 60)[0]
    eventually(lambda: server.call("/run/look", padded(photo, 10_000_000)).status == 200)


def test_grpc_calls_that_send_no_message_make_way(server, triton, photo, expected):
    grpc, never = need("grpc"), threading.Event()
    with grpc.insecure_channel(server.grpc) as channel:
        try:
            calls = [channel.stream_unary(INFER).future(iter(never.wait, True)) for _ in range(3)]
            server.wait_for(requests=len(calls))
            assert json.loads(triton.send("look", "photo", photo.read_bytes()).as_numpy("best")[0]) == expected["best"]
        finally:
            channel.close()
            never.set()


def test_a_stuck_pipeline_is_not_ready_until_it_answers_again(server, triton, gate):
    held = gate.hold(server)
    eventually(lambda: server.call("/v2/health/ready").status == 503)
    stuck = server.call("/v2/models/gate/ready")
    assert (stuck.status, stuck.json["ready"]) == (503, False) and "finished none" in stuck.json["error"]
    assert server.call("/v2/models/double/ready").status == server.call("/v2/health/live").status == 200
    assert not triton.is_server_ready() and not triton.is_model_ready("gate") and triton.is_model_ready("double")
    held.close()  # The call is as stuck as before, though nobody waits for it.
    eventually(lambda: server.metric('tightrope_requests_total{pipeline="gate",protocol="http",status="499"}'))
    assert server.call("/v2/models/gate/ready").status == 503
    gate.open()
    eventually(lambda: server.call("/v2/health/ready").status == 200)
    assert triton.is_server_ready() and triton.is_model_ready("gate")


def test_the_queue_of_a_stuck_pipeline_leaves_room_for_the_others(server, gate):
    connections = [gate.hold(server), *(server.begin("/run/gate", b"queued") for _ in range(15))]
    eventually(lambda: server.call("/v2/models/gate/ready").status == 503)
    server.wait_for(requests=8)
    assert "gate has finished none" in server.call("/run/gate", b"more").json["error"]
    gate.open()
    assert sorted(answer_on(connection).status for connection in connections) == [200] * 8 + [503] * 8


def test_two_stuck_pipelines_leave_room_for_the_others(server, gate):
    gate.hold(server)
    for path, word in [("/run/fault", b"hold")] * 8 + [("/run/gate", b"queued")] * 7:
        server.begin(path, word)
    eventually(lambda: server.call("/v2/models/fault/ready").status == 503)
    server.wait_for(requests=8)
    assert server.call("/run/double", npy(np.ones((1, 4), np.float32))).status == 200
    gate.open()


def test_the_other_pipelines_answer_beside_a_stuck_call(server, gate, photo, expected):
    held = gate.hold(server)
    queued = [server.begin("/run/gate", b"queued") for _ in range(3)]
    for _ in range(3):
        assert server.call("/run/look", photo.read_bytes()).json["outputs"] == expected
        assert server.call("/run/double", npy(np.ones((1, 4), np.float32))).json["outputs"]["y"] == [[2] * 4]
        assert server.call("/run/fault", b"fine").status == 200
    gate.open()
    assert [answer_on(connection).status for connection in (held, *queued)] == [200] * 4


def test_running_out_of_memory_is_500_and_ends_readiness_if_it_goes_on(server, triton):
    assert server.call("/run/fault", b"fine").status == 200
    with pytest.raises(triton.Refused, match="INTERNAL"):
        triton.send("fault", "word", b"memory")
    assert server.call("/run/fault", b"memory").status == 500
    assert server.call("/v2/models/fault/ready").status == 200
    assert server.call("/run/fault", b"memory").status == 500
    assert server.call("/v2/models/fault/ready").status == server.call("/v2/health/ready").status == 503
    assert server.call("/run/fault", b"fine").status == server.call("/v2/health/ready").status == 200


def test_a_sequence_with_no_room_is_refused_and_the_others_go_on(folder):
    state = "state:\n  total: {{shape: [{}], dtype: float32, next: sum}}\n"
    nodes = "nodes:\n  sum: {op: python, call: 'steps.py:add', in: {total: total, x: x}, memory: 20MiB}\n"
    last = "outputs: {top: sum.0}\n"
    for name, elements in (("large", MiB), ("huge", 4 * MiB)):
        (folder / f"{name}.yaml").write_text("inputs: {x: tensor}\n" + state.format(elements) + nodes + last)
    arguments = ["large.yaml", "huge.yaml", "--request-memory", "16MiB"]
    budget, one = smallest_budget(folder, *arguments), npy(np.float32([1]))
    with Server(folder, *arguments, "--memory", budget) as server:
        started = [server.call(f"/run/large?sequence_id={name}&sequence_start=true", one) for name in "abcd"]
        assert [answer.status for answer in started] == [200, 200, 200, 503], started
        assert "no room for the state" in started[-1].json["error"]
        assert server.call("/run/large?sequence_id=a&sequence_end=true", one).json["outputs"] == {"top": 2}
        assert server.call("/run/large?sequence_id=d&sequence_start=true", one).json["outputs"] == {"top": 1}
        never = server.call("/run/huge", one)
        assert never.status == 413 and "--request-memory" in never.json["error"]
        assert server.peak <= budget


def smallest_budget(folder, *arguments):
    return named_budget(tightrope("serve", *arguments, "--port", 0, "--memory", "40MiB", cwd=folder).stderr)


def test_a_result_that_cannot_be_written_is_500(server, triton):
    answer = server.call("/run/fault", b"unprintable")
    assert answer.status == 500 and "the output 'out' cannot be written" in answer.json["error"]
    with pytest.raises(triton.Refused, match="INTERNAL"):
        triton.send("fault", "word", b"unprintable")
