"""A base for pydantic models whose fields are described by the docstrings under them.

pydantic's `use_attribute_docstrings` parses each class's source when the class is defined, which costs every run a
sixth of its start-up. Here the source is read only when a JSON schema is asked for.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, GetJsonSchemaHandler


class DocumentedModel(BaseModel):
    """A model whose JSON schema has the docstrings of its fields."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, docstring in field_docstrings(cls).items():
            key = cls.model_fields[name].alias or name
            if key in properties:
                properties[key].setdefault("description", docstring)
        return schema


def field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Give the docstring of each field that has one, by the field's name."""
    docstrings: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if issubclass(base, DocumentedModel):
            docstrings |= _own_docstrings(base)
    return {name: docstring for name, docstring in docstrings.items() if name in model.model_fields}


def _own_docstrings(model: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    except (OSError, TypeError, SyntaxError):  # It was defined at a prompt, or made by a function.
        return {}
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings
