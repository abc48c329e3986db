"""A new kind of input takes one new file, in a copy of the source."""

import base64
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from jsonschema import Draft202012Validator

from support.command import lines_of, tightrope, written
from support.data import ROOT
from support.servers import Server, need

pytestmark = pytest.mark.slow

KIND = '''\
import numpy as np

from tightrope.nodes.input_kind import InputKind, file_content
from tightrope.schemas.types import TensorType


class NumberRowInput(InputKind):
    """Three numbers in a text file."""

    separator: str = ","
    suffixes = (".row",)

    def declared_type(self):
        return TensorType("float32", (1, 3))

    def run(self, given):
        return np.array([file_content(given).decode().split(self.separator)], np.float32)
'''
DOUBLE = """<ir_version: 8, opset_import: ["": 17]>
double (float[1, 3] x) => (float[1, 3] y) <float[3, 3] w = {2, 0, 0, 0, 2, 0, 0, 0, 2}> { y = MatMul(x, w) }"""
SPEC = {
    "inputs": {"x": {"type": "number_row", "separator": ";"}},
    "models": {"double": "double.onnx"},
    "nodes": {"y": {"op": "infer", "model": "double"}},
}


@pytest.fixture(autouse=True)
def source_with_the_kind(tmp_path, monkeypatch):
    package = tmp_path / "source/tightrope"
    for folder in ("pipelines", "nodes", "runtime", "schemas"):
        shutil.copytree(ROOT / folder, package if folder == "pipelines" else package / folder)
    (package / "nodes/inputs/number_row.py").write_text(KIND)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(DOUBLE), "double.onnx")
    written(SPEC, tmp_path / "p.yaml")
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.row").write_text("1;2;3")
    (tmp_path / "rows/notes.txt").write_text("not a row")


def test_it_works_from_python():
    program = "import tightrope; print(tightrope.Pipeline('p.yaml').run(b'1;2;3').y.tolist())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[2.0, 4.0, 6.0]]\n"


def test_it_works_from_the_command_line_and_for_calibration():
    done = tightrope("run", "p.yaml", "rows", "--json", "--precision", "int8", "--calibrate", "rows")
    assert done.status == 0, done.stderr
    (line,) = lines_of(done)
    assert line["input"] == "rows/a.row"
    np.testing.assert_allclose(line["outputs"]["y"], [[2, 4, 6]], atol=0.1)


def test_it_works_from_the_server(tmp_path):
    need("starlette")
    with Server(tmp_path, "p.yaml") as server:
        assert server.call("/run/p", b"1;2;3").json["outputs"] == {"y": [[2, 4, 6]]}
        tensor = {"name": "x", "datatype": "BYTES", "shape": [1]}
        assert server.call("/v2/models/p").json["inputs"] == [tensor]
        request = {"inputs": [tensor | {"data": [base64.b64encode(b"1;2;3").decode()]}]}
        assert server.call("/v2/models/p/infer", request).json["outputs"][0]["data"] == [2, 4, 6]


def test_the_schema_and_the_loader_know_its_keys(tmp_path):
    validator = Draft202012Validator(json.loads(tightrope("schema").stdout))
    validator.validate(SPEC)
    misspelt = SPEC | {"inputs": {"x": {"type": "number_row", "seperator": ";"}}}
    assert not validator.is_valid(misspelt)
    assert "did you mean 'separator'" in tightrope("check", written(misspelt, tmp_path / "bad.yaml")).stderr
