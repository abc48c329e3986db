"""A model's `options`: a few of our own, session entries (whose names have dots), and the provider's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tightrope.schemas.errors import PipelineError, did_you_mean

CUSTOM_OPS, PARALLEL_OPS, LIBRARY, TENSORRT = _OURS = ("custom_ops", "parallel_ops", "library", "tensorrt")


def as_text(value: Any) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def session_entries(options: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in options.items() if "." in key}


def provider_options(options: Mapping[str, Any]) -> dict[str, str]:
    return {key: as_text(value) for key, value in options.items() if "." not in key and key not in _OURS}


def checked(options: Mapping[str, Any], device: str, folder: Path) -> dict[str, Any]:
    """With its libraries found."""

    def found(key: str, name: Any) -> str:
        if not isinstance(name, str | Path) or not (path := folder / Path(name).expanduser()).is_file():
            raise PipelineError(f"the option `{key}` names {str(name)!r}, which is not a file (looked in {folder})")
        return str(path.absolute())

    made, on_cpu = dict(options), (CUSTOM_OPS, PARALLEL_OPS)
    for key in options if device == "cpu" else ():
        if "." not in key and key not in on_cpu:
            hint = f"{did_you_mean(key, on_cpu)} (or a session entry, such as session.disable_prepacking)"
            raise PipelineError(f"onnxruntime has no option {key!r} on the cpu{hint}")
    if type(count := options.get(PARALLEL_OPS, 1)) is not int or count < 1:
        raise PipelineError(f"the option `{PARALLEL_OPS}` is how many operators may run at once, not {count!r}")
    if not isinstance(options.get(TENSORRT, False), bool):
        raise PipelineError(f"the option `{TENSORRT}` is true or false, not {options[TENSORRT]!r}")
    if options.get(TENSORRT) and not device.startswith("cuda:"):
        raise PipelineError(f"the option `{TENSORRT}` needs a device such as cuda:0, not {device}")
    if (names := options.get(CUSTOM_OPS)) is not None:
        made[CUSTOM_OPS] = [found(CUSTOM_OPS, each) for each in (names if isinstance(names, list | tuple) else [names])]
    if LIBRARY in options:
        made[LIBRARY] = found(LIBRARY, options[LIBRARY])
    return made
