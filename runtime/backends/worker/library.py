"""Finds an interpreter, and an engine's module under it, without importing that module."""

from __future__ import annotations

import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tightrope.runtime.backends.worker.link import environment_for
from tightrope.schemas.errors import EngineError, PipelineError

_FIND = (
    "import sys; sys.version_info >= (3, 7) or sys.exit('it is older than Python 3.7');"
    "sys.path[:] = filter(None, sys.path); import importlib.util as u; s = u.find_spec(sys.argv[1]);"
    "print('found:' + (s and s.origin or ''))"
)
_FIND_SECONDS = 30


def find_interpreter(python: str, folder: Path) -> str:
    """Give an interpreter's full path. A bare name is looked up on the PATH.

    Links are not followed, since a virtual environment's interpreter is one.
    """
    found = shutil.which(str(folder / Path(python).expanduser()) if "/" in python else python)
    if found is None:
        raise PipelineError(f"`python` is {python}, which is not a program; name an interpreter, as in env/bin/python")
    return str(Path(found).absolute())


def find_library(module: str, python: str | None) -> Path | None:
    """Give the file of a module under that interpreter, or under this one. It is None if the module is missing."""
    if python:
        return _find_under(python, module)
    spec = find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


@cache
def _find_under(python: str, module: str) -> Path | None:
    try:
        answer = subprocess.run(
            [python, "-c", _FIND, module],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment_for(python),
            timeout=_FIND_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(f"cannot run {python}: {error}") from None
    _, answered, origin = answer.stdout.rpartition("found:")
    if not answered:
        cause = answer.stderr.strip().rpartition("\n")[2] or "it does not act like Python"
        raise EngineError(f"cannot use {python} for a worker: {cause}")
    return Path(origin.strip()) if origin.strip() else None
