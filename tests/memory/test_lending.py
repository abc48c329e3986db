"""Lending the work block to values, with the real engine, in a process of its own since its arena is process-wide."""

import inspect
import sys

import numpy as np
import pytest

from support.graphs import model, node, saved
from support.memory import MiB, watch
from tightrope.runtime.backends.ort.engine import ort

CAN_LEND = "memory_info" in inspect.signature(ort().OrtValue.ortvalue_from_shape_and_type).parameters

SCRIPT = """
import sys, numpy
from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.backends.ort.cpu.model import CpuModel, CpuRecipe
from tightrope.runtime.system.memory import resident_bytes

def fits(mebibytes):
    try:
        return opened.run([numpy.ones((1, 256 * mebibytes), "float32")], NoBudgetCaller())[0] == 1
    except WorkExceeded:
        return False

backend = OrtBackend("cpu")
backend.resize_work(100 << 20)
opened = CpuModel(open(sys.argv[1], "rb").read(), CpuRecipe(), 1, {})
assert fits(90)
session, before = opened.session, resident_bytes()
if backend.lend_work(80 << 20):
    assert opened.session is session
else:
    backend.resize_work(20 << 20)
    print("resized")
del session
assert before - resident_bytes() > 80 << 20
assert fits(15) and not fits(25)
backend.release_work()
assert fits(15) and not fits(25)
values = numpy.ones(75 << 20, "uint8")
del values
backend.resize_work(100 << 20)
assert fits(90)
backend.lend_work(50 << 20)  # The process must also end well while a part is lent.
print(before)
"""


def test_what_is_lent_is_freed_and_runs_cannot_use_it(tmp_path):
    nodes = [node("Expand", ["x", "shape"], ["wide"]), node("ReduceMax", ["wide"], ["y"], keepdims=0)]
    proto = model(nodes, {"x": [1, "n"]}, {"y": []}, {"shape": np.array([1024, 1])})
    done = watch([sys.executable, "-c", SCRIPT, saved(proto, tmp_path / "m.onnx")])
    assert done.status == 0, done.stderr
    *notes, with_whole_block = done.stdout.split()
    assert notes == ([] if CAN_LEND else ["resized"])
    assert done.peak == pytest.approx(int(with_whole_block), abs=6 * MiB)
