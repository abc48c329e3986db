"""A model's `options`: a few of our own, session entries (whose names have dots), and the provider's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tightrope.schemas.errors import PipelineError, did_you_mean

CUSTOM_OPS, PARALLEL_OPS, LIBRARY, TENSORRT = _OURS = ("custom_ops", "parallel_ops", "library", "tensorrt")
_GRAPH_CAPTURE = ("enable_cuda_graph", "trt_cuda_graph_enable")


def as_text(value: Any) -> str:
    """Spell a value as onnxruntime reads it, with 1 and 0 for true and false."""
    return str(int(value) if isinstance(value, bool) else value)


def session_entries(options: Mapping[str, Any]) -> dict[str, str]:
    """Give the options that configure a session."""
    return {key: as_text(value) for key, value in options.items() if "." in key}


def provider_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Give the options that are passed on to the device's provider."""
    return {key: as_text(value) for key, value in options.items() if "." not in key and key not in _OURS}


def checked(options: Mapping[str, Any], device: str, folder: Path) -> dict[str, Any]:
    """Give the options with full paths for their libraries, or raise PipelineError if one is wrong."""

    def found(key: str, name: Any) -> str:
        if not isinstance(name, str | Path) or not (path := folder / Path(name).expanduser()).is_file():
            raise PipelineError(f"the option `{key}` names {str(name)!r}, which is not a file (looked in {folder})")
        return str(path.absolute())

    made, on_cpu = dict(options), (CUSTOM_OPS, PARALLEL_OPS)
    unknown = [key for key in options if "." not in key and key not in on_cpu]
    if unknown and device == "cpu":
        hint = f"{did_you_mean(unknown[0], on_cpu)} (or a session entry, such as session.disable_prepacking)"
        raise PipelineError(f"onnxruntime has no option {unknown[0]!r} on the cpu{hint}")
    count = options.get(PARALLEL_OPS, 1)
    if type(count) is not int or count < 1:
        raise PipelineError(f"the option `{PARALLEL_OPS}` is how many operators may run at once, not {count!r}")
    if not isinstance(options.get(TENSORRT, False), bool):
        raise PipelineError(f"the option `{TENSORRT}` is true or false, not {options[TENSORRT]!r}")
    if options.get(TENSORRT) and not device.startswith("cuda:"):
        raise PipelineError(f"the option `{TENSORRT}` needs a device such as cuda:0, not {device}")
    for key in _GRAPH_CAPTURE:
        if as_text(options.get(key, 0)).lower() not in ("0", "false"):
            raise PipelineError(
                f"the option `{key}` would give wrong answers, so leave it out: a captured graph keeps the addresses "
                "of its first run's tensors, and each item has its own"
            )
    libraries = options.get(CUSTOM_OPS)
    if libraries is not None:
        listed = libraries if isinstance(libraries, list | tuple) else [libraries]
        made[CUSTOM_OPS] = [found(CUSTOM_OPS, name) for name in listed]
    if LIBRARY in options:
        made[LIBRARY] = found(LIBRARY, options[LIBRARY])
    return made
