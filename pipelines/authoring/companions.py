"""The files that come with a model: beside it on disk, or in its repository on the hub."""

from __future__ import annotations

import logging
import posixpath
from pathlib import Path
from typing import Any

from tightrope.runtime.models import remote
from tightrope.runtime.models.builders.checkpoint import read_json
from tightrope.runtime.models.sources import find_file
from tightrope.schemas.errors import PipelineError


def companion(model: str, name: str) -> str | None:
    """Find the file called `name` that comes with a model, and give it as a pipeline would spell it."""
    if not model.startswith(remote.HUB):
        file = (Path(model) if Path(model).is_dir() else Path(model).parent) / name
        return str(file) if file.is_file() else None
    folder = posixpath.dirname(model) if model.endswith((".onnx", ".safetensors")) else model.rstrip("/")
    # Exports lie in onnx/, below the files that describe them.
    for reference in dict.fromkeys(f"{place}/{name}" for place in (folder.removesuffix("/onnx"), folder)):
        try:
            remote.fetch_file(reference)
        except PipelineError:
            continue
        return reference
    return None


def companion_settings(model: str, name: str) -> dict[str, Any]:
    """Read the JSON object called `name` that comes with a model. One that is missing or damaged gives nothing."""
    if (file := companion(model, name)) is None:
        return {}
    try:
        return read_json(find_file(file, Path.cwd()))
    except PipelineError as error:
        logging.getLogger("tightrope").warning("%s is not used: %s", file, error)
        return {}
