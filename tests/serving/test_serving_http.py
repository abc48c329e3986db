import base64
import json
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.servers import answer_on, eventually, npy


def tensor(data, datatype="FP32", shape=(1, 4), name="x", **more):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}], **more}


@pytest.fixture
def curl(server, photo):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")

    def run(path, *arguments):
        command = ["curl", "-sS", "--noproxy", "*", *arguments, f"http://{server.http}{path}"]
        return subprocess.run(command, cwd=photo.parent, capture_output=True, check=True).stdout

    return run


@pytest.mark.slow
def test_an_upload_gives_the_command_lines_line(curl, printed, expected):
    assert curl("/run/look", "-F", "photo=@0.jpg") == curl("/run/look", "-F", "file=@0.jpg") == printed
    for framing in ([], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]):
        assert json.loads(curl("/run/look", "--data-binary", "@0.jpg", *framing)) == {"input": "-", "outputs": expected}


def test_a_form_gives_several_inputs(curl, tmp_path):
    (tmp_path / "b.txt").write_bytes("\ufeffé\r\nz\r\n".encode())
    answer = json.loads(curl("/run/join", "--form-string", "a=ü ", "-F", f"b=@{tmp_path / 'b.txt'}"))
    assert answer == {"input": {"a": "ü ", "b": "b.txt"}, "outputs": {"out": {"both": "ü é\nz", "odd": None}}}
    assert "send a form" in json.loads(curl("/run/join", "-d", "a"))["error"]


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda array: array.astype(">f4")])
def test_a_tensor_is_uploaded_as_npy(server, form):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert server.call("/run/same", npy(form(x))).json["outputs"]["y"] == x.tolist()


def test_json_may_be_nested_or_base64(server, photo, expected):
    (output,) = server.call("/v2/models/double/versions/1/infer", tensor([[1, 2, 3, 4.5]])).json["outputs"]
    assert output == {"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [2, 4, 6, 9]}
    request = tensor([base64.encodebytes(photo.read_bytes()).decode()], "BYTES", [1], "photo")
    best, _ = server.call("/v2/models/look/infer", b"\xef\xbb\xbf" + json.dumps(request).encode()).json["outputs"]
    assert json.loads(best["data"][0]) == expected["best"]


def test_a_long_answer_arrives_whole(server):
    answer = server.call("/run/ramp", b"30000").json["outputs"]["y"]
    assert answer == (np.arange(30000, dtype=np.float32) / 7).tolist()


def test_no_request_can_name_a_file(server, curl, folder, photo):
    np.save(folder / "x.npy", np.ones((1, 4), np.float32))
    for model, name, path in [("look", "photo", photo), ("same", "x", folder / "x.npy")]:
        for text in (str(path), str(path.relative_to(folder)), path.as_uri()):
            assert server.call(f"/run/{model}", text.encode()).status == 400
            assert "error" in json.loads(curl(f"/run/{model}", "-F", f"{name}={text}"))
            for data in (text, [text]):
                for datatype in ("BYTES", "FP32"):
                    assert server.call(f"/v2/models/{model}/infer", tensor(data, datatype, [1], name)).status == 400
    assert server.call("/run/join.yaml", b"x").status == 404
    assert server.call("/run/gate", b"steps.py").json["outputs"] == {"out": "STEPS.PY"}


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
BINARY = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [4], "parameters": {"binary_data_size": 3}}]}'
INFER = "/v2/models/same/infer"
BAD = [
    (INFER, b"", {}, 400, "not JSON"),
    (INFER, b'{"inputs": [', {}, 400, "not JSON"),
    (INFER, b"\xff\xd8\xff", {}, 400, "/run/PIPELINE"),
    (INFER, b'{"a":' + b"[" * 50_000, {}, 400, "nested too deeply"),
    (INFER, {}, {}, 400, "'inputs' is required"),
    (INFER, tensor([1], "FP31"), {}, 400, "or 'BYTES', not 'FP31'"),
    (INFER, tensor([1], shape=[-1]), {}, 400, "at least 0"),
    (INFER, tensor([1], shape=[1 << 62, 1 << 62]), {}, 400, "do not fit its shape"),
    (INFER, tensor([[1, 2], [3]], shape=[2, 2]), {}, 400, "not nested as"),
    (INFER, tensor([1.5], "INT32", [1]), {}, 400, "only whole numbers"),
    (INFER, tensor([-1], "UINT8", [1]), {}, 400, "does not fit UINT8"),
    (INFER, tensor([1e39], "FP32", [1]), {}, 400, "does not fit FP32"),
    (INFER, tensor([1], shape=[1], outputs=[{"name": "z"}]), {}, 400, "no output 'z'"),
    (INFER, tensor([1], shape=[1], parameters={"priority": "high"}), {}, 400, "priority"),
    (INFER, tensor([1], shape=[1], parameters={"sequence_start": True}), {}, 400, "need a `sequence_id`"),
    (INFER, tensor([[]] * 500_000), {}, 413, "use binary tensors"),
    (INFER, BINARY + b"123", {"Inference-Header-Content-Length": len(BINARY)}, 400, "takes 16"),
    (INFER, BINARY + b"12", {"Inference-Header-Content-Length": len(BINARY)}, 400, "but the body has"),
    (INFER, BINARY, {"Inference-Header-Content-Length": "-1"}, 400, "number of bytes"),
    (INFER, BINARY, {"Content-Encoding": "gzip"}, 415, "compressed"),
    (INFER, None, {}, 405, "no GET"),
    ("/nowhere", None, {}, 404, "openapi.json"),
    ("/run/same", npy(np.array([{}])), {}, 400, "array of numbers"),
    ("/run/same", npy(np.zeros(9))[:-1], {}, 400, "takes 72"),
    ("/run/same?priorty=1", b"1", {}, 400, "did you mean 'priority'"),
    ("/run/look", b"junk", FORM, 400, "form is"),
    ("/run/look", b"--b\r\n\r\nabc", FORM, 400, "cut off"),
    ("/run/look", b"", {}, 400, "empty|not an image"),
]


