"""The size of every value and call for one item, from the ops' contracts and the models' measurements."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tightrope.nodes.input_kind import InputKind
from tightrope.runtime.checking.scope import Fault, type_at
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, Read, Step
from tightrope.schemas.errors import InputError
from tightrope.schemas.facts import ModelFacts, Probe
from tightrope.schemas.types import TYPICAL_SIDE, UNKNOWN, ImageType, ListType, TensorType, Type
from tightrope.schemas.values import size_of

FactsFor = Callable[[str, Mapping[str, Probe]], ModelFacts]


@dataclass(frozen=True, slots=True)
class Priced:
    graph: Graph
    facts: Mapping[str, ModelFacts]
    sizes: Mapping[int, int]  # By slot, for one row.
    scratch: Mapping[int, int]  # By a call's output.
    fed: Mapping[int, int]  # By an infer step's first output: the bytes that one row gives the model.
    lengths: Mapping[int, int | None]  # By a loop's output: the most elements in one row's list.


def scaled(nbytes: int, facts: ModelFacts, fed_bytes: int) -> int:
    """A size measured on the probe, for other inputs. Work memory is capped, so a short guess is caught, not fatal."""
    return math.ceil(nbytes * fed_bytes / facts.probe_bytes) if facts.probe_bytes else nbytes


def price(graph: Graph, facts_for: FactsFor, item: Mapping[str, Type] | None = None) -> Priced:
    """For the item whose inputs have these types, or else for an ordinary one."""
    pricer = _Pricer(graph, facts_for, item)
    pricer.block(graph.steps)
    return Priced(graph, pricer.facts, pricer.sizes, pricer.scratch, pricer.fed, pricer.lengths)


class _Pricer:
    def __init__(self, graph: Graph, facts_for: FactsFor, item: Mapping[str, Type] | None) -> None:
        self._graph = graph
        self._facts_for = facts_for
        self._item = item
        self._types = dict(graph.types)
        self.facts: dict[str, ModelFacts] = {}
        self.sizes = {slot: size_of(value) for slot, value in graph.constants.items()}
        self.scratch: dict[int, int] = {}
        self.fed: dict[int, int] = {}
        self.lengths: dict[int, int | None] = {}

    def _type(self, read: Read, types: Mapping[int, Type] | None = None) -> Type:
        try:
            return type_at((types or self._types)[read.slot], read.path)
        except Fault:
            return UNKNOWN

    def _set(self, slot: int, kind: Type) -> None:
        if isinstance(kind, ImageType):
            kind = ImageType(kind.height or TYPICAL_SIDE, kind.width or TYPICAL_SIDE)
        self._types[slot], self.sizes[slot] = kind, kind.nbytes

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Call):
                self._call(step)
            elif isinstance(step, Infer):
                self._infer(step)
            elif isinstance(step, Copy):
                self._set(step.output, self._type(step.source))
                self.sizes[step.output] = max(self.sizes[step.output], self._size(step.source))
            else:
                self._loop(step)

    def _size(self, read: Read) -> int:
        return self._type(read).nbytes if read.path else self.sizes.get(read.slot, 0)

    def _call(self, step: Call) -> None:
        if isinstance(step.op, InputKind):
            self._types[step.args[0].slot] = (self._item or {}).get(step.name) or step.op.example_type()
        try:
            contract = step.op.contract(
                *map(self._type, step.args), **{k: self._type(v) for k, v in step.named.items()}
            )
        except (ValueError, InputError):  # Only the example is at fault: real items are priced when they come.
            self._set(step.output, self._graph.types[step.output])
            self.scratch[step.output] = 0
        else:
            self._set(step.output, contract.output)
            self.scratch[step.output] = contract.scratch_bytes

    def _probe(self, step: Infer, name: str) -> Probe:
        read, port = step.inputs[name], self._graph.models[step.model].ports[name]
        checked, priced = (
            each if isinstance(each, TensorType) else TensorType()
            for each in (self._type(read, self._graph.types), self._type(read))
        )
        example = port.example(checked if self._item is None else priced, priced)
        if not read.path:
            self.sizes[read.slot] = max(self.sizes.get(read.slot, 0), example.nbytes)
        constant = None if read.path else self._graph.constants.get(read.slot)
        return Probe(example, None if constant is None or constant.size > TYPICAL_SIDE else constant.tolist())

    def _infer(self, step: Infer) -> None:
        ports = self._graph.models[step.model].ports
        probes = {name: self._probe(step, name) for name in step.inputs}
        fed = self.fed[step.writes[0]] = sum(probe.type.nbytes for probe in probes.values())
        if step.model not in self.facts:
            batched = {
                name: Probe(TensorType(probe.type.dtype, (ports[name].batches[0], *(probe.type.shape or ())[1:])))
                for name, probe in probes.items()
                if ports[name].batches
            }
            self.facts[step.model] = self._facts_for(step.model, probes | batched)
        facts = self.facts[step.model]
        for name, slot in step.outputs.items():
            declared, seen = self._graph.types[slot], facts.outputs.get(name)
            if seen is None or (isinstance(declared, TensorType) and declared.is_concrete and fed != facts.probe_bytes):
                self._set(slot, declared)
            else:
                self._set(slot, seen)
                self.sizes[slot] = scaled(seen.nbytes, facts, fed)

    def _loop(self, step: Loop) -> None:
        over = self._type(step.over)
        most = over.most if isinstance(over, ListType) else None
        if isinstance(over, ListType):
            self._set(step.element, over.element)
        elif isinstance(over, TensorType) and over.shape:
            most = over.shape[0]
            self._set(step.element, TensorType(over.dtype, over.shape[1:]))
        self.block(step.steps)
        self.lengths[step.output] = most
        result = self._type(step.result)
        self._set(step.output, ListType(result, most))
        self.sizes[step.output] += max(0, self._size(step.result) - result.nbytes) * (most or 1)
