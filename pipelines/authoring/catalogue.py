"""The ops and built-in pipelines on offer."""

from __future__ import annotations

import inspect
import logging
from pathlib import Path

from tightrope.loading.files import builtins
from tightrope.loading.loader import Include
from tightrope.nodes.base import Op
from tightrope.nodes.registry import built_in_names, installed_ops, op_class

_log = logging.getLogger("tightrope")

Parameters = type[Op] | type[Include]


def built_in_ops() -> dict[str, Parameters]:
    """Give the class that holds each built-in op's parameters, by the op's name."""
    found: dict[str, Parameters] = {name: op_class(name, Path) for name in built_in_names()}
    return dict(sorted((found | {"pipeline": Include}).items()))


def all_ops() -> dict[str, Parameters]:
    """Give the built-in ops and those of other packages. One that cannot be imported is reported and left out."""
    found = built_in_ops()
    for name in sorted(installed_ops().keys() - found.keys()):
        try:
            found[name] = op_class(name, Path)
        except ValueError as error:
            _log.warning("the op %r is left out: %s", name, error)
    return found


def description(op: Parameters) -> str:
    return inspect.cleandoc(op.__doc__ or "")


def summary(op: Parameters) -> str:
    """Give the first sentence of an op's description."""
    return description(op).partition("\n")[0].partition(". ")[0].rstrip(".")


def built_in_pipelines() -> dict[str, str]:
    """Give the comment that each built-in pipeline starts with, by the pipeline's name."""
    firsts = {name: file.read_text(encoding="utf-8-sig").partition("\n")[0] for name, file in builtins().items()}
    return {name: line.lstrip("# ") if line.startswith("#") else "" for name, line in firsts.items()}
