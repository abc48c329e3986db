"""A description of the installed Tightrope's public surface, as data.

`python tests/support/surface.py > tests/released/surface.json` records it for a release.
"""

import dataclasses
import importlib
import inspect
import json

import click

import tightrope
from tightrope.authoring.schema import pipeline_schema
from tightrope.cli.app import _tightrope as commands

NAMES = {
    "tightrope": tightrope.__all__,
    "tightrope.cli": ["main"],
    "tightrope.distributed": ["PipelineActor"],
    "tightrope.nodes.base": ["Context", "Contract", "Lowered", "Mismatch", "Op", "expect"],
    "tightrope.runtime.backends.base": ["Backend", "Caller", "Device", "Inspection", "Model", "WorkExceeded"],
    "tightrope.runtime.backends.worker.backend": ["DriverBackend"],
    "tightrope.runtime.backends.worker.driver": [
        *("Description", "DeviceTensor", "Driver", "DriverError", "Footprint", "Port", "Session", "Spec")
    ],
    "tightrope.schemas.facts": [
        *("Job", "ModelFacts", "ModelFile", "Probe", "Scaling", "Segment", "Settings", "Source", "Timing")
    ],
}
_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__dlpack__", "__array__")


def parameters_of(function):
    """Spell each parameter as in a `def`, with `...` for a default that is not a plain value."""
    spelled = []
    for parameter in inspect.signature(function).parameters.values():
        prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(name.startswith("*") for name in spelled):
            spelled.append("*")
        if parameter.default is parameter.empty:
            default = ""
        elif parameter.default is None or type(parameter.default) in (bool, int, float, str):
            default = f"={parameter.default!r}"
        else:
            default = "=..."
        spelled.append(f"{prefix}{parameter.name}{default}")
    return ", ".join(spelled)


def _members_of(cls):
    """Give the public names that Tightrope's own classes define, of which `cls` may inherit some."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("tightrope")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    public = {name for name in names if not name.startswith(("_", "model_")) or name in _SPECIAL_METHODS}
    validators = getattr(cls, "__pydantic_decorators__", None)
    if validators:
        public -= {*validators.field_validators, *validators.model_validators}
    return sorted(public)


def python_names():
    """Map each name to its parameters, or to None if it is not called."""
    found = {}
    for module, names in NAMES.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            path = f"{module}:{name}"
            if inspect.ismodule(value):
                found[path] = None
                continue
            if not inspect.isclass(value):
                found[path] = parameters_of(value)
                continue
            is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
            has_constructor = is_record or getattr(value.__init__, "__module__", "").startswith("tightrope")
            is_made_by_users = path != "tightrope:DeviceTensor"
            found[path] = parameters_of(value) if has_constructor and is_made_by_users else None
            for member in _members_of(value):
                attribute = getattr(value, member, None)
                is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
                found[f"{path}.{member}"] = parameters_of(attribute) if is_method else None
    return found


def abstract_methods():
    """Give the methods that a subclass must define. A new one would break every released subclass."""
    classes = {
        f"{module}:{name}": getattr(importlib.import_module(module), name)
        for module, names in NAMES.items()
        for name in names
    }
    return sorted(f"{path}.{name}" for path, cls in classes.items() for name in getattr(cls, "__abstractmethods__", ()))


def flags(command=commands, path="tightrope"):
    """List every command, and each of its arguments and options with how it is given."""
    found = [path]
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            found.append(f"{path} <{'many' if parameter.nargs < 0 else 'one'}>")
            continue
        manner = "flag" if parameter.is_flag else "value"
        details = [manner, *(["repeated"] if parameter.multiple else [])]
        if type(parameter.default) in (int, float, str):
            details.append(f"default {parameter.default}")
        if parameter.envvar:
            details.append(parameter.envvar)
        found += [f"{path} {spelling} ({', '.join(details)})" for spelling in parameter.opts]
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found += flags(command.get_command(context, name), f"{path} {name}")
    return found


def _keys_in(schema, path, definitions, visited):
    """Name keys by where they are written in a file, so that renaming a class changes nothing."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in visited:
            yield from _keys_in(definitions[name], path, definitions, {*visited, name})
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={value}"
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _keys_in(inner, f"{path}.{key}", definitions, visited)
    for inner in (schema.get("additionalProperties"), schema.get("items")):
        if isinstance(inner, dict):
            yield from _keys_in(inner, f"{path}.*", definitions, visited)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _keys_in(inner, path, definitions, visited)
    for rule in schema.get("allOf", ()):
        op = rule["if"].get("properties", {}).get("op", {}).get("const")
        if op:
            yield from _keys_in(rule["then"], f"{path}({op})", definitions, visited)


def pipeline_keys():
    """List every key of a pipeline file, and every word that a key may be set to."""
    schema = pipeline_schema()
    return sorted({key.removeprefix(".") for key in _keys_in(schema, "", schema["$defs"], set())})


if __name__ == "__main__":
    surface = {"python": python_names(), "abstract": abstract_methods(), "flags": flags(), "keys": pipeline_keys()}
    print(json.dumps(surface, indent=0))
