import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from support import graphs
from support.servers import PROGRAM, Server, eventually, need

STEPS = """\
import pathlib, time
import numpy

def gate(word):
    with open("seen", "a") as seen:
        print(word, file=seen)
    while word == "hold" and pathlib.Path("closed").exists():
        time.sleep(0.01)
    return word.upper()

def same(x):
    return x

def add(total, x):
    if x[0] < 0:
        raise ValueError("it is negative")
    return total + x

def join(a, b):
    return {"both": a + b, "odd": float("nan")}

def ramp(count):
    return numpy.arange(int(count), dtype=numpy.float32) / 7
"""
LOOK = """\
inputs: {photo: image}
models: {m: colours.onnx}
nodes:
  rgb: {op: decode}
  small: {op: resize, size: [SIDE, SIDE]}
  pixels: {op: normalize}
  scores: {op: infer, model: m}
  best: {op: top_k, k: 2, labels: [red, green, 'blü"e']}
outputs: [best, scores]
"""
PIPELINES = {
    "look": LOOK.replace("SIDE", "16"),
    "glance": LOOK.replace("SIDE", "4"),
    "double": "inputs: {x: tensor}\nmodels: {m: double.onnx}\nnodes:\n  y: {op: infer, model: m}\n",
    "same": "inputs: {x: tensor}\nnodes:\n  y: {op: python, call: 'steps.py:same', in: x}\n",
    "gate": "inputs: {word: text}\nnodes:\n  out: {op: python, call: 'steps.py:gate', in: word}\n",
    "join": "inputs: {a: text, b: text}\nnodes:\n  out: {op: python, call: 'steps.py:join', in: {a: a, b: b}}\n",
    "ramp": "inputs: {count: text}\nnodes:\n  y: {op: python, call: 'steps.py:ramp', in: count, memory: 16MiB}\n",
    "total": (
        "inputs: {x: {type: tensor, shape: [1], dtype: float32}}\n"
        "state:\n  total: {shape: [1], dtype: float32, next: out}\n"
        "nodes:\n  out: {op: python, call: 'steps.py:add', in: {total: total, x: x}}\n"
    ),
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    for module in ("starlette", "uvicorn", "prometheus_client", "python_multipart"):
        need(module)
    folder = tmp_path_factory.mktemp("served")
    (folder / "steps.py").write_text(STEPS)
    for name, text in PIPELINES.items():
        (folder / f"{name}.yaml").write_text(text, encoding="utf-8")
    nodes = [graphs.node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)]
    graphs.saved(graphs.model(nodes, {"x": [1, 3, "h", "w"]}, {"y": [1, 3]}), folder / "colours.onnx")
    graphs.saved(graphs.scale(), folder / "double.onnx")
    (folder / "photos").mkdir()
    random = np.random.default_rng(0)
    for index in range(7):
        pixels = random.integers(0, random.permutation([60, 140, 250]) - index, (240, 320, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "photos" / f"{index}.jpg", quality=95)
    return folder


@pytest.fixture(scope="session")
def photo(folder):
    return folder / "photos" / "0.jpg"


@pytest.fixture(scope="session")
def printed(folder, photo):
    """What the command line says of the photo."""
    command = [PROGRAM, "run", folder / "look.yaml", photo.name, "--json", "--threads", "1"]
    return subprocess.run(command, cwd=photo.parent, capture_output=True, check=True).stdout


@pytest.fixture(scope="session")
def expected(printed):
    return json.loads(printed)["outputs"]


@pytest.fixture(scope="session")
def server(folder):
    need("grpc")
    options = ["--memory", "384MiB", "--grpc-port", 0, "--threads", 1, "--set", "glance:nodes.best.k=1"]
    with Server(folder, *(f"{name}.yaml" for name in PIPELINES), *options, "--max-streams", 3) as running:
        yield running


class Gate:
    """The pipeline `gate` notes each word that reaches it, and stays in the word "hold" until the gate opens."""

    def __init__(self, folder):
        self._seen, self._closed = folder / "seen", folder / "closed"
        self._seen.write_text("")

    @property
    def seen(self):
        return self._seen.read_text().split()

    def hold(self, server):
        self._closed.touch()
        connection = server.begin("/run/gate", b"hold")
        eventually(lambda: "hold" in self.seen)
        return connection

    def open(self):
        self._closed.unlink(missing_ok=True)


@pytest.fixture
def gate(folder):
    gate = Gate(folder)
    yield gate
    gate.open()
