"""--show, --stats, --trace and --draw."""

import json
import re
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.memory import MiB, watch
from support.strict_engine import WIDTH, strict_model
from tightrope import Pipeline
from tightrope.pipeline import view_of
from tightrope.reports.measured import planned_and_measured
from tightrope.reports.trace import tracing
from tightrope.runtime.graph.steps import Cut
from tightrope.runtime.preparing import stage

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")

FIND = """\
def find(image):
    return [
        {"box": [20, 40, 80, 100], "label": "cat\\n\\udc80\\0", "score": 0.5, "landmarks": [[50, 70]]},
        {"quad": [[20, 150], [80, 150], [80, 180], [20, 180]], "text": "é" * 10_000},
        {"box": [float("nan"), 0, 1, 1]}, {"box": "no box"}, {"box": [1e300, 1e300, 2e300, 2e300]}, None,
    ]
"""
MARKS = "inputs: {photo: image}\nnodes:\n  rgb: {op: decode, max_side: 64}\n  out: {op: python, call: 'find.py:find'}\n"
NESTED = """\
inputs: {x: tensor}
nodes:
  whole: {op: pipeline, file: negate.yaml}
  each:
    for_each: whole.best
    nodes:
      said: {op: python, call: 'steps.py:paced', in: item.label}
      inner: {op: pipeline, file: negate.yaml, in: x}
      loud: {op: python, call: 'steps.py:loud', in: said}
"""


@pytest.fixture
def marks(tightrope):
    Path("find.py").write_text(FIND, encoding="utf-8")
    Path("marks.yaml").write_text(MARKS)


def grey(name, size=(200, 200), **options):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", size, (90, 90, 90)).save(name, **options)


def is_marked(picture, x, y):
    return max(abs(level - 90) for level in picture.getpixel((x, y))) > 60


def test_show_adds_any_node_and_changes_no_other(tightrope):
    Path("p.yaml").write_text(NESTED)
    shown = ["whole.y", "whole.best.0.label", "each.said", "each.inner.y", "x", "each"]
    done = tightrope.here("run", "p.yaml", "x.npy", "--json", *(f"--show={name}" for name in shown))
    assert done.lines[0]["outputs"] == {
        "each": ["BEE", "CAT"],
        "whole.y": [[-3, -1, -2]],
        "whole.best.0.label": "bee",
        "each.said": [{"said": "bee"}, {"said": "cat"}],
        "each.inner.y": [{"inner.y": [[-3, -1, -2]]}] * 2,
        "x": [[3, 1, 2]],
    }


def test_stats_go_to_stderr_and_cut_no_model(tightrope, monkeypatch):
    cuts, real = [], stage.job_for
    monkeypatch.setattr(stage, "job_for", lambda *given: cuts.append(given[-1]) or real(*given))
    done = tightrope.here("run", "negate.yaml", "x.npy", "x.npy", "--json", "--stats", "--threads", "1")
    assert (len(done.lines), cuts) == (2, [Cut.NONE])
    for row in (r"items +2", r"peak on host +\S+iB +\S+iB", r"loads of neg +once +1,", r"copies +0 +0", r"y .* ms an"):
        assert re.search(f"^{row}", done.err, re.MULTILINE), done.err


def test_a_trace_and_stats_show_loads_unloads_and_copies(tmp_path):
    spec = {
        "inputs": {"x": "tensor"},
        "models": {name: strict_model([8], add=add, device="toy") for name, add in (("a", 1), ("b", 2))},
        "nodes": {"first": {"op": "infer", "model": "a"}, "second": {"op": "infer", "model": "b"}},
    }
    with Pipeline(spec, memory={"toy": "12MiB"}, threads=1) as pipeline:
        with tracing(view_of(pipeline), tmp_path / "t.json", pytest.fail):
            for _ in range(3):
                pipeline.run(np.zeros((1, WIDTH), np.float32))
        table = planned_and_measured(view_of(pipeline), pipeline.stats())
        assert re.search(r"^copies +2 a row +6, 48KiB to devices", table, re.MULTILINE)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert Counter(event["cat"] for event in events if "cat" in event) == {"step": 9, "copy": 6, "load": 6, "unload": 5}
    assert {event["name"] for event in events if event["ph"] == "C"} == {"resident memory", "toy memory"}


