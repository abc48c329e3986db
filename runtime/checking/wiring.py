"""Joins a node's `in` to the ports of its op, model or include, and checks the types at both ends."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tightrope.nodes.base import Mismatch, Op
from tightrope.nodes.control_ops import AsImage
from tightrope.nodes.intake import as_tensor
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.scope import Binding, Fault, Fields, Scope, Value
from tightrope.runtime.graph.steps import Infer, Read
from tightrope.schemas.errors import InputError, PipelineError, Problem, did_you_mean
from tightrope.schemas.types import UNKNOWN, ImageType, ListType, NumberType, PhotoType, RecordType, TensorType


@dataclass(frozen=True, slots=True)
class Wire:
    """One reference in `in`. `port` is None where the node names none."""

    port: str | None
    said: str
    binding: Binding

    def gives(self, value: Value) -> str:
        return f"{self.said}{f' ({value.where})' if value.where else ''} gives {value.type}"


def by_port(wires: list[Wire], ports: Collection[str], optional: Collection[str] = ()) -> dict[str, Wire]:
    """Unnamed wires take the ports in order."""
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
    frame = builder.frame(scope, name, value)
    return builder.call(scope, name, AsImage(), [value], {"frame": frame} if frame else {})


def wire_op(builder: Builder, scope: Scope, name: str, op: Op, wires: list[Wire], values: list[Value]) -> Value:
    parameters = inspect.signature(op.run).parameters.values()
    kinds = {each.kind for each in parameters}
    ports = {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    given = {id(wire): value for wire, value in zip(wires, values, strict=True)}
    is_named = bool(wires) and wires[0].port is not None
    takes_any_name = inspect.Parameter.VAR_KEYWORD in kinds
    if inspect.Parameter.VAR_POSITIONAL in kinds and not (is_named and takes_any_name):
        loose, joined = wires, {}
    else:
        extra = {str(w.port): w for w in wires if is_named and takes_any_name and w.port not in ports}
        optional = [port for port, each in ports.items() if each.default is not each.empty or port == "frame"]
        loose, joined = [], by_port([wire for wire in wires if wire.port not in extra], ports, optional) | extra
    args = [given[id(wire)] for wire in loose]
    named = {port: given[id(wire)] for port, wire in joined.items()}
    for port, value in named.items():
        if value.type == UNKNOWN and port in ports and "Image" in str(ports[port].annotation):
            named[port] = as_image(builder, scope, name, value)
    if "frame" in ports and "frame" not in named and values:
        if frame := builder.frame(scope, name, descended(values[0], values)):
            named["frame"] = frame
        elif ports["frame"].default is inspect.Parameter.empty:
            raise Fault("it needs to know an image's geometry, but its input was not made from an image", "in")
    first = next(iter(ports), None)
    if first in named and not args and ports[first].kind is not inspect.Parameter.KEYWORD_ONLY:
        args = [named.pop(first)]  # Fused ops, and a `contract` written by a user, may call that port something else.
    try:
        return builder.call(scope, name, op, args, named)
    except Mismatch as error:
        blamed = [joined[error.port]] if error.port in joined else wires
        need, semicolon, advice = str(error).partition("; ")
        came = " and ".join(wire.gives(given[id(wire)]) for wire in blamed)
        says_what_came = ", but " in need or ", not " in need
        raise Fault(f"{need}{f' ({came})' if says_what_came else f', but {came}'}{semicolon}{advice}") from None
    except TypeError as error:
        raise Fault(f"`contract` must take the same ports as `run`: {error}") from None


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


def wire_model(builder: Builder, scope: Scope, name: str, model: str, wires: list[Wire]) -> Fields:
    use = builder.models[model]
    if len(wires) == 1 and wires[0].port is None and use.ports:
        wires = _spread(wires[0], use.ports)
    inputs, problems = {}, []
    for port_name, wire in by_port(wires, use.ports).items():
        port, value = use.ports[port_name], builder.whole(scope, name, wire.binding)
        complaint: str | None = None
        if value.read.slot in builder.constants and not value.read.path:
            try:
                array = as_tensor(builder.constants[value.read.slot], port.type.dtype)
                value = builder.constant(array.reshape(1) if not array.ndim and port.type.shape == (1,) else array)
            except InputError as error:
                complaint = f"; the constant {error}"
        if isinstance(value.type, TensorType):
            complaint = port.complaint(value.type)
        elif isinstance(value.type, ImageType | PhotoType):
            first = "`decode` and " if isinstance(value.type, PhotoType) else ""
            complaint = f"; put {first}`normalize` before it"
        elif isinstance(value.type, RecordType):
            complaint = f"; pick one field, as in {wire.said}.{next(iter(value.type.fields))}"
        elif value.type != UNKNOWN and not isinstance(value.type, NumberType | ListType):
            complaint = complaint or ""
        if complaint is None:
            builder.narrow(value, port.type)
        else:
            message = f"{wire.gives(value)}, but input {port_name!r} of model {model!r} needs {port.type}{complaint}"
            problems.append(Problem(message))
        inputs[port_name] = value
    if problems:
        raise PipelineError(*problems)

    signature = use.source.signature
    joined = next((inputs[port].type for port, each in use.ports.items() if each.joined), None)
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