@pytest.mark.parametrize(("path", "body", "headers", "status", "cause"), BAD, ids=[case[-1] for case in BAD])
def test_a_bad_request_is_told_why(server, path, body, headers, status, cause):
    answer = server.call(path, body, headers)
    assert answer.status == status
    assert any(each in answer.json["error"] for each in cause.split("|")), answer.json


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "timeout"]), inner),
    max_leaves=5,
)


@settings(max_examples=200)
@given(
    st.sampled_from([("same", "x"), ("look", "photo"), ("gate", "word")]),
    ANY,
    st.sampled_from(["BYTES", "BOOL", "FP16", "UINT64"]),
    st.lists(st.integers(0, 2), max_size=2),
    st.dictionaries(st.sampled_from(["id", "outputs", "parameters"]), ANY, max_size=1),
)
def test_no_json_makes_the_server_fail(server, target, data, datatype, shape, more):
    answer = server.call(f"/v2/models/{target[0]}/infer", tensor(data, datatype, shape, target[1], **more))
    assert answer.status in (200, 400, 504), server.log


def test_an_oversized_request_is_refused_before_its_body(server):
    assert answer_on(server.begin("/run/look", length=1 << 40)).status == 413
    assert server.call("/run/look", (bytes(1 << 20) for _ in range(11))).status == 413


def test_priority_goes_first_and_a_client_that_left_is_dropped(server, gate):
    connections = [gate.hold(server)]
    for query, word in [("", "plain"), ("?priority=1", "left"), ("?priority=2", "second"), ("?priority=1", "first")]:
        connections.append(server.begin(f"/run/gate{query}", word.encode()))
        server.wait_for(requests=len(connections))
    connections.pop(2).close()
    server.wait_for(requests=4)
    gate.open()
    assert [answer_on(each).json["outputs"]["out"] for each in connections] == ["HOLD", "PLAIN", "SECOND", "FIRST"]
    assert gate.seen == ["hold", "first", "second", "plain"]


def test_a_sequence_ends_when_its_state_is_in_doubt(server, gate):
    one, held = npy(np.float32([1])), gate.hold(server)
    assert server.call("/run/total?sequence_id=a&sequence_start=true&timeout=1000", one).status == 504
    gate.open()
    assert answer_on(held).status == 200
    assert "has ended" in server.call("/run/total?sequence_id=a", one).json["error"]


def test_pipelined_requests_do_not_pile_up(server):
    connection, received = server.connect(), b""
    connection.sendall(b"POST /run/gate HTTP/1.1\r\nHost: test\r\nContent-Length: 1\r\n\r\na" * 1000)
    with suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            received += more
    assert 1 <= received.count(b"200 OK") < 1000


def test_work_that_cannot_stop_stays_counted(server, gate):
    left = 'tightrope_requests_total{pipeline="gate",protocol="http",status="499"}'
    before = server.metric(left)
    gate.hold(server).close()
    eventually(lambda: server.metric(left) > before)
    assert server.metric("tightrope_requests_under_way") == 1
    gate.open()
    server.wait_for(requests=0)
    assert server.metric("tightrope_request_memory_bytes") == 0


def test_metrics_count_by_pipeline(server):
    series = 'tightrope_requests_total{pipeline="%s",protocol="http",status="%d"}'
    before = [server.metric(series % each) for each in [("double", 200), ("", 404)]]
    server.call("/v2/models/double/infer", tensor([1, 2, 3, 4]))
    server.call("/run/invented", b"1")
    assert [server.metric(series % each) - 1 for each in [("double", 200), ("", 404)]] == before
    assert server.metric('tightrope_model_loads_total{model="m",pipeline="double"}') >= 1


def test_openapi_lists_routes_that_exist(server):
    description = server.call("/openapi.json").json
    pytest.importorskip("fastapi.openapi.models").OpenAPI.model_validate(description)
    assert {"/run/look", "/v2/models/join/infer", "/metrics"} <= description["paths"].keys()
    for path, methods in description["paths"].items():
        assert server.call(path, None if "get" in methods else b"\xff").status == (200 if "get" in methods else 400)
