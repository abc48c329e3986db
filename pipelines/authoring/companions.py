"""The files that come with a model: beside it on disk, or in its repository on the hub."""

from __future__ import annotations

import posixpath
from pathlib import Path

from tightrope.runtime.models import remote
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
