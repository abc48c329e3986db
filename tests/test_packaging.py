"""Installed outside the checkout, from a wheel and from a git URL."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.data import ROOT

FOLDERS = {"pipelines": "tightrope", **{each: f"tightrope/{each}" for each in ("nodes", "runtime", "schemas")}}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("uv") or not shutil.which("git"), reason="needs uv and git"),
]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files as they are now, committed or not, in a repository of their own."""
    clone = tmp_path_factory.mktemp("clone")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *command)
    return clone


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("uv", "build", "--quiet", "--wheel", "--out-dir", folder, clone)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file(clone, wheel):
    tracked = [each.partition("/") for each in run("git", "-C", clone, "ls-files", *FOLDERS).splitlines()]
    wanted = {f"{FOLDERS[folder]}/{rest}" for folder, _, rest in tracked}
    assert {"tightrope/py.typed", "tightrope/builtin/classify.yaml"} <= wanted
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_classifies_a_photo(source, clone, wheel, tmp_path):
    run("uv", "venv", "--quiet", "--python", sys.executable, tmp_path / "env")
    package = wheel if source == "wheel" else f"git+{clone.as_uri()}"
    run("uv", "pip", "install", "--quiet", "--python", tmp_path / "env", package, cwd=tmp_path)
    command = [tmp_path / "env/bin/tightrope", "run", "classify", ROOT / "samples/coffee.jpg", "--json"]
    assert json.loads(run(*command, cwd=tmp_path))["outputs"]["best"][0]["label"] == "espresso"
