"""What the command itself holds must not grow with the job."""

import io
import json
import os
import random
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.command import named_budget
from support.memory import watch
from tightrope.batch.items import Label
from tightrope.batch.sinks.json_lines import JsonLines
from tightrope.batch.sources import Inputs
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


@pytest.mark.slow
def test_a_long_list_of_inputs_takes_little_memory(tmp_path):
    listed = tmp_path / "list.txt"
    listed.write_text("".join(f"holiday/photos/IMG_{number:06}.npy\n" for number in range(30_000)))
    with allocating_less_than(MiB):
        inputs = Inputs({"x": InputSpec(type="tensor")}, [], {}, str(listed), 1, bounded=True)
        assert sum(1 for _ in inputs) == inputs.count == 30_000


def test_long_text_is_written_in_pieces():
    text = 'é"\U0001f600\udce9' * 20_000
    assert as_json(text) == text


def test_a_large_folder_is_read_in_the_same_order_as_a_small_one(tmp_path, monkeypatch):
    names = ["b", "B", "a b", "a.b", "é", "\uffee", "\U0001f600"]
    if sys.platform == "linux":
        names.append(os.fsdecode(b"\xe9"))
    for name in names:
        (tmp_path / f"{name}.npy").touch()
    monkeypatch.setattr("tightrope.nodes.sorted_names._MOST_RESIDENT_BYTES", 150)
    inputs = Inputs({"x": InputSpec(type="tensor")}, [str(tmp_path)], {}, None, 1, bounded=True)
    assert [Path(entry.name).name for entry in inputs.entries()] == sorted(f"{name}.npy" for name in names)


def test_room_is_set_aside_for_reading_the_largest_text(tmp_path):
    path = tmp_path / "wide.txt"
    path.write_text("\U0001f600" + "a" * 1_000_000 + "\n", encoding="utf-8")
    inputs = Inputs({"x": InputSpec(type="text")}, ["a word", str(path)], {}, None, 1, bounded=True)
    with allocating_less_than(inputs.set_aside + MiB):
        assert [len(item.inputs["x"]) for item in inputs] == [6, 1_000_001]


def at_smallest_budget(tightrope, *arguments):
    """Run at the budget that a refusal names, and check the peak from outside."""
    command = [tightrope.program, "run", *arguments, "--memory"]
    budget = named_budget(watch([*command, "1MiB"]).stderr)
    done = watch([*command, budget])
    assert done.peak <= budget, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_listing_a_huge_folder_stays_inside_the_smallest_budget(tightrope):
    Path("in").mkdir()
    Path("in/a.txt").write_text("a")
    chance = random.Random(0)
    for _ in range(40_000):  # One wide character makes a name take 1 KiB in Python. Links are quick to make.
        os.link("x.npy", f"in/\U0001f600{chance.randbytes(120).hex()}.raw")
    assert at_smallest_budget(tightrope, "paced.yaml", "in", "--json").stdout.count("\n") == 1


LARGE = """\
import numpy

def text(image):
    return "\\x01" * 8_000_000

def shapes(image):
    points = numpy.random.default_rng(0).random((1000, 2), numpy.float32)
    return [{"landmarks": points, "quad": points}] * 300
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("node", "options"),
    [("text", []), ("text", ["-o", os.devnull]), ("shapes", ["--draw", "out", "--trace", os.devnull])],
)
def test_writing_a_large_result_stays_inside_the_smallest_budget(tightrope, node, options):
    Path("large.py").write_text(LARGE)
    Image.new("RGB", (64, 64)).save("a.png")
    settings = ["--set", f"nodes.out.call=large.py:{node}", "--set", "nodes.out.memory=40MiB"]
    done = at_smallest_budget(tightrope, "level.yaml", "a.png", *settings, *options)
    assert done.status == 0, done.stderr
