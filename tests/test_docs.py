"""The manual is true. docs/contributing.md explains the words that may follow a fence's language."""

import ast
import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import click
import pytest
from pydantic import BaseModel

import tightrope
from support import ops_page
from support.data import ROOT, needs_data
from tightrope.cli.app import _tightrope as commands
from tightrope.loading import load
from tightrope.loading.yaml_file import read_yaml
from tightrope.runtime.build_graph import check
from tightrope.schemas import spec
from tightrope.schemas.validation import keys_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "samples").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)(.*)\n((?s:.*?))^\1```", re.MULTILINE)
READERS_OWN_FILE = re.compile("there is no (pipeline )?file|has no file yet")


@dataclass
class Block:
    language: str
    words: str
    code: str

    @property
    def runs(self):
        return "run" in self.words.split()

    def save(self):
        if title := re.search(r'title="(.+?)"', self.words):
            Path(title[1]).write_text(self.code, encoding="utf-8")


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language=None):
    found = (Block(each[2], each[3], textwrap.dedent(each[4])) for each in FENCE.finditer(read(page)))
    return [block for block in found if language in (None, block.language)]


def pages(wanted=lambda block: True):
    chosen = [page for page in PAGES if any(map(wanted, blocks(page)))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.slow
@needs_data
@pages(lambda block: block.runs)
def test_examples_run(page):
    shutil.copytree(ROOT / "samples", "samples")
    for block in blocks(page):
        block.save()
        if block.runs:
            shell = ["bash", "-euo", "pipefail"] if block.language == "sh" else [sys.executable]
            done = subprocess.run([*shell, "-c", block.code], capture_output=True, text=True, check=False)
            assert done.returncode == 0, f"{block.code}\n{done.stdout}{done.stderr}"


@needs_data
@pages(lambda block: block.language == "yaml")
def test_pipelines_pass_the_check(page):
    for block in blocks(page):
        block.save()
    for block in blocks(page, "yaml"):
        file = Path("example.yaml")
        file.write_text(block.code, encoding="utf-8")
        parsed = read_yaml(file)
        assert not parsed.problems
        if {"inputs", "nodes"} <= set(parsed.data):
            try:
                check(load(file))
            except tightrope.PipelineError as error:
                assert not [str(each) for each in error.problems if not READERS_OWN_FILE.search(each.message)]


@pages(lambda block: block.language == "python")
def test_python_imports_what_exists(page):
    for block in blocks(page, "python"):
        for each in ast.walk(ast.parse(block.code)):
            if isinstance(each, ast.ImportFrom) and each.module == "tightrope":
                assert {name.name for name in each.names} <= set(tightrope.__all__)


@pages(lambda block: block.language == "sh")
def test_commands_and_options_exist(page):
    context = click.Context(commands)
    for block in blocks(page, "sh"):
        for name, rest in re.findall(
            r"(?m)(?:^|run |&& |\| )tightrope (\w+)([^|&#\n]*)", block.code.replace("\\\n", "")
        ):
            command = commands.get_command(context, name)
            assert command, name
            known = {option for each in command.get_params(context) for option in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= known, name + rest


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", read(page))):
        target = page.parent / file if file else page
        headings = re.findall(r"(?m)^#+ (.*)", read(target)) if anchor and target.is_file() else []
        anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(f"{file}#{anchor}")
    assert not broken


def test_the_ops_page_is_current():
    assert read(ops_page.PAGE) == ops_page.text(), "refresh it with `./dev python tests/support/ops_page.py`"


def test_every_key_of_the_file_is_described():
    models = (each for each in vars(spec).values() if isinstance(each, type) and issubclass(each, BaseModel))
    text = read(ROOT / "docs" / "pipeline-file.md")
    assert not [key for model in models for key in keys_of(model) if not re.search(rf"[`{{]{key}[`:]", text)]


def test_every_public_name_is_described():
    text = read(ROOT / "docs" / "python.md")
    members = [name for kind in (tightrope.Pipeline, tightrope.Runtime) for name in dir(kind) if name[0] != "_"]
    assert not [name for name in (*tightrope.__all__, *members) if not re.search(rf"(`|\.|await ){name}\b", text)]
