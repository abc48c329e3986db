"""A model as the command line names it."""

from __future__ import annotations

import os
from pathlib import Path

from tightrope.loading.files import MODEL_SUFFIXES, builtins
from tightrope.runtime.models import remote, sources
from tightrope.schemas.errors import PipelineError, nearest
from tightrope.schemas.facts import Source
from tightrope.schemas.spec import ModelSpec


def open_model(name: str, **settings: str | None) -> tuple[ModelSpec, Source]:
    """Find a model, and give its spec, in which no path is relative, with what it takes and gives."""
    if name.startswith(remote.HUB):
        model = name
    else:
        model = str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111 (pathlib's raises for an unknown user)
        if name in builtins() and not Path(model).is_file():
            raise PipelineError(f"{name!r} is a built-in pipeline, not a model; try `tightrope plan {name}`")
        if name.endswith((".yaml", ".yml")):
            raise PipelineError(f"{name!r} is a pipeline file, not a model; `tightrope plan` describes those")
        if not os.path.exists(model) and not name.endswith(MODEL_SUFFIXES):  # noqa: PTH110 (as above)
            near = nearest(name, builtins())
            hint = f"; did you mean {near!r}?" if near else "; a model on the hub is written hf://owner/repository"
            raise PipelineError(f"there is no model file or built-in called {name!r}{hint}")
    python = settings.get("python") or ""
    if "/" in python:
        settings["python"] = str(Path(os.path.expanduser(python)).absolute())  # noqa: PTH111 (as above)
    spec = ModelSpec.model_validate({"path": model, **settings})
    return spec, sources.resolve("model", spec, Path.cwd())
