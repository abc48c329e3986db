"""Moves small ops onto a device, as models without weights, wherever that spares a copy or shrinks one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tightrope.nodes.base import Lowered, Op
from tightrope.runtime.checking.scope import type_at
from tightrope.runtime.graph.ports import Port
from tightrope.runtime.graph.steps import Call, Graph, Infer, Loop, ModelUse, Placement, Read, Step, walk
from tightrope.schemas.facts import ModelFile, Settings, Source
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType, Type

_ONNX_NAMES = {"float32": "float", "float64": "double"}
_HEADER = '<ir_version: 9, opset_import: ["" : 17]>'
FileFor = Callable[[str, str], ModelFile]  # Given a label, and a model in ONNX's text syntax.


def lower(graph: Graph, placements: Mapping[str, Placement], file_for: FileFor) -> Graph:
    if not any(each.runs_onnx_text for each in placements.values()):
        return replace(graph, placements=placements)
    lowering = _Lowering(graph, placements, file_for)
    steps = lowering.block(graph.steps)
    return replace(graph, steps=steps, types=lowering.types, models=lowering.models, placements=lowering.placements)


def as_text(lowered: Lowered) -> str:
    return f"{_HEADER} op ({_declared(lowered.inputs)}) => ({_declared(lowered.outputs)}) {{\n{lowered.nodes}\n}}"


def _declared(tensors: Mapping[str, TensorType]) -> str:
    def one(name: str, kind: TensorType) -> str:
        axes = ",".join("?" if size is None else str(size) for size in kind.shape or ())
        return f"{_ONNX_NAMES.get(str(kind.dtype), kind.dtype)}{f'[{axes}]' if axes else ''} {name}"

    return ", ".join(one(*each) for each in tensors.items())


class _Lowering:
    def __init__(self, graph: Graph, placements: Mapping[str, Placement], file_for: FileFor) -> None:
        self._file_for = file_for
        self.types, self.models, self.placements = dict(graph.types), dict(graph.models), dict(placements)
        self._made_on: dict[int, Placement] = {}
        self._read_on: dict[int, list[Placement | None]] = defaultdict(list)
        for read in graph.ends:
            self._read_on[read.slot].append(None)
        for step in walk(graph.steps):
            for read in (step.over, *step.ends) if isinstance(step, Loop) else step.reads:
                self._read_on[read.slot].append(None if read.path else self._device_of(step))

    def _device_of(self, step: Step) -> Placement | None:
        placement = self.placements[step.model] if isinstance(step, Infer) else None
        return placement if placement and placement.runs_onnx_text and not placement.ends_on_host else None

    def block(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        done: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                step = replace(step, steps=self.block(step.steps))
            for each in self._call(step) if isinstance(step, Call) else [step]:
                done.append(each)
                if device := self._device_of(each):
                    self._made_on |= dict.fromkeys(each.writes, device)
        return tuple(done)

    def _call(self, call: Call) -> list[Step]:
        reads = call.reads
        if not reads or len(call.named) > (not call.args) or _changes_run(call.op):
            return [call]
        given = [type_at(self.types[read.slot], read.path) for read in reads]
        source = _sole([None if read.path else self._made_on.get(read.slot) for read in reads])
        device = source or _sole(self._read_on[call.output])
        if not device or not (lowered := call.op.lower(*given)):
            return [call]
        if not source and sum(each.nbytes for each in lowered.inputs.values()) >= self.types[call.output].nbytes:
            return [call]
        return self._steps(call, lowered, device, "its input is there" if source else "less goes to the device")

    def _slot(self, kind: Type) -> int:
        self.types[slot := len(self.types)] = kind
        return slot

    def _steps(self, call: Call, lowered: Lowered, device: Placement, reason: str) -> list[Step]:
        steps: list[Step] = []
        reads, guards = call.reads, call.guards
        if lowered.before:
            slot = self._slot(*lowered.inputs.values())
            steps.append(Call(name=f"{call.name} (pixels)", guards=guards, op=lowered.before, args=reads, output=slot))
            reads = (Read(slot),)
        model = f"{call.name} (on {device.settings.device})"
        file = self._file_for(model, as_text(lowered))
        source = Source(file, device.settings.engine, Signature(lowered.inputs, lowered.outputs))
        ports = {name: Port(kind) for name, kind in lowered.inputs.items()}
        self.models[model] = ModelUse(ModelSpec(), source, ports, is_lowered=True)
        settings = Settings(device.settings.engine, device.settings.device)
        self.placements[model] = replace(device, settings=settings, reason=reason)
        outputs = {name: self._slot(kind) if lowered.after else call.output for name, kind in lowered.outputs.items()}
        inputs = dict(zip(lowered.inputs, reads, strict=True))
        steps.append(Infer(name=call.name, guards=guards, model=model, inputs=inputs, outputs=outputs))
        if lowered.after:
            args = tuple(map(Read, outputs.values()))
            steps.append(replace(call, name=f"{call.name} (labels)", op=lowered.after, args=args, named={}))
        return steps


def _changes_run(op: Op) -> bool:
    """A subclass with its own `run` computes something else than the `lower` that it inherits."""
    return "lower" not in next(vars(each) for each in type(op).__mro__ if vars(each).keys() & {"run", "lower"})


def _sole(devices: Sequence[Placement | None]) -> Placement | None:
    return devices[0] if len({each and each.backend for each in devices}) == 1 else None
