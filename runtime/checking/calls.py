"""Turns a node that names an op or a model into steps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from tightrope.nodes.base import Context, Op
from tightrope.nodes.registry import op_class
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.order import references_in
from tightrope.runtime.checking.scope import Binding, Fault, Scope, Value
from tightrope.runtime.checking.wiring import Wire, as_image, wire_model, wire_op
from tightrope.schemas.errors import KeyPath, PipelineError, did_you_mean
from tightrope.schemas.spec import NodeSpec, Wiring
from tightrope.schemas.validation import keys_of, problems_from

_OTHER_WORDS = {"input": "in", "inputs": "in", "from": "in", "if": "when"}


def wires_of(builder: Builder, scope: Scope, wiring: Wiring | None, path: KeyPath) -> list[Wire]:
    references = references_in(wiring)
    ports = list(wiring) if isinstance(wiring, dict) else [None] * len(references)
    return [
        Wire(port, each if isinstance(each, str) else "the constant", builder.binding_at(scope, each, at))
        for port, each in zip(ports, references, strict=True)
        for at in [(*path, "in", port) if port else (*path, "in")]
    ]


def op_of(node: NodeSpec, find: Callable[[str], Path]) -> Op:
    if isinstance(node.op, Op):
        for key in node.parameters:
            raise Fault("this op is already made, so give its parameters to its class", key)
        return node.op
    try:
        kind = op_class(node.op, find)
    except ValueError as error:
        raise Fault(str(error), "op") from None
    try:
        return kind.model_validate(node.parameters)
    except ValidationError as error:
        for key in sorted(node.parameters.keys() & _OTHER_WORDS.keys() - set(keys_of(kind))):
            raise Fault(f"unknown key {key!r}; did you mean {_OTHER_WORDS[key]!r}?", key) from None
        raise PipelineError(*problems_from(error, kind)) from None


def call(
    builder: Builder, scope: Scope, name: str, node: NodeSpec, op: Op, wires: list[Wire], find: Callable[[str], Path]
) -> Value:
    values = [builder.whole(scope, name, wire.binding) for wire in wires]
    signatures = {own: builder.models[key].source.signature for own, key in scope.models.items() if key}
    upstream = descended(values[0], values).model if values else None
    try:
        op = op.bind(Context(find, signatures, upstream, tuple(each.type for each in values)))
    except ValueError:
        if len(signatures) < len(scope.models) and (upstream is None or "like" in repr(node.parameters)):
            return builder.slot()  # It may only be missing the model that is at fault.
        raise
    made = wire_op(builder, scope, name, op, wires, values)
    is_image = getattr(getattr(op, "returns", None), "type", None) == "image"
    return as_image(builder, scope, name, made) if is_image else made


def infer(
    builder: Builder, scope: Scope, name: str, model: str, wires: list[Wire], *, implicit: bool = False
) -> Binding:
    """`implicit` says that the node has no `in`."""
    if model not in scope.models:
        hint = did_you_mean(model, scope.models) or "; list it under `models`"
        raise Fault(f"there is no model {model!r}{hint}", "model")
    if (key := scope.models[model]) is None:
        return builder.slot()
    takes_nothing = implicit and not builder.models[key].ports
    return wire_model(builder, scope, name, key, [] if takes_nothing else wires)
