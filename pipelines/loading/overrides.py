"""`--set dotted.path=value`, applied to a pipeline before it is validated."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tightrope.loading import limits
from tightrope.loading.files import builtin_named
from tightrope.schemas.errors import KeyPath, did_you_mean
from tightrope.schemas.facts import HOST
from tightrope.schemas.spec import (
    DeviceSpec,
    InputSpec,
    ModelSpec,
    NodeSpec,
    PipelineSpec,
    StateSpec,
    is_model_data,
)
from tightrope.schemas.validation import keys_of, show

_SECTIONS: dict[str | int, type[BaseModel]] = {
    "inputs": InputSpec,
    "models": ModelSpec,
    "devices": DeviceSpec,
    "state": StateSpec,
}
# Mappings whose own keys may hold dots: engine options, tensor names and the overrides of an include.
_FLAT = ("options", "shapes", "in", "outputs", "set")


class NoSuchKey(ValueError):
    """An override's path leads nowhere."""


def override(data: Any, dotted: str, value: Any, folder: Path) -> tuple[Any, KeyPath]:
    """Give a copy of `data` with one value set, and that value's key path. Files in `value` start from `folder`."""
    parts = dotted.split(".")
    if not all(parts) or len(parts) > limits.YAML_DEPTH:
        raise NoSuchKey("this is not a dotted path, such as nodes.best.k")
    return _set(data, (), parts, value, folder)


def as_written(value: Any) -> Any:
    """Give the top level of a spec object or a mapping as a new dict, with only the keys that were stated."""
    if not isinstance(value, BaseModel):
        return dict(value) if isinstance(value, Mapping) else value
    fields = type(value).model_fields
    given = {
        field.alias or name: getattr(value, name) for name, field in fields.items() if name in value.model_fields_set
    }
    return given | (value.model_extra or {})


def _set(old: Any, path: KeyPath, parts: Sequence[str], value: Any, folder: Path) -> tuple[Any, KeyPath]:
    """Set a value below `old`, which lies at `path`. Give the changed copy of `old`, and the path that was reached."""
    if not parts:
        value = _anchored(value, path, folder)
        if _spec_at(path) is not ModelSpec or isinstance(value, Mapping | ModelSpec):
            return value, path
        settings = {key: setting for key, setting in _opened(old, path).items() if key not in ("path", "data")}
        return settings | _opened(value, path), path
    container = _opened(old, path)
    if isinstance(container, list):
        if not (parts[0].isdecimal() and int(parts[0]) < len(container)):
            raise NoSuchKey(f"{_dotted(path)} is a list of {len(container)}, counted from 0, with no {parts[0]!r}")
        index = int(parts[0])
        container[index], reached = _set(container[index], (*path, index), parts[1:], value, folder)
        return container, reached
    if not isinstance(container, dict):
        raise NoSuchKey(f"{_dotted(path)} is {show(old)}, which has no {parts[0]!r}")
    key, rest = _next_key(container, path, parts)
    container[key], reached = _set(container.get(key), (*path, key), rest, value, folder)
    return container, reached


def _opened(value: Any, path: KeyPath) -> Any:
    """Give a copy of a value that can be changed, with any short form written out."""
    if value is None:
        return {}
    if isinstance(value, Mapping | BaseModel):
        return as_written(value)
    if _spec_at(path) is ModelSpec:
        return {"data" if is_model_data(value) else "path": value}
    if _spec_at(path) is InputSpec:
        return {"type": value}
    if path == ("memory",):
        return {HOST: value}
    return list(value) if isinstance(value, list | tuple) else value


def _next_key(container: Mapping[Any, Any], path: KeyPath, parts: Sequence[str]) -> tuple[str | int, Sequence[str]]:
    """Split the next key off a dotted path, and give it with the rest. A key may itself hold dots."""
    existing = {str(key): key for key in container}
    if path[-1:] == ("set",):
        return ".".join(parts), ()
    for length in range(len(parts), 0, -1):
        if (joined := ".".join(parts[:length])) in existing:
            return existing[joined], parts[length:]
    spec = _spec_at(path)
    owner = _spec_at(path[:-1]) if path else None
    if owner and path[-1] in ("inputs", "models", "state", "nodes"):
        raise NoSuchKey(f"{_dotted(path)} has no {parts[0]!r}{did_you_mean(parts[0], existing)}")
    if spec and spec not in (NodeSpec, InputSpec) and parts[0] not in keys_of(spec):
        raise NoSuchKey(f"unknown key {parts[0]!r}{did_you_mean(parts[0], keys_of(spec))}")
    if owner and path[-1] in _FLAT:
        return ".".join(parts), ()
    return parts[0], parts[1:]


def _spec_at(path: KeyPath) -> type[BaseModel] | None:
    """Give the class that describes the mapping at this key path, if there is one."""
    if not path:
        return PipelineSpec
    if len(path) % 2 == 0 and set(path[::2]) == {"nodes"}:
        return NodeSpec
    return _SECTIONS.get(path[0]) if len(path) == 2 else None


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _anchored(value: Any, path: KeyPath, folder: Path) -> Any:
    """Make the files that a value names absolute, since the pipeline's own files start from another folder."""
    if isinstance(value, os.PathLike):
        return _absolute(os.fspath(value), folder)
    if isinstance(value, Mapping) and len(path) < limits.YAML_DEPTH:
        return {key: _anchored(inner, (*path, key), folder) for key, inner in value.items()}
    if not isinstance(value, str) or not value or "://" in value:
        return value
    match path:
        case ("models", _) | ("models", _, "path") | ("state", _, "initial") | ("state", _, "initial", "file"):
            return _absolute(value, folder)
        case ("nodes", _, "nodes", *_):
            return _anchored(value, path[2:], folder)
        case ("nodes", _, "set", str(dotted), *rest):
            return _anchored(value, (*dotted.split("."), *rest), folder)
        case ("nodes", _, "call" | "op"):
            file, _, name = value.rpartition(":")
            return f"{_absolute(file, folder)}:{name}" if file.endswith(".py") else value
        case ("nodes", _, str(key)) if key not in keys_of(NodeSpec):
            return _absolute(value, folder) if _names_a_file(key, value, folder) else value
    return value


def _names_a_file(parameter: str, value: str, folder: Path) -> bool:
    """Guess whether a parameter's value is a file, from its name and from what exists. Ops do not declare it."""
    exists = os.path.isfile(_absolute(value, folder))  # noqa: PTH113 (pathlib's raises for a name that is too long)
    has_suffix = bool(re.search(r"\.[A-Za-z]\w*$", value))
    if parameter == "file":
        return exists or not builtin_named(value)
    if parameter == "labels":
        return exists or has_suffix
    return exists and has_suffix


def _absolute(file: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(file))  # noqa: PTH111 (pathlib's raises for an unknown user)
