"""Models that take and give string tensors, from Python, the command line and the server."""

import json

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support.command import lines_of, tightrope, written
from support.graphs import model, node, one_model, saved
from support.servers import Server, need
from tightrope import InputError, Pipeline, signature

WORDS = [["tea", ""], ["café", "日本語" * 50]]
LOUD = [[f"{word}!" for word in row] for row in WORDS]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    nodes = [node("StringConcat", ["x", "mark"], ["y"])]
    shapes = {"x": ["n", 2]}, {"y": ["n", 2]}
    proto = model(nodes, *shapes, {"mark": np.array("!", object)}, dtype=TensorProto.STRING, opset=20)
    return saved(proto, tmp_path_factory.mktemp("strings") / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"batch": 4}])
def test_from_python(path, settings):
    assert signature(path).inputs["x"].dtype == "string"
    encoded = [[word.encode() for word in row] for row in WORDS]
    items = [WORDS, np.array(WORDS), np.array(WORDS, object), encoded, np.array(encoded)]
    with Pipeline(one_model(path, **settings)) as pipeline:
        assert [result.to_dict() for result in pipeline.map(items)] == [{"y": LOUD}] * len(items)
        assert pipeline.run([["a", "b"]] * 500)["y"].shape == (500, 2)
        for bad in ([[1, 2]], [["a", None]], [["a", "b"], ["c"]], [[b"\xe9", "b"]], [["\ud800", "b"]]):
            with pytest.raises(InputError, match="for a string tensor"):
                pipeline.run(bad)


@pytest.mark.slow
def test_from_files_on_the_command_line(path, tmp_path):
    np.save(tmp_path / "a.npy", np.array(WORDS))
    np.save(tmp_path / "b.npy", np.asfortranarray(np.char.encode(np.array(WORDS))))
    (tmp_path / "c.pb").write_bytes(numpy_helper.from_array(np.array(WORDS, object)).SerializeToString())
    files = sorted(tmp_path.iterdir())
    done = tightrope("run", written(one_model(path), tmp_path / "p.yaml"), *files, "--json")
    assert [line.get("outputs") for line in lines_of(done)] == [{"y": LOUD}] * 3, done.stdout + done.stderr


@pytest.mark.slow
def test_through_the_server(path, tmp_path):
    need("starlette")
    triton = need("tritonclient.http")
    written(one_model(path), tmp_path / "loud.yaml")
    with Server(tmp_path, "loud.yaml") as server:
        assert server.call("/v2/models/loud").json["inputs"] == [{"name": "x", "datatype": "BYTES", "shape": [-1, 2]}]
        tensor = {"name": "x", "datatype": "BYTES", "shape": [2, 2], "data": WORDS}
        (output,) = server.call("/v2/models/loud/infer", json.dumps({"inputs": [tensor]}).encode()).json["outputs"]
        assert (output["datatype"], output["shape"], output["data"]) == ("BYTES", [2, 2], [*LOUD[0], *LOUD[1]])
        numbers = json.dumps({"inputs": [tensor | {"data": [1, 2, 3, 4]}]}).encode()
        assert server.call("/v2/models/loud/infer", numbers).status == 400

        binary = triton.InferInput("x", [2, 2], "BYTES")
        binary.set_data_from_numpy(np.array(WORDS, object))
        with triton.InferenceServerClient(server.http) as client:
            answer = client.infer("loud", [binary]).as_numpy("y")
        assert [[word.decode() for word in row] for row in answer] == LOUD
