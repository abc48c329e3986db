"""NVIDIA's client, unmodified, over both transports."""

import json
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest

from support.servers import answer_on, need


class Client:
    def __init__(self, protocol, server):
        self.triton = need(f"tritonclient.{protocol}")
        self.own = self.triton.InferenceServerClient(getattr(server, protocol))
        self.as_json = {"as_json": True} if protocol == "grpc" else {}
        self.Refused = self.triton.InferenceServerException

    def inputs(self, **values):
        arrays = {name: np.array([each], object) if isinstance(each, bytes) else each for name, each in values.items()}
        datatype = need("tritonclient.utils").np_to_triton_dtype
        return [
            self.triton.InferInput(name, each.shape, datatype(each.dtype)).set_data_from_numpy(each)
            for name, each in arrays.items()
        ]

    def add(self, number, **sequence):
        return self.own.infer("total", self.inputs(x=np.float32([number])), **sequence).as_numpy("out").item()


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    client = Client(request.param, server)
    yield client
    client.own.close()


def test_health_and_metadata(client):
    own = client.own
    assert own.is_server_live() and own.is_server_ready() and own.is_model_ready("look", "1")
    assert not own.is_model_ready("lok") and not own.is_model_ready("look", "2")
    assert "binary_tensor_data" in own.get_server_metadata(**client.as_json)["extensions"]
    about = own.get_model_metadata("look", **client.as_json)
    tensors = [(t["name"], t["datatype"], list(map(int, t["shape"]))) for t in about["inputs"] + about["outputs"]]
    assert tensors == [("photo", "BYTES", [1]), ("best", "BYTES", [1]), ("scores", "FP32", [1, 3])]
    with pytest.raises(client.Refused, match="did you mean 'look'"):
        own.get_model_metadata("lok")


def test_the_configuration_that_perf_analyzer_reads(client):
    answer = client.own.get_model_config("look", **client.as_json)
    config = answer.get("config", answer)
    tensors = [(t["name"], t["data_type"], list(map(int, t["dims"]))) for t in config["input"] + config["output"]]
    assert tensors == [("photo", "TYPE_STRING", [1]), ("best", "TYPE_STRING", [1]), ("scores", "TYPE_FP32", [1, 3])]
    with pytest.raises(client.Refused, match="did you mean 'look'"):
        client.own.get_model_config("lok")


def test_the_health_check_that_kubernetes_makes(server):
    with need("grpc").insecure_channel(server.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_raw_binary_requests(server, photo, expected):
    def raw(name, body):
        return server.call(f"/v2/models/{name}/infer", body, {"Inference-Header-Content-Length": "0"})

    assert raw("look", photo.read_bytes()).body.endswith(np.float32(expected["scores"]).tobytes())
    assert raw("double", np.float32([1, 2, 3, 4]).tobytes()).body.endswith(np.float32([2, 4, 6, 8]).tobytes())
    for name, said in [("double", "has 6 bytes"), ("same", "cannot tell the type"), ("join", "holds one input")]:
        refused = raw(name, b"123456")
        assert refused.status == 400 and said in refused.json["error"]


def test_nan_comes_in_as_it_goes_out(server):
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, None, 2, 3]}]}
    answer = server.call("/v2/models/double/infer", json.dumps(request).encode())
    assert answer.json["outputs"][0]["data"] == [2, None, 4, 6]


def test_it_gets_the_command_lines_answers(client, photo, expected):
    answer = client.own.infer("look", client.inputs(photo=photo.read_bytes()), request_id="mine")
    assert json.loads(answer.as_numpy("best")[0]) == expected["best"]
    assert answer.as_numpy("scores").tolist() == expected["scores"]
    assert answer.get_response(**client.as_json)["id"] == "mine"


def test_only_the_outputs_asked_for(client, photo):
    wanted = [client.triton.InferRequestedOutput("best")]
    answer = client.own.infer("glance", client.inputs(photo=photo.read_bytes()), outputs=wanted)
    assert answer.as_numpy("scores") is None
    assert len(json.loads(answer.as_numpy("best")[0])) == 1  # --set glance:nodes.best.k=1


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"])
def test_tensors_come_back_as_they_went(client, dtype):
    for shape in [(2, 3), (0, 2), (50_001,)]:
        x = (np.arange(np.prod(shape)) % 3).astype(dtype).reshape(shape)
        np.testing.assert_array_equal(client.own.infer("same", client.inputs(x=x)).as_numpy("y"), x, strict=True)


def test_bad_requests_name_their_cause(client, photo):
    for model, values, cause in [
        ("look", {"photo": photo.read_bytes()[:9000]}, "cut off"),
        ("look", {"photo": bytes(photo)}, "not an image"),
        ("look", {"foto": b"1"}, "did you mean 'photo'"),
        ("look", {"photo": np.zeros((4, 4, 3), np.uint8)}, r"must be BYTES \[1\]"),
        ("look", {"photo": bytes(11 << 20)}, "at most 10,485,760|larger than max"),
        ("double", {"x": np.zeros((1, 4))}, "must be FP32, not FP64"),
        ("double", {"x": np.zeros((1, 5), np.float32)}, r"needs float32 \[1, 4\]"),
        ("same", {"x": b"x.npy"}, "must be a tensor of numbers"),
        ("join", {"a": b"1"}, "no value was given for the input 'b'"),
        ("gate", {"word": b"\xff"}, "not UTF-8"),
    ]:
        with pytest.raises(client.Refused, match=cause):
            client.own.infer(model, client.inputs(**values))


