"""Joins a node's `in` to the ports of its op, model or include, and checks the types at both ends."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from types import SimpleNamespace
from typing import get_args, get_type_hints

from tightrope.nodes.base import FrameWanted, Mismatch, Op
from tightrope.nodes.control_ops import AsImage
from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.scope import Binding, Fault, Fields, Scope, Value
from tightrope.runtime.graph.ports import ModelInput
from tightrope.runtime.graph.steps import Infer, Read
from tightrope.schemas.errors import InputError, PipelineError, Problem, did_you_mean
from tightrope.schemas.types import UNKNOWN, ImageType, ListType, NumberType, PhotoType, RecordType, TensorType
from tightrope.schemas.values import Image


@dataclass(frozen=True, slots=True)
class Wire:
    """One reference in `in`. `port` is None where the node names none."""

    port: str | None
    said: str  # The reference as it was written.
    binding: Binding

    def gives(self, value: Value) -> str:
        """Give a clause for messages, such as "small (p.yaml:7) gives an image"."""
        where = f" ({value.where})" if value.where else ""
        return f"{self.said}{where} gives {value.type}"


def by_port(wires: list[Wire], ports: Collection[str], optional: Collection[str] = ()) -> dict[str, Wire]:
    """Give each wire its port. Wires that name none take the ports in order."""
    if len(wires) > len(ports) and wires[0].port is None:
        raise Fault(f"`in` has {len(wires)} references, but the ports are: {', '.join(ports) or 'none'}", "in")
    for wire in wires:
        if wire.port is not None and wire.port not in ports:
            raise Fault(f"there is no port {wire.port!r}{did_you_mean(wire.port, ports)}", "in", wire.port)
    joined = {wire.port or port: wire for wire, port in zip(wires, ports, strict=False)}
    if missing := [port for port in ports if port not in joined and port not in optional]:
        example = ", ".join(f"{port}: ..." for port in ports if port not in optional)
        raise Fault(f"nothing is wired to {', '.join(map(repr, missing))}; write `in: {{{example}}}`", "in")
    return joined


def as_image(builder: Builder, scope: Scope, name: str, value: Value) -> Value:
    """Add the step that makes an image of a bare array, with the geometry of the image that it was made from."""
    frame = builder.frame(scope, name, value)
    return builder.call(scope, name, AsImage(), [value], {"frame": frame} if frame else {})


def _match_ports(
    parameters: Collection[Parameter], ports: Mapping[str, Parameter], wires: list[Wire]
) -> tuple[list[Wire], dict[str, Wire]]:
    """Split the wires into those that `run` takes as `*args`, and those that it takes by name."""
    kinds = {parameter.kind for parameter in parameters}
    is_named = bool(wires) and wires[0].port is not None
    takes_any_name = is_named and Parameter.VAR_KEYWORD in kinds
    if Parameter.VAR_POSITIONAL in kinds and not takes_any_name:
        return wires, {}
    extra = {str(wire.port): wire for wire in wires if takes_any_name and wire.port not in ports}
    optional = [
        port for port, parameter in ports.items() if parameter.default is not Parameter.empty or port == "frame"
    ]
    return [], by_port([wire for wire in wires if wire.port not in extra], ports, optional) | extra


def _takes_image(op: Op, port: Parameter) -> bool:
    """Say whether the port is annotated as an `Image`, alone or in a union."""
    # The op's file may import these only for type checkers.
    names = {"Image": Image, "tightrope": SimpleNamespace(Image=Image)}
    names |= getattr(inspect.unwrap(op.run), "__globals__", {})
    try:
        annotation = get_type_hints(SimpleNamespace(__annotations__={"port": port.annotation}), names)["port"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return False
    return annotation is Image or Image in get_args(annotation)


def wire_op(builder: Builder, scope: Scope, name: str, op: Op, wires: list[Wire], values: list[Value]) -> Value:
    """Add the step that calls a bound op. `values` has the value of each wire."""
    parameters = inspect.signature(op.run).parameters.values()
    nameable = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    ports = {parameter.name: parameter for parameter in parameters if parameter.kind in nameable}
    value_of = {id(wire): value for wire, value in zip(wires, values, strict=True)}
    unnamed, joined = _match_ports(parameters, ports, wires)
    args = [value_of[id(wire)] for wire in unnamed]
    named = {port: value_of[id(wire)] for port, wire in joined.items()}
    for port, value in named.items():
        if value.type == UNKNOWN and port in ports and _takes_image(op, ports[port]):
            named[port] = as_image(builder, scope, name, value)
    if "frame" in ports and "frame" not in named and values:
        named |= _frame_port(builder, scope, name, values, is_required=ports["frame"].default is Parameter.empty)
    first = next(iter(ports), None)
    if first in named and not args and ports[first].kind is not Parameter.KEYWORD_ONLY:
        args = [named.pop(first)]  # Fused ops, and a `contract` written by a user, may call that port something else.
    try:
        try:
            return builder.call(scope, name, op, args, named)
        except FrameWanted:
            named |= _frame_port(builder, scope, name, values, is_required=True)
            return builder.call(scope, name, op, args, named)
    except Mismatch as error:
        blamed = [joined[error.port]] if error.port in joined else wires
        raise Fault(error.sentence(" and ".join(wire.gives(value_of[id(wire)]) for wire in blamed))) from None
    except TypeError as error:
        raise Fault(f"`contract` must take the same ports as `run`: {error}") from None


def _frame_port(
    builder: Builder, scope: Scope, name: str, values: list[Value], *, is_required: bool
) -> dict[str, Value]:
    """Give the `frame` argument, from the first of the values that was made from an image."""
    frame = builder.frame(scope, name, descended(values[0], values)) if values else None
    if frame is None and is_required:
        raise Fault("it needs to know an image's geometry, but its input was not made from an image", "in")
    return {"frame": frame} if frame else {}


def _spread(wire: Wire, ports: Collection[str]) -> list[Wire]:
    """A record, or another model's outputs, feeds the ports that have the same names."""
    binding = wire.binding
    fields: Mapping[str, Binding] = {}
    if isinstance(binding, Fields):
        fields = binding.fields
    elif isinstance(binding.type, RecordType) or (binding.type == UNKNOWN and len(ports) > 1):
        types = binding.type.fields if isinstance(binding.type, RecordType) else dict.fromkeys(ports, UNKNOWN)
        slot, path = binding.read.slot, binding.read.path
        fields = {port: replace(binding, read=Read(slot, (*path, port)), type=types[port]) for port in types}
    if fields.keys() >= set(ports):
        return [Wire(port, f"{wire.said}.{port}", fields[port]) for port in ports]
    return [wire]


