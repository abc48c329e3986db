"""What the command itself holds must not grow with the job."""

import io
import json
import os
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tightrope.batch.sinks.json_lines import JsonLines
from tightrope.batch.sources import Inputs, Label
from tightrope.schemas.spec import InputSpec
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Record


@contextmanager
def allocating_less_than(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def as_json(value):
    file = io.BytesIO()
    JsonLines(file).write(Label("x"), Record(out=value))
    return json.loads(file.getvalue(), parse_constant=pytest.fail)["outputs"]["out"]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3000,), (1, 3, 1500), (700, 3), (2, 2)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "bool", "U3"])
def test_tensors_written_in_blocks_equal_their_lists(shape, dtype):
    array = np.random.default_rng(0).normal(size=shape).astype(dtype).T
    assert as_json(array) == array.tolist()


def test_json_is_strict():
    value = [np.array([[1, np.nan], [np.inf, 2]], np.float32), np.float32("nan"), -np.inf, {1: Path("a")}]
    assert as_json(value) == [[[1, None], [None, 2]], None, None, {"1": "a"}]


def test_a_large_tensor_never_becomes_one_list():
    tensor = np.ones((1, 200_000), np.float32)
    with Path(os.devnull).open("wb") as file, allocating_less_than(MiB // 2):
        JsonLines(file).write(Label("x"), Record(out=tensor))


def test_a_long_list_of_inputs_takes_little_memory(tmp_path):
    listed = tmp_path / "list.txt"
    listed.write_text("".join(f"holiday/photos/IMG_{number:06}.npy\n" for number in range(30_000)))
    with allocating_less_than(MiB):
        inputs = Inputs({"x": InputSpec(type="tensor")}, [], {}, str(listed), 1, bounded=True)
        assert sum(1 for _ in inputs) == inputs.count == 30_000
