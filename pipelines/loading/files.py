"""Which file a pipeline's name means."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from tightrope.runtime.backends.registry import ENGINE_BY_SUFFIX
from tightrope.schemas.errors import PipelineError, nearest

_BUILTIN = Path(__file__).parent.parent / "builtin"
MODEL_SUFFIXES = (*ENGINE_BY_SUFFIX, ".safetensors")


def builtins() -> dict[str, Path]:
    """Give each built-in pipeline's file, by its name."""
    return {file.stem: file for file in sorted(_BUILTIN.glob("*.yaml"))}


def builtin_named(name: str) -> Path | None:
    return builtins().get(name.removesuffix(".yaml"))


def find_pipeline(name: str, folder: Path) -> Path:
    """Find the file of this name, or else the built-in.

    A folder hides no built-in, since people keep their photos in one called `detect`.
    """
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
    """Give the end of a sentence about an unknown pipeline: the nearest name, or else the built-ins."""
    try:
        beside = [str(Path(name).parent / neighbour.name) for neighbour in file.parent.glob("*.y*ml")]
    except (OSError, ValueError):
        beside = []
    near = nearest(name, [*builtins(), *beside])
    return f"; did you mean {near!r}?" if near else f"; the built-ins are {', '.join(builtins())}"
