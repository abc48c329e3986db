"""A JSON Schema for pipeline files, made from the spec and the op classes."""

from __future__ import annotations

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from tightrope.authoring.catalogue import all_ops
from tightrope.nodes.registry import input_kind_class, input_kind_names
from tightrope.schemas.spec import PipelineSpec

_SCALAR = {"type": ["string", "number"]}
_SIZE = {"type": ["string", "integer"], "pattern": r"^\s*\d+(\.\d+)?\s*([kmgtKMGT][iI]?)?[bB]?\s*$", "minimum": 1}
_BLOCK_KEYS = ("for_each", "as", "nodes", "keep", "outputs")
_REPEAT_KEYS = ("repeat", "carry", "until", "as", "nodes", "outputs")
_COMMON_KEYS = ("when", "else")


class _AsWritten(GenerateJsonSchema):
    """A generator that describes what people write, which validators then turn into the declared types."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        declared = super().function_before_schema(schema)
        if schema["schema"]["type"] == "model-fields":
            return declared
        # The short forms are Python code, so only their outline is known: a scalar, or a list of them.
        return {"anyOf": [declared, _SCALAR, {"type": "array", "items": _SCALAR}]}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {"not": {}}  # Such as a function, which only Python can give.

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def pipeline_schema() -> dict[str, Any]:
    """Build the schema, with the parameters of every op and every kind of input that is installed."""
    ops = all_ops()
    kinds = {name: input_kind_class(name) for name in sorted(input_kind_names())}
    models = [(model, "validation") for model in (PipelineSpec, *ops.values(), *kinds.values())]
    references, whole = models_json_schema(models, schema_generator=_AsWritten)  # type: ignore[arg-type]
    definitions = whole["$defs"]

    def name_of(model: Any) -> str:
        return str(references[model, "validation"]["$ref"]).rpartition("/")[2]

    for name, kind in kinds.items():
        long_form = definitions[name_of(kind)]
        long_form["properties"]["type"] = {"const": name}
        long_form["required"] = ["type", *long_form.get("required", ())]
    long_forms = [references[kind, "validation"] for kind in kinds.values()]
    definitions["InputSpec"] = {"anyOf": [{"enum": list(kinds)}, *long_forms]}
    model = definitions["ModelSpec"]
    del model["properties"]["data"], model["properties"]["cache"]
    definitions["ModelSpec"] = {"anyOf": [{"type": ["string", "null"]}, model]}

    node = definitions["NodeSpec"]
    custom = {"type": "string", "pattern": ":"}
    node["properties"]["op"] = {"description": node["properties"]["op"]["description"]} | {
        "anyOf": [{"enum": list(ops)}, custom]
    }
    node["anyOf"] = [{"required": ["op"]}, {"required": ["for_each"]}, {"required": ["repeat"]}]
    node["allOf"] = [
        {"if": {"required": ["for_each"]}, "then": {"propertyNames": {"enum": [*_BLOCK_KEYS, *_COMMON_KEYS]}}},
        {
            "if": {"required": ["repeat"], "not": {"required": ["op"]}},
            "then": {"propertyNames": {"enum": [*_REPEAT_KEYS, *_COMMON_KEYS]}},
        },
    ]
    for name, op in ops.items():
        # By pattern, so that these keys are allowed without being listed as the op's own.
        keys = "|".join(map(re.escape, ("op", "in", *_COMMON_KEYS)))
        definitions[name_of(op)]["patternProperties"] = {f"^({keys})$": {}}
        chosen = {"required": ["op"], "properties": {"op": {"const": name}}}
        node["allOf"].append({"if": chosen, "then": references[op, "validation"]})

    top = definitions.pop(name_of(PipelineSpec))
    by_place = {"type": ["object", "null"], "additionalProperties": _SIZE}
    top["properties"]["memory"] = {"description": top["properties"]["memory"]["description"]} | {
        "anyOf": [_SIZE, by_place]
    }
    return {"$schema": _AsWritten.schema_dialect, **top, "title": "Tightrope pipeline", "$defs": definitions}