def test_a_trace_has_every_step_and_none_overlap_in_a_lane(tightrope):
    assert tightrope.here("run", "negate.yaml", *["x.npy"] * 50, "--trace", "t.json", "--threads", "2").status == 0
    steps = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event.get("cat") == "step"]
    assert sum(step["name"] == "best" for step in steps) == 50
    ordered = sorted((step["tid"], step["ts"], step["ts"] + step["dur"]) for step in steps)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(ordered))


@linux
def test_a_trace_that_fills_the_disk_loses_no_result(tightrope):
    done = tightrope.here("run", "loud.yaml", *["a"] * 100, "--json", "--trace", "/dev/full")
    assert (done.status, len(done.lines)) == (1, 100)
    assert "is incomplete: No space left" in done.err


def test_marks_land_on_the_upright_picture(tightrope, marks):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey("turned.jpg", (300, 200), exif=exif)
    assert tightrope.here("run", "marks.yaml", "turned.jpg", "--draw", "new/out").status == 0
    with Image.open("new/out/turned.jpg") as picture:
        assert (picture.size, dict(picture.getexif())) == ((200, 300), {})
        assert all(is_marked(picture, *point) for point in [(20, 70), (80, 70), (50, 100), (50, 70), (50, 180)])
        assert not any(is_marked(picture, *point) for point in [(35, 85), (50, 165), (150, 250)])
        assert np.asarray(picture)[27:39, 20:60].std() > 30  # The caption.


def test_drawings_replace_nothing_and_are_not_taken_for_inputs(tightrope, marks):
    for name in ("a/cat.jpg", "a/cat.png", "b/cat.jpg"):
        grey(name)
    Path("b/empty.jpg").touch()
    before = Path("a/cat.jpg").read_bytes()
    assert tightrope.here("run", "marks.yaml", "a", "b", "--draw", "a").status == 1
    assert {each.name for each in Path("a").iterdir()} == {"cat.jpg", "cat.png", "cat~1.jpg", "cat~2.jpg", "cat~3.jpg"}
    assert Path("a/cat.jpg").read_bytes() == before
    for _ in range(2):
        tightrope.here("run", "marks.yaml", "b", "--draw", "b/a", "--output", "r.jsonl", "--resume")
        assert [each.name for each in Path("b/a").iterdir()] == ["cat.jpg"]
        assert len(Path("r.jsonl").read_text().splitlines()) == 2


def test_each_frame_is_drawn_on_its_own_pixels(tightrope, marks):
    writer = cv2.VideoWriter("a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (208, 208))
    for level in range(6):
        writer.write(np.full((208, 208, 3), (0, 0, 40 * level), np.uint8))
    writer.release()
    assert tightrope.here("run", "marks.yaml", "a.avi", "--every", "2", "--draw", "out").status == 0
    files = sorted(Path("out").iterdir())
    assert [each.name for each in files] == ["a-000000.jpg", "a-000002.jpg", "a-000004.jpg"]
    assert [cv2.imread(str(each))[200, 200, 2] for each in files] == pytest.approx([0, 80, 160], abs=6)


@linux
def test_drawing_stays_inside_the_budget(tightrope, marks):
    grey("in/a.jpg", (1920, 1080))
    grey("in/b.jpg", (4000, 3000))  # The pipeline reads an eighth of each side, but a drawing needs it whole.
    grey("in/c.jpg")
    budget = 105
    done = watch([tightrope.program, "run", "marks.yaml", "in", "--json", "--draw", "out", "--memory", f"{budget}MiB"])
    assert done.peak <= budget * MiB
    assert (done.status, done.stdout.count('"outputs"')) == (1, 3), done.stderr
    assert sorted(each.name for each in Path("out").iterdir()) == ["a.jpg", "c.jpg"]
    budget = int(re.search(r"cannot draw in/b.jpg: .* needs a budget of (\d+)MiB", done.stderr)[1])
    done = watch([tightrope.program, "run", "marks.yaml", "in/b.jpg", "--draw", "out", "--memory", f"{budget}MiB"])
    assert (done.status, done.peak <= budget * MiB) == (0, True)
    with Image.open("out/b.jpg") as picture:
        assert picture.size == (2048, 1536)
        assert is_marked(picture, 41, 45)  # The box's right edge, at 80 of 4000.
