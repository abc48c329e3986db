"""Validation that goes on past a fault, so that one check can report everything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from tightrope.loading.overrides import as_written
from tightrope.schemas.errors import KeyPath, Problem
from tightrope.schemas.spec import DeviceSpec, InputSpec, ModelSpec, NodeSpec, PipelineSpec, StateSpec
from tightrope.schemas.validation import problems_from

Spec = TypeVar("Spec", bound=BaseModel)

_PLACEHOLDERS: dict[str, BaseModel] = {
    "inputs": InputSpec(type="tensor"),
    "models": ModelSpec(),
    "devices": DeviceSpec(),
    "state": StateSpec(next=""),
    "nodes": NodeSpec(),
}


class Validated(NamedTuple):
    """A spec with placeholders for its faulty entries, whose key paths are in `broken`."""

    spec: PipelineSpec | None  # None where too little is left to check.
    problems: list[Problem]
    broken: set[KeyPath]


def validate(data: Mapping[Any, Any]) -> Validated:
    """Validate a pipeline. If that fails, validate each entry alone and keep those that are sound."""
    # A heading with everything under it commented out is null.
    data = {key: {} if value is None and key in _PLACEHOLDERS else value for key, value in data.items()}
    try:
        return Validated(PipelineSpec.model_validate(data), [], set())
    except ValidationError as error:
        found = Validated(None, problems_from(error, PipelineSpec), set())
        at_fault = {details["loc"][0] for details in error.errors()}
    sections = {key: data.get(key, {}) for key in _PLACEHOLDERS}
    are_mappings = all(isinstance(section, Mapping) for section in sections.values())
    if not (are_mappings and sections["inputs"] and sections["nodes"]):
        return found
    sound = {key: value for key, value in data.items() if key not in at_fault and key not in sections}
    frame = PipelineSpec.model_validate({**sound, "inputs": {"_": "tensor"}, "nodes": {"_": {}}})
    # The copy is not validated, so an entry with a bad name stays, and its readers cause no second error.
    entries = {key: _section(section, _PLACEHOLDERS[key], (key,), found) for key, section in sections.items()}
    return Validated(frame.model_copy(update=entries), list(dict.fromkeys(found.problems)), found.broken)


def _section(entries: Mapping[Any, Any], placeholder: Spec, path: KeyPath, found: Validated) -> dict[str, Spec]:
    return {str(name): _entry(given, placeholder, (*path, str(name)), found) for name, given in entries.items()}


def _entry(given: Any, placeholder: Spec, path: KeyPath, found: Validated) -> Spec:
    """Validate one input, model, device, state or node. Its faults go to `found`, and it may become the placeholder."""
    model = type(placeholder)
    body = given.get("nodes") if model is NodeSpec and isinstance(given, Mapping) else None
    if isinstance(body, Mapping) and body:
        block = _entry({**given, "nodes": {}}, placeholder, path, found)
        if path in found.broken:
            return block
        return block.model_copy(update={"nodes": _section(body, placeholder, (*path, "nodes"), found)})
    try:
        return model.model_validate(given)
    except ValidationError as error:
        found.problems.extend(problems_from(error, model, path))
        faults = error.errors()
    if all(fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1 for fault in faults):
        unknown = {fault["loc"][0] for fault in faults}
        known = {key: value for key, value in as_written(given).items() if key not in unknown}
        return _entry(known, placeholder, path, found)
    found.broken.add(path)
    return placeholder
