"""The checks here are run by the scripts beside them, each of which makes an interpreter for its platform."""

import os
from pathlib import Path

import pytest

from support.memory import watch


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def python():
    return Path(os.environ["PLATFORM_FOLDER"], "python")


@pytest.fixture
def command(python):
    return [python, "-c", "from tightrope.cli import main; main()"]


@pytest.fixture
def emulated(command):
    """Runs the command on the platform, and reads its memory from outside."""
    return lambda *arguments: watch([*command, *arguments], interval=0.02)
