"""Engines by name and by file suffix."""

from __future__ import annotations

import pkgutil
from pathlib import Path

from tightrope.runtime.backends.base import Backend
from tightrope.schemas.errors import PipelineError, did_you_mean

DEFAULT_ENGINE = "onnxruntime"
_BUILT_IN = {
    DEFAULT_ENGINE: "tightrope.runtime.backends.ort.backend:OrtBackend",
    "openvino": "tightrope.runtime.backends.openvino.backend:OpenVinoBackend",
    "mindspore": "tightrope.runtime.backends.mindspore.backend:MindSporeBackend",
    "ascend": "tightrope.runtime.backends.ascend.backend:AscendBackend",
    "horizon": "tightrope.runtime.backends.horizon.backend:HorizonBackend",
}
_IN_WORKER = {
    DEFAULT_ENGINE: "tightrope.runtime.backends.worker.stock:OrtInWorker",
    "openvino": "tightrope.runtime.backends.worker.stock:OpenVinoInWorker",
}
ENGINE_BY_SUFFIX = {
    ".onnx": DEFAULT_ENGINE,
    ".xml": "openvino",
    ".mindir": "mindspore",
    ".ms": "mindspore",
    ".om": "ascend",
    ".hbm": "horizon",
}


def installed_engines() -> dict[str, str]:
    """Give each engine's backend, as module:Class, by its name."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="tightrope.engines")} | _BUILT_IN


def backend_class(engine: str) -> type[Backend]:
    """Import an engine's backend.

    `engine` is a built-in's name, an entry point's, or module:Class; then @INTERPRETER if it runs in a worker.
    """
    engine, _, python = engine.partition("@")
    if python:
        from tightrope.runtime.backends.worker.backend import DriverBackend

        plain = backend_class(_IN_WORKER.get(engine, engine))
        if not issubclass(plain, DriverBackend):
            raise PipelineError(f"the engine {engine!r} has no driver, so it cannot run under another `python`")
        return plain.under(python)
    target = engine if ":" in engine else _BUILT_IN.get(engine) or installed_engines().get(engine)
    if target is None:
        raise PipelineError(f"there is no engine {engine!r}{did_you_mean(engine, installed_engines())}")
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise PipelineError(f"cannot import the engine {engine!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise PipelineError(f"the engine {engine!r} is not a subclass of Backend")
    return found


def engine_for(path: str | None) -> str:
    """Give the engine that a model's suffix calls for."""
    return ENGINE_BY_SUFFIX.get(Path(path or "").suffix.lower(), DEFAULT_ENGINE)


def is_built_in(engine: str) -> bool:
    """Say whether an engine is one of Tightrope's own, in this process or in a worker."""
    return engine.partition("@")[0] in _BUILT_IN
