"""Ops, kinds of input and functions by name. Only those that a pipeline names are imported."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from tightrope.nodes import inputs, ops
from tightrope.nodes.base import Op
from tightrope.nodes.input_kind import InputKind
from tightrope.nodes.user_modules import import_file
from tightrope.schemas.errors import PipelineError, Problem, did_you_mean
from tightrope.schemas.spec import InputSpec
from tightrope.schemas.validation import problems_from


@cache
def built_in_names() -> frozenset[str]:
    """Give the names of the built-in ops, which are those of the files in ops/."""
    return frozenset(module.name for module in pkgutil.iter_modules(ops.__path__))


@cache
def input_kind_names() -> frozenset[str]:
    """Give the names of the kinds of input, which are those of the files in inputs/."""
    return frozenset(module.name for module in pkgutil.iter_modules(inputs.__path__))


def _class_in(package: ModuleType, name: str, ending: str = "") -> Any:
    """Give the class that a file is named after: center_crop.py holds CenterCrop."""
    module = importlib.import_module(f"{package.__name__}.{name}")
    class_name = name.title().replace("_", "") + ending
    if not hasattr(module, class_name):
        raise ValueError(f"{module.__file__} must define a class named {class_name}")
    return getattr(module, class_name)


def input_kind_class(name: str) -> type[InputKind]:
    """Give the class that an input's `type` stands for. Raises PipelineError if there is none."""
    if name not in input_kind_names():
        hint = did_you_mean(name.lower(), input_kind_names())
        raise PipelineError(Problem(f"there is no kind of input {name!r}{hint}", ("type",)))
    kind: type[InputKind] = _class_in(inputs, name, "Input")
    return kind


def input_kind(spec: InputSpec) -> InputKind:
    """Give the kind that an input names, with its parameters. Raises PipelineError, with paths below the input's."""
    kind = input_kind_class(spec.type)
    try:
        return kind.model_validate(spec.parameters)
    except ValidationError as error:
        raise PipelineError(*problems_from(error, kind)) from None


def installed_ops() -> dict[str, str]:
    """Give the ops that other packages offer, each as `module:Class`."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="tightrope.ops")}


def import_object(target: str, find: Callable[[str], Path]) -> Any:
    """Import what `file.py:name` or `module:name` stands for. This runs the file's code."""
    where, _, name = target.rpartition(":")
    if not where or not name:
        raise ValueError(f"{target!r} names no function or class; write file.py:name or module:name")
    if where.startswith("hf://"):
        raise ValueError("code is never run from the hub; download the file, read it, and give its path")
    path = find(where) if where.endswith(".py") else None
    try:
        module, helpers = import_file(path) if path else (importlib.import_module(where), ())
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {where} failed: {type(error).__name__}: {error}") from error
    for helper in helpers:
        find(str(helper))  # So that the pipeline's fingerprint covers it.
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = (known for known in vars(module) if not known.startswith("_"))
        raise ValueError(f"{where} has no {name!r}{did_you_mean(name, public)}") from None


def op_class(op: Any, find: Callable[[str], Path]) -> type[Op]:
    """Give the class that a node's `op` stands for. Raises ValueError if there is none."""
    found = op
    if isinstance(op, str) and op in built_in_names():
        found = _class_in(ops, op)
    elif isinstance(op, str):
        target = op if ":" in op else installed_ops().get(op)
        if target is None:
            known = {"pipeline", *built_in_names(), *installed_ops()}
            raise ValueError(f"there is no op {op!r}{did_you_mean(op, known)}")
        found = import_object(target, find)
    if not (isinstance(found, type) and issubclass(found, Op)):
        raise ValueError(f"{op!r} is not a subclass of tightrope.Op; for a plain function use `op: python` and `call`")
    if not hasattr(found, "run"):
        raise ValueError(f"{found.__name__} has no `run` method")
    return found
