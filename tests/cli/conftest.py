"""The installed command, run as users run it, in a folder of small pipelines."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from tightrope.cli.app import _tightrope
from tightrope.cli.terminal import log_to_stderr

STEPS = """\
import pathlib, time

def loud(text):
    print("noise from a node")
    if text == "bad":
        raise ValueError("a bad word")
    if text == "slow":
        pathlib.Path("started").touch()
        time.sleep(60)
    return text.upper()

def paced(text):
    time.sleep(0.002)
    return text

def join(a, b):
    return a + b

def count(seen):
    return seen + 1

def level(image):
    import numpy
    return round(float(numpy.asarray(image).mean()) / 20)
"""
PIPELINES = {
    "loud": "inputs: {words: text}\nnodes:\n  out: {op: python, call: 'steps.py:loud', in: words}\n",
    "paced": "inputs: {words: text}\nnodes:\n  out: {op: python, call: 'steps.py:paced', in: words}\n",
    "join": "inputs: {a: text, b: text}\nnodes:\n  out: {op: python, call: 'steps.py:join', in: {a: a, b: b}}\n",
    "level": "inputs: {photo: image}\nnodes:\n  rgb: {op: decode}\n  out: {op: python, call: 'steps.py:level'}\n",
    "count": (
        "inputs: {photo: image}\nstate:\n  seen: {shape: [1], dtype: float32, next: out}\n"
        "nodes:\n  rgb: {op: decode, in: photo}\n  out: {op: python, call: 'steps.py:count', in: seen}\n"
    ),
    "negate": (
        "inputs: {x: tensor}\nmodels: {neg: neg.onnx}\nnodes:\n  y: {op: infer, model: neg, in: x}\n"
        "  best: {op: top_k, k: 2, labels: [ant, bee, cat]}\n"
    ),
}
NEGATE = '<ir_version: 9, opset_import: ["": 17]> g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }'


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Command:
    program = Path(sys.executable).with_name("tightrope")

    def __init__(self):
        self.started = []

    def __call__(self, *arguments, stdin=b""):
        done = subprocess.run([self.program, *arguments], input=stdin, capture_output=True, timeout=120, check=False)
        finished = Finished(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert "Traceback" not in finished.err, finished.err
        return finished

    def here(self, *arguments):
        """In this process, which is far quicker. Not for budgets, signals or standard input."""
        logger = logging.getLogger("tightrope")
        before = logger.handlers, logger.propagate, logger.level
        log_to_stderr()
        try:
            done = CliRunner().invoke(_tightrope, arguments, prog_name="tightrope", catch_exceptions=False)
        finally:
            logger.handlers, logger.propagate = before[:2]
            logger.setLevel(before[2])
        return Finished(done.exit_code, done.stdout, done.stderr)

    def start(self, *arguments, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.started.append(subprocess.Popen([self.program, *arguments], **pipes | streams))
        return self.started[-1]


@pytest.fixture
def tightrope(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIGHTROPE_CACHE", os.fspath(tmp_path_factory.getbasetemp() / "cli-cache"))
    Path("steps.py").write_text(STEPS)
    for name, text in PIPELINES.items():
        Path(f"{name}.yaml").write_text(text)
    onnx.save(onnx.parser.parse_model(NEGATE), "neg.onnx")
    np.save("x.npy", np.array([[3, 1, 2]], np.float32))
    command = Command()
    yield command
    for process in command.started:
        with process:
            process.kill()
