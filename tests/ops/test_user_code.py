"""Users' Python: each folder's modules stay its own, and a function can ask for the image's transform."""

import os
import sys

import numpy as np
import pytest

from support.command import written
from tightrope import Pipeline, PipelineError

SPEC = {"inputs": {"x": "text"}, "nodes": {"y": {"op": "python", "call": "steps.py:answer"}}}
HELPERS = ("helpers.py", "tools/inner.py", "bare/inner.py", "lib/vendored.py")
WAYS = {
    "import": ("import helpers", "helpers.VALUE", "helpers.py"),
    "from": ("from helpers import VALUE", "VALUE", "helpers.py"),
    "in a function": ("def late():\n import helpers\n return helpers.VALUE", "late()", "helpers.py"),
    "through another": ("import middle", "middle.helpers.VALUE", "helpers.py"),
    "package": ("import tools.inner", "tools.inner.VALUE", "tools/inner.py"),
    "relative": ("from tools import VALUE", "VALUE", "tools/inner.py"),
    "no __init__": ("from bare import inner", "inner.VALUE", "bare/inner.py"),
    "by name": ("import importlib\nfound = importlib.import_module('helpers')", "found.VALUE", "helpers.py"),
    "pickle": ("import pickle\nvalue = pickle.loads(b'chelpers\\nVALUE\\n.')", "value", "helpers.py"),
    "sys.path": (
        "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\nimport vendored",
        "vendored.VALUE",
        "lib/vendored.py",
    ),
}


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def project(folder, value, opening, expression):
    files = dict.fromkeys((*HELPERS, "unused.py"), f"VALUE = {value}") | {
        "middle.py": "import helpers",
        "tools/__init__.py": "from .inner import VALUE",
        "steps.py": f"{opening}\ndef answer(x):\n return {expression}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return written(SPEC, folder / "p.yaml")


def answer_and_fingerprint(path):
    with Pipeline(path) as pipeline:
        return pipeline.run("").y, pipeline.fingerprint()


@pytest.mark.parametrize("way", WAYS)
def test_two_folders_keep_their_own_helpers(tmp_path, way):
    opening, expression, _ = WAYS[way]
    paths = [project(tmp_path / str(value), value, opening, expression) for value in (1, 2)]
    with Pipeline(paths[0]) as first, Pipeline(paths[1]) as second:
        assert [second.run("").y, first.run("").y] == [2, 1]
        assert first.fingerprint() != second.fingerprint()


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_helper_changes_the_answer_and_the_fingerprint(tmp_path, way):
    opening, expression, helper = WAYS[way]
    path = project(tmp_path, 1, opening, expression)
    before = answer_and_fingerprint(path)
    (tmp_path / "unused.py").write_text("VALUE = 3")
    assert answer_and_fingerprint(path) == before
    (tmp_path / helper).write_text("VALUE = 2")
    answer, fingerprint = answer_and_fingerprint(path)
    assert answer == 2 and fingerprint != before[1]


def test_the_program_keeps_its_own_modules_and_shares_those_of_its_folder(tmp_path, monkeypatch):
    own, other = (project(tmp_path / str(value), value, "import helpers", "helpers.VALUE") for value in (1, 2))
    assert answer_and_fingerprint(other)[0] == 2
    monkeypatch.syspath_prepend(own.parent)
    import helpers

    try:
        assert helpers.VALUE == 1
        helpers.VALUE = 7
        assert answer_and_fingerprint(own)[0] == 7
        assert answer_and_fingerprint(project(tmp_path / "3", 3, "import helpers", "helpers.VALUE"))[0] == 3
    finally:
        del sys.modules["helpers"]


def test_a_neighbour_does_not_hide_a_library_that_is_in_use(tmp_path):
    path = project(tmp_path, 1, "import os, numpy, wave", "[os.sep, int(numpy.sum([1, 2])), wave.WAVE_FORMAT_PCM]")
    (tmp_path / "os.py").write_text("raise SystemExit")
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    (tmp_path / "wave").mkdir()
    assert answer_and_fingerprint(path)[0] == [os.sep, 3, 1]


def test_a_helper_that_fails_is_a_problem_of_the_pipeline(tmp_path):
    path = project(tmp_path, "1 / 0", "import helpers", "0")
    with pytest.raises(PipelineError, match=r"importing steps\.py failed: ZeroDivisionError"):
        Pipeline(path)


@pytest.mark.parametrize("wiring", [["small", "box"], {"image": "small", "box": "box"}])
def test_a_function_can_ask_for_the_transform(wiring):
    def cut(image, box, frame):
        (left, top), (right, bottom) = frame.find(np.reshape(box, (2, 2))).round().astype(int)
        return [frame.locate([right, bottom]).tolist(), image[top:bottom, left:right].shape]

    nodes = {
        "small": {"op": "decode", "max_side": 20},
        "box": {"op": "python", "call": lambda _: [40, 0, 80, 20]},
        "cut": {"op": "python", "call": cut, "in": wiring},
    }
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes}) as pipeline:
        assert pipeline.run(np.zeros((40, 80, 3), np.uint8)).cut == [[80, 20], [5, 10, 3]]


def test_a_parameter_named_frame_still_takes_what_is_wired_to_it():
    nodes = {"rgb": {"op": "decode"}, "shape": {"op": "python", "call": lambda frame: frame.shape}}
    with Pipeline({"inputs": {"photo": "image"}, "nodes": nodes}) as pipeline:
        assert pipeline.run(np.zeros((4, 8, 3), np.uint8)).shape == [4, 8, 3]
    with pytest.raises(PipelineError, match="not made from an image"):
        Pipeline({"inputs": {"x": "text"}, "nodes": {"y": {"op": "python", "call": lambda x, frame: x}}})