def _as_model_input(builder: Builder, wire: Wire, value: Value, port: ModelInput) -> tuple[Value, str | None]:
    """Give the value to feed to a model's port, and the end of a complaint if it does not fit. The end may be empty."""
    if value.read.slot in builder.constants and not value.read.path:
        try:
            array = as_tensor(builder.constants[value.read.slot], port.type.dtype)
        except InputError as error:
            return value, f"; the constant {error}"
        value = builder.constant(array.reshape(1) if not array.ndim and port.type.shape == (1,) else array)
    if isinstance(value.type, TensorType):
        return value, port.complaint(value.type)
    if isinstance(value.type, PhotoType):
        return value, "; put `decode` and `normalize` before it"
    if isinstance(value.type, ImageType):
        return value, "; put `normalize` before it"
    if isinstance(value.type, RecordType) and value.type.fields:
        return value, f"; pick one field, as in {wire.said}.{next(iter(value.type.fields))}"
    may_be_numbers = value.type == UNKNOWN or isinstance(value.type, NumberType | ListType)
    return value, None if may_be_numbers else ""


def wire_model(builder: Builder, scope: Scope, name: str, model: str, wires: list[Wire]) -> Fields:
    """Add the step that runs a model. Raises PipelineError with a problem for each input that does not fit."""
    use = builder.models[model]
    if len(wires) == 1 and wires[0].port is None and use.ports:
        wires = _spread(wires[0], use.ports)
    inputs, problems = {}, []
    for port_name, wire in by_port(wires, use.ports).items():
        port = use.ports[port_name]
        value, complaint = _as_model_input(builder, wire, builder.whole(scope, name, wire.binding), port)
        if complaint is None:
            builder.narrow(value, port.type)
        else:
            message = f"{wire.gives(value)}, but input {port_name!r} of model {model!r} needs {port.type}{complaint}"
            problems.append(Problem(message))
        inputs[port_name] = value
    if problems:
        raise PipelineError(*problems)

    signature = use.source.signature
    joined = next((inputs[port_name].type for port_name, port in use.ports.items() if port.joined), None)
    rows = joined.shape[0] if isinstance(joined, TensorType) and joined.shape else None
    outputs = {}
    for output, declared in signature.outputs.items():
        per_item = replace(declared, shape=(rows, *declared.shape[1:])) if joined and declared.shape else declared
        outputs[output] = replace(descended(builder.slot(per_item), list(inputs.values())), model=signature)
    scope.steps.append(
        Infer(
            name=name,
            guards=scope.guards,
            model=model,
            inputs={port: value.read for port, value in inputs.items()},
            outputs={output: value.read.slot for output, value in outputs.items()},
        )
    )
    return Fields(outputs, scope.guards, are_tensors=True)