def test_sequences_have_their_own_state(client):
    assert client.add(1, sequence_id=7, sequence_start=True) == 1
    assert client.add(10, sequence_id="seven", sequence_start=True) == 10
    assert client.add(5) == client.add(5) == 5
    with pytest.raises(client.Refused, match="negative"):
        client.add(-1, sequence_id=7)
    assert client.add(2, sequence_id=7, sequence_end=True) == 3
    assert client.add(20, sequence_id="seven") == 30
    assert client.add(4, sequence_id="seven", sequence_start=True, sequence_end=True) == 4
    with pytest.raises(client.Refused, match="has ended"):
        client.add(1, sequence_id=7)


def test_sequences_are_limited_in_number(client):
    for number in (1, 2, 3):
        client.add(1, sequence_id=number, sequence_start=True)
    with pytest.raises(client.Refused, match="3 sequences are open"):
        client.add(1, sequence_id=4, sequence_start=True)
    assert [client.add(1, sequence_id=number, sequence_end=True) for number in (1, 2, 3)] == [2, 2, 2]


def test_a_timeout_cancels_the_work(client, server, gate):
    held = gate.hold(server)
    with pytest.raises(client.Refused, match="timeout of 50,000 microseconds"):
        client.own.infer("gate", client.inputs(word=b"late"), timeout=50_000, priority=1)
    gate.open()
    assert answer_on(held).status == server.call("/run/gate", b"next").status == 200
    assert gate.seen == ["hold", "next"]


def test_a_grpc_deadline_cancels_the_work(server, gate):
    client, held = Client("grpc", server), gate.hold(server)
    with pytest.raises(client.Refused, match="DEADLINE_EXCEEDED"):
        client.own.infer("gate", client.inputs(word=b"late"), client_timeout=0.3)
    server.wait_for(requests=1)
    gate.open()
    assert answer_on(held).status == server.call("/run/gate", b"next").status == 200
    assert gate.seen == ["hold", "next"]


def test_json_in_both_directions(server, photo, expected):
    client = Client("http", server)
    triton, x = client.triton, np.float32([[1, 2, 3, 4.5]])
    tensor = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(x, binary_data=False)
    answer = client.own.infer("double", [tensor], outputs=[triton.InferRequestedOutput("y", binary_data=False)])
    np.testing.assert_array_equal(answer.as_numpy("y"), 2 * x, strict=True)
    mixed = [triton.InferRequestedOutput("best", binary_data=False), triton.InferRequestedOutput("scores")]
    answer = client.own.infer("look", client.inputs(photo=photo.read_bytes()), outputs=mixed)
    assert json.loads(answer.as_numpy("best")[0]) == expected["best"]
    assert answer.as_numpy("scores").tolist() == expected["scores"]


def test_typed_grpc_contents_and_damaged_messages(server, photo, expected):
    grpc, messages = need("grpc"), need("tritonclient.grpc").service_pb2
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        def infer(model, options={}, **tensor):  # noqa: B006
            request = messages.ModelInferRequest(model_name=model, inputs=[tensor]).SerializeToString()
            return messages.ModelInferResponse.FromString(call(request, **options)).raw_output_contents[0]

        numbers = {"name": "x", "datatype": "INT8", "shape": [2]}
        assert infer("same", **numbers, contents={"int_contents": [-1, 2]}) == b"\xff\x02"
        contents = {"bytes_contents": [photo.read_bytes()]}
        assert (
            json.loads(infer("look", name="photo", datatype="BYTES", shape=[1], contents=contents)[4:])
            == expected["best"]
        )
        zeros = {"bytes_contents": [bytes(100_000)]}
        for bad, cause in [
            (lambda: infer("same", **numbers, contents={"int_contents": [1, 300]}), "does not fit INT8"),
            (lambda: infer("same", **numbers, contents={"int64_contents": [1] * 2_000_000}), "takes more than"),
            (lambda: infer("same", {"compression": grpc.Compression.Gzip}, **numbers, contents=zeros), "(?i)compress"),
            (lambda: call(b"\x2a\x00" * 100_000), "at most 8,192 fields"),
            (lambda: call(b"\x0a\xff"), "not a ModelInferRequest"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                bad()
    server.wait_for(requests=0)


def test_our_messages_are_the_protocols_and_load_beside_the_clients():
    theirs = need("tritonclient.grpc").service_pb2.DESCRIPTOR.pool
    from tightrope.serving.protos import SERVICE

    def compare(message):
        for field in message.fields:
            other = theirs.FindFieldByName(field.full_name)
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            if field.message_type:
                compare(field.message_type)

    assert len(SERVICE.methods) == 7
    for method in SERVICE.methods:
        compare(method.input_type)
        compare(method.output_type)


def test_the_compiled_messages_are_up_to_date(tmp_path):
    need("grpc_tools")
    package = files("tightrope.serving")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'new'}"]
    subprocess.run([*command, "inference.proto"], cwd=package, check=True)
    assert (tmp_path / "new").read_bytes() == (package / "inference.binpb").read_bytes()
