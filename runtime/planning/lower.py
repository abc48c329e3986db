"""Moves small ops onto a device, as models without weights, wherever that spares a copy or shrinks one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tightrope.nodes.base import Lowered, Op
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.ports import ModelInput
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, ModelUse, Placement, Read, Repeat, Step
from tightrope.runtime.graph.walk import StepVisitor, walk, with_body
from tightrope.schemas.facts import ModelFile, Settings, Source
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType, Type

_ONNX_NAMES = {"float32": "float", "float64": "double"}
_HEADER = '<ir_version: 9, opset_import: ["" : 17]>'


def lower(graph: Graph) -> Graph:
    """Give the graph with those ops replaced by models. Each new model's file is its ONNX text, as data."""
    if not any(placement.runs_onnx_text for placement in graph.placements.values()):
        return graph
    tables = _Tables(dict(graph.types), dict(graph.models), dict(graph.placements))
    for read in graph.ends:
        tables.read_on[read.slot].append(None)
    for step in walk(graph.steps):
        for read in _own_reads(step):
            tables.read_on[read.slot].append(None if read.path else tables.device_of(step))
    block = _BlockLowering(tables)
    block.visit_block(graph.steps)
    steps = tuple(block.steps)
    return replace(graph, steps=steps, types=tables.types, models=tables.models, placements=tables.placements)


def _own_reads(step: Step) -> Sequence[Read]:
    """Give what the step itself reads, without what the steps of its body do."""
    outer = with_body(step)
    if outer is None:
        return step.reads
    starts = [outer.over] if isinstance(outer, Loop) else [carry.initial for carry in outer.carries]
    return (*starts, *outer.ends)


def as_text(lowered: Lowered) -> str:
    """Write a lowered op as a whole model in ONNX's text syntax."""
    return f"{_HEADER} op ({_declared(lowered.inputs)}) => ({_declared(lowered.outputs)}) {{\n{lowered.nodes}\n}}"


def _declared(tensors: Mapping[str, TensorType]) -> str:
    declarations = []
    for name, kind in tensors.items():
        dtype = _ONNX_NAMES.get(str(kind.dtype), kind.dtype)
        axes = ",".join("?" if size is None else str(size) for size in kind.shape or ())
        declarations.append(f"{dtype}[{axes}] {name}" if axes else f"{dtype} {name}")
    return ", ".join(declarations)


@dataclass(slots=True)
class _Tables:
    """The parts of the graph that lowering adds to, and where each slot is made and read. None is the host."""

    types: dict[int, Type]
    models: dict[str, ModelUse]
    placements: dict[str, Placement]
    made_on: dict[int, Placement] = field(default_factory=dict)
    read_on: dict[int, list[Placement | None]] = field(default_factory=lambda: defaultdict(list))

    def device_of(self, step: Step) -> Placement | None:
        """Give the step's placement, if it is a model on a device that lowered ops can join."""
        if not isinstance(step, Infer):
            return None
        placement = self.placements[step.model]
        return placement if placement.runs_onnx_text and not placement.ends_on_host else None

    def new_slot(self, kind: Type) -> int:
        slot = len(self.types)
        self.types[slot] = kind
        return slot


class _BlockLowering(StepVisitor):
    def __init__(self, tables: _Tables) -> None:
        self._tables = tables
        self.steps: list[Step] = []

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            if not self._lower(call):
                self.steps.append(call)

    def visit_infer(self, step: Infer) -> None:
        self.steps.append(step)
        if device := self._tables.device_of(step):
            self._tables.made_on |= dict.fromkeys(step.writes, device)

    def visit_copy(self, step: Copy) -> None:
        self.steps.append(step)

    def visit_loop(self, step: Loop) -> None:
        self._lower_body(step)

    def visit_repeat(self, step: Repeat) -> None:
        self._lower_body(step)

    def _lower_body(self, step: Loop | Repeat) -> None:
        body = _BlockLowering(self._tables)
        body.visit_block(step.steps)
        self.steps.append(replace(step, steps=tuple(body.steps)))

    def _lower(self, call: Call) -> bool:
        """Add steps that do the call's work on a device, if that pays. Say whether it did."""
        tables, reads = self._tables, call.reads
        has_optional_ports = bool(call.named) and len(reads) > 1
        if not reads or has_optional_ports or _overrides_run(call.op):
            return False
        source = _sole_device([None if read.path else tables.made_on.get(read.slot) for read in reads])
        device = source or _sole_device(tables.read_on[call.output])
        if not device:
            return False
        lowered = call.op.lower(*(type_at(tables.types[read.slot], read.path) for read in reads))
        if not lowered:
            return False
        if source:
            self._add_lowered(call, lowered, device, "its input is there")
        elif sum(kind.nbytes for kind in lowered.inputs.values()) < tables.types[call.output].nbytes:
            self._add_lowered(call, lowered, device, "less goes to the device")
        else:
            return False
        return True

    def _add_lowered(self, call: Call, lowered: Lowered, device: Placement, reason: str) -> None:
        tables, reads, guards = self._tables, call.reads, call.guards
        if lowered.before:
            slot = tables.new_slot(*lowered.inputs.values())
            name = f"{call.name} (pixels)"
            self.steps.append(Call(name=name, guards=guards, op=lowered.before, args=reads, output=slot))
            reads = (Read(slot),)
        model = f"{call.name} (on {device.settings.device})"
        file = ModelFile(model, data=as_text(lowered).encode())
        source = Source(file, device.settings.engine, Signature(lowered.inputs, lowered.outputs))
        ports = {name: ModelInput(kind) for name, kind in lowered.inputs.items()}
        tables.models[model] = ModelUse(ModelSpec(), source, ports, is_lowered=True)
        tables.placements[model] = replace(device, settings=Settings(*device.backend), reason=reason)
        if lowered.after:
            outputs = {name: tables.new_slot(kind) for name, kind in lowered.outputs.items()}
        else:
            outputs = dict.fromkeys(lowered.outputs, call.output)
        inputs = dict(zip(lowered.inputs, reads, strict=True))
        self.visit_infer(Infer(name=call.name, guards=guards, model=model, inputs=inputs, outputs=outputs))
        if lowered.after:
            args = tuple(map(Read, outputs.values()))
            self.steps.append(replace(call, name=f"{call.name} (labels)", op=lowered.after, args=args, named={}))


def _overrides_run(op: Op) -> bool:
    """Say whether the op has a `run` of its own, which computes something else than the `lower` that it inherits."""
    nearest_class = next(parent for parent in type(op).__mro__ if vars(parent).keys() & {"run", "lower"})
    return "lower" not in vars(nearest_class)


def _sole_device(devices: Sequence[Placement | None]) -> Placement | None:
    """Give the device that all of these are, or None if they differ."""
    backends = {device.backend if device else None for device in devices}
    return devices[0] if len(backends) == 1 else None
