"""Which file a pipeline's name means."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from tightrope.runtime.backends.registry import ENGINE_BY_SUFFIX
from tightrope.schemas.errors import PipelineError, did_you_mean

_BUILTIN = Path(__file__).parent.parent / "builtin"
MODEL_SUFFIXES = (*ENGINE_BY_SUFFIX, ".safetensors")


def builtins() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_BUILTIN.glob("*.yaml"))}


def builtin_named(name: str) -> Path | None:
    return builtins().get(name.removesuffix(".yaml"))


def find_pipeline(name: str, folder: Path) -> Path:
    """A file, else a built-in. A folder shadows nothing: people keep their photos in one called `detect`."""
    file = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
    is_folder = os.path.isdir(file)  # noqa: PTH112 (pathlib's raises for a name that is too long)
    if name.startswith("hf://") or file.suffix.lower() in MODEL_SUFFIXES:
        raise PipelineError(f"{name!r} is a model; `tightrope init {shlex.quote(name)}` writes a pipeline for it")
    if os.path.exists(file) and not is_folder:  # noqa: PTH110
        return file
    if builtin := builtin_named(name):
        return builtin
    if is_folder:
        raise PipelineError(f"{name!r} is a folder, not a pipeline file or a built-in's name")
    raise PipelineError(f"there is no pipeline file or built-in called {name!r}{_suggestion(name, file)}")


def _suggestion(name: str, file: Path) -> str:
    try:
        beside = [str(Path(name).parent / each.name) for each in file.parent.glob("*.y*ml")]
    except (OSError, ValueError):
        beside = []
    near = did_you_mean(name, [*builtins(), *beside])
    return near if near.endswith("?") else f"; the built-ins are {', '.join(builtins())}"
