import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["run", "--help"], ["cache", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from tightrope.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert "click" in done.stdout.split()
    assert not {"numpy", "pydantic", "onnxruntime", "ruamel", "cv2", "PIL"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("rnu", "No such command"),
        ("check lood.yaml", "did you mean 'loud.yaml'?"),
        ("check loud.yaml --memory lots", "is not a size"),
        ("check loud.yaml --precision pf16", "unknown precision"),
        ("check loud.yaml --set nodes.out", "needs a name and a value"),
        ("check loud.yaml --set nodes.out.with=[1", "not valid YAML"),
        ("check negate.yaml --set models.ngg=a.onnx", "--set models.ngg: models has no 'ngg'; did you mean 'neg'?"),
        ("run loud.yaml", "nothing is given for the input 'words'"),
        ("run join.yaml x", "the inputs a, b have no value"),
        ("run join.yaml x --input c=1", "no input 'c'"),
        ("run join.yaml x --input a=1 --input b=2", "none is left"),
        ("run loud.yaml x --resume", "--resume needs --output"),
        ("run loud.yaml x --output gone/r.jsonl", "there is no folder gone"),
        ("run loud.yaml --inputs-from gone.txt", "cannot read the list of inputs gone.txt"),
        ("run level.yaml .", "holds no images"),
        ("run loud.yaml x --draw out", "needs a pipeline with an image input"),
        ("run level.yaml x --draw out --font steps.py", "not a TrueType or OpenType font"),
        ("run loud.yaml x --trace steps.py", "steps.py already exists"),
        ("run loud.yaml x --trace a -o ./a", "different files"),
        ("run loud.yaml x --stats --ray local", "do not go with --ray"),
        ("run count.yaml x.png --ray local", "give --ray only videos"),
        ("run loud.yaml x --show otu", "--show"),
    ],
)
def test_a_bad_call_exits_2(tightrope, arguments, expected):
    done = tightrope.here(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert expected in done.err


def test_check_reports_faults_of_every_kind_at_once(tightrope):
    assert tightrope.here("check", "negate.yaml").status == 0
    Path("bad.yaml").write_text(Path("negate.yaml").read_text().replace("in: x", "in: z") + "memroy: 1GiB\n")
    done = tightrope.here("check", "bad.yaml", "--set", "nodes.best.k=many")
    assert done.status == 2
    for place in ("bad.yaml:4", "bad.yaml:6", "--set nodes.best.k"):
        assert place in done.err


@pytest.mark.slow
def test_the_budget_that_a_refusal_names_works(tightrope):
    refused = tightrope("run", "negate.yaml", "x.npy", "--memory", "20MiB", "--output", "r.jsonl")
    assert refused.status == 2
    assert not list(Path().glob("r.jsonl*"))
    smallest = max(map(int, re.findall(r"(\d+)MiB", refused.err)))
    assert tightrope("run", "negate.yaml", "x.npy", "--memory", f"host={smallest}MiB").status == 0


@pytest.mark.slow
def test_the_budget_that_the_plan_names_works(tightrope):
    assert "neg" in tightrope.here("plan", "negate.yaml").out
    plan = json.loads(tightrope("plan", "negate.yaml", "--json").out)
    assert plan["peak_bytes"].keys() == {"host"}
    assert tightrope("run", "negate.yaml", "x.npy", "--memory", str(plan["smallest_bytes"]["host"])).status == 0


@pytest.mark.slow
def test_prepare_fills_the_cache_and_clear_empties_it(tightrope, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(Path("own").absolute()))
    empty = tightrope.here("cache", "list").out
    assert tightrope.here("prepare", "negate.yaml").status == 0
    assert "neg" in tightrope.here("cache", "list").out
    assert tightrope.here("cache", "clear").status == 0
    assert tightrope.here("cache", "list").out == empty


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_options_built_ins_and_files(tightrope):
    script = """
        eval "$(_TIGHTROPE_COMPLETE=bash_source tightrope)"
        compopt() { echo -n "option $2"; }
        offer() {
            COMP_WORDS=(tightrope "$@") COMP_CWORD=$# COMPREPLY=()
            _tightrope_completion tightrope
            echo "${COMPREPLY[*]}"
        }
        offer ru; offer run --res; offer run cla; offer plan co; offer run loud.yaml x; offer run --precision prefer_fp1
    """
    Path("clamp.yaml").touch()
    path = os.pathsep.join([str(tightrope.program.parent), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    files = "option default"
    assert done.stdout.splitlines() == ["run", "--resume", "classify clamp.yaml", files, files, "prefer_fp16"]


def test_verbose_shows_where_an_error_came_from(tightrope):
    assert "steps.py" not in tightrope.here("run", "loud.yaml", "bad").err
    for arguments in (["-v", "run", "loud.yaml", "bad"], ["run", "loud.yaml", "bad", "-v"]):
        assert 'raise ValueError("a bad word")' in tightrope.here(*arguments).err
