"""Writes docs/ops.md from the op classes. Run this file after changing an op."""

import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

from tightrope.authoring.catalogue import built_in_ops, description
from tightrope.authoring.draft import inline
from tightrope.schemas.documented import field_docstrings

PAGE = Path(__file__).resolve().parents[2] / "docs" / "ops.md"
HEADING = """\
# Ops

<!-- Written by tests/support/ops_page.py. Edit the op's class, not this page. -->

A node is `{op: NAME, in: ..., PARAMETER: ...}`. [The pipeline file](pipeline-file.md#references) says how `in` is
joined to an op's ports, and [Python](python.md#your-own-ops) how to add an op.
"""


def ports(op):
    if not hasattr(op, "run"):
        return ""
    parameters = [each for each in inspect.signature(op.run).parameters.values() if each.name not in ("self", "frame")]
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return ""
    names = (f"`{each.name}`{'' if each.default is each.empty else ' (optional)'}" for each in parameters)
    return f"Ports: {', '.join(names)}."


def row(name, field, docstrings):
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    meaning = " ".join((field.description or docstrings.get(name, "")).split())
    if choices:
        meaning += f" One of {', '.join(f'`{each}`' for each in choices)}."
    stated = "" if field.default in (None, {}) else f"`{inline(field.default)}`"
    default = "required" if field.is_required() else stated
    meaning = meaning.strip().replace("|", r"\|")
    return f"| `{field.alias or name}` | {default} | {meaning} |"


def section(name, op):
    fields = sorted(op.model_fields.items(), key=lambda each: each[0] not in op.__annotations__)
    rows = [row(name, field, field_docstrings(op)) for name, field in fields]
    table = "\n".join(["| Parameter | Default | Meaning |", "|---|---|---|", *rows]) if rows else ""
    return "\n\n".join(filter(None, [f"## {name}", description(op), ports(op), table]))


def text():
    ops = built_in_ops()
    index = " · ".join(f"[{name}](#{name})" for name in ops)
    return "\n".join([HEADING, index, "", "\n\n".join(section(*each) for each in ops.items()), ""])


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
