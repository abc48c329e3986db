"""Turns a node that names an op or a model into steps."""

from __future__ import annotations

from tightrope.nodes.base import Op, UnknownModel
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.order import references_in
from tightrope.runtime.checking.resources import BindRequest, Checking
from tightrope.runtime.checking.scope import Binding, Fault, Scope, Value
from tightrope.runtime.checking.wiring import Wire, as_image, wire_model, wire_op
from tightrope.schemas.errors import KeyPath, did_you_mean
from tightrope.schemas.spec import Wiring
from tightrope.schemas.types import ImageArrayType


def wires_of(builder: Builder, scope: Scope, wiring: Wiring | None, path: KeyPath) -> list[Wire]:
    """Give a wire for each reference in the `in` of the node at `path`."""
    references = references_in(wiring)
    ports = list(wiring) if isinstance(wiring, dict) else [None] * len(references)
    wires = []
    for port, reference in zip(ports, references, strict=True):
        reference_path = (*path, "in", port) if port else (*path, "in")
        said = reference if isinstance(reference, str) else "the constant"
        wires.append(Wire(port, said, builder.binding_at(scope, reference, reference_path)))
    return wires


def call(builder: Builder, scope: Scope, name: str, op: Op, wires: list[Wire]) -> Checking[Value]:
    """Have the op bound, and add the step that calls it."""
    values = [builder.whole(scope, name, wire.binding) for wire in wires]
    signatures = {own: builder.signature(key) for own, key in scope.models.items() if key}
    upstream = descended(values[0], values).model if values else None
    attempt = yield BindRequest(op, scope.document.folder, signatures, upstream, tuple(value.type for value in values))
    try:
        bound = builder.use(attempt)
    except ValueError as error:
        at_fault = scope.models.keys() - signatures.keys()
        names_one_at_fault = isinstance(error, UnknownModel) and error.name in at_fault
        if names_one_at_fault or (at_fault and upstream is None):
            return builder.slot()  # It may only be missing a model whose own fault is reported already.
        raise
    made = wire_op(builder, scope, name, bound, wires, values)
    return as_image(builder, scope, name, made) if isinstance(made.type, ImageArrayType) else made


def infer(
    builder: Builder, scope: Scope, name: str, model: str, wires: list[Wire], *, implicit: bool = False
) -> Binding:
    """Add the step that runs a model. `implicit` says that the node has no `in`, and was wired to the one above."""
    if model not in scope.models:
        hint = did_you_mean(model, scope.models) or "; list it under `models`"
        raise Fault(f"there is no model {model!r}{hint}", "model")
    key = scope.models[model]
    if key is None:
        return builder.slot()
    if key in builder.generative:
        raise Fault(f"a `generate` node runs {model!r} in parts; list it again under another name for this", "model")
    takes_nothing = implicit and not builder.models[key].ports
    return wire_model(builder, scope, name, key, [] if takes_nothing else wires)
