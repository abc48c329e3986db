"""`doctor`, `list`, what starting up loads, and adding an op."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.data import ROOT
from support.newcomer import tightrope
from tightrope.loading.files import builtins
from tightrope.nodes.registry import built_in_names

HEAVY = {"onnxruntime", "onnx", "openvino", "mindspore_lite", "cv2", "PIL", "numpy", "pydantic", "huggingface_hub"}
SHOUT = '''\
from tightrope.nodes.base import Op


class ShoutOut(Op):
    """Make text loud."""

    marks: int = 1

    def run(self, text):
        return text.upper() + "!" * self.marks
'''
SHOUTING = "inputs: {words: text}\nnodes:\n  loud: {op: shout_out, marks: 2}\n"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """The current folder is also on the path, so what is put there counts as installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def install(name, entry_points=""):
    folder = Path(f"{name.replace('-', '_')}-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(entry_points)


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("code", ["import tightrope", "from tightrope.cli import main; main()"])
def test_importing_and_help_load_no_engine(code):
    loaded = python(f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{code}", "--help").split()
    assert "tightrope" in loaded
    assert not HEAVY & set(loaded)


@pytest.mark.slow
def test_doctor_survives_broken_engines_and_flags_clashes(monkeypatch):
    Path("crashing.py").write_text("import os\nos._exit(9)\n")
    Path("raising.py").write_text("raise OSError('libtoy.so is missing')\n")
    install("toys", "[tightrope.engines]\ncrashing = crashing:Engine\nraising = raising:Engine\n")
    install("onnxruntime-gpu")
    install("opencv-python")
    Path("broken-1.0.dist-info").mkdir()
    Path("a file").touch()
    monkeypatch.setenv("TIGHTROPE_CACHE", "a file/cache")
    report = tightrope("doctor").stdout
    assert "crashing: not available" in report
    assert "libtoy.so is missing" in report
    assert "  onnxruntime:\n    cpu" in report
    assert "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu" in report
    assert "opencv-python and opencv-python-headless clash" in report
    assert "cannot be written" in report


@pytest.mark.slow
def test_list_has_every_built_in_and_op_of_other_packages():
    Path("loud.py").write_text(SHOUT)
    Path("p.yaml").write_text(SHOUTING)
    install("loud", "[tightrope.ops]\nshout_out = loud:ShoutOut\nbroken = nowhere:Op\n")
    done = tightrope("list")
    names = {line.split()[0] for line in done.stdout.splitlines() if line.startswith("  ")}
    assert names == {*builtins(), *built_in_names(), "pipeline", "shout_out"}
    assert "'broken' is left out" in done.stderr
    assert "HEY!!" in tightrope("run", "p.yaml", "hey").stdout


@pytest.mark.slow
def test_a_new_op_takes_one_file():
    for folder in ("pipelines", "nodes", "runtime", "schemas"):
        shutil.copytree(ROOT / folder, "tightrope" if folder == "pipelines" else f"tightrope/{folder}")
    Path("tightrope/nodes/ops/shout_out.py").write_text(SHOUT)
    Path("p.yaml").write_text(SHOUTING)
    main = "from tightrope.cli import main; main()"
    assert json.loads(python(main, "run", "p.yaml", "hey", "--json"))["outputs"] == {"loud": "HEY!!"}
    assert "Make text loud" in python(main, "list")
    assert "marks" in json.loads(python(main, "schema"))["$defs"]["ShoutOut"]["properties"]
