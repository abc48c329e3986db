"""A checked pipeline as steps over numbered slots. A slot holds one value for each row, or null."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightrope.nodes.base import Op
from tightrope.nodes.input_kind import InputKind
from tightrope.runtime.graph.ports import Port
from tightrope.schemas.facts import HOST, Settings, Source
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType, Type

BackendKey = tuple[str, str]  # The engine and the device.


@dataclass(frozen=True, slots=True)
class Read:
    slot: int
    path: tuple[str | int, ...] = ()  # Fields and indexes into the value.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Step:
    name: str
    guards: tuple[int, ...] = ()  # A row takes part only if all these are true, and nothing that it reads is null.
    frees: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(_Step):
    op: Op
    args: tuple[Read, ...]
    named: Mapping[str, Read] = field(default_factory=dict)
    output: int
    takes_null: bool = False

    @property
    def reads(self) -> tuple[Read, ...]:
        return (*self.args, *self.named.values())

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Infer(_Step):
    """Each of the model's segments in turn, over all the rows."""

    model: str
    inputs: Mapping[str, Read]
    outputs: Mapping[str, int]

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(self.inputs.values())

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(self.outputs.values())


@dataclass(frozen=True, slots=True, kw_only=True)
class Copy(_Step):
    """Between the host and a backend's device."""

    source: Read
    output: int
    backend: BackendKey
    to_host: bool
    reason: str
    only_for: frozenset[str] = frozenset()  # The outputs that it is for, if nothing else reads it.

    @property
    def reads(self) -> tuple[Read, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Loop(_Step):
    """Runs `steps` with a row for each element of each row's list, and gathers `result` where `keep` is true."""

    over: Read
    element: int
    steps: tuple[Step, ...]
    result: Read
    keep: int | None
    output: int

    @property
    def ends(self) -> tuple[Read, ...]:
        """What is read when the body is done."""
        return (self.result,) if self.keep is None else (self.result, Read(self.keep))

    @property
    def reads(self) -> tuple[Read, ...]:
        inner = {self.element, *(slot for step in self.steps for slot in step.writes)}
        used = {slot for step in self.steps for slot in slots_used(step)} | {read.slot for read in self.ends}
        return (self.over, *map(Read, sorted(used - inner)))

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


Step = Call | Infer | Copy | Loop


def slots_used(step: Step) -> set[int]:
    return {*step.guards, *(read.slot for read in step.reads)}


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.steps)


def phases(steps: Sequence[Step]) -> Iterator[tuple[Call, ...] | Infer | Copy | Loop]:
    """Neighbouring calls run row by row, so that a window holds what they end with and not whole photos."""
    calls: list[Call] = []
    for step in steps:
        if isinstance(step, Call):
            calls.append(step)
            continue
        if calls:
            yield tuple(calls)
            calls = []
        yield step
    if calls:
        yield tuple(calls)


@dataclass(frozen=True, slots=True)
class Placement:
    settings: Settings
    place: str = HOST  # Whose budget pays for the weights and work memory.
    tensor_place: str = HOST
    reason: str = ""
    runs_onnx_text: bool = False
    ends_on_host: bool = False  # Its step copies each batch to the device, and the outputs back.

    @property
    def ends_place(self) -> str:
        """Where the step finds its inputs and leaves its outputs."""
        return HOST if self.ends_on_host else self.tensor_place

    @property
    def backend(self) -> BackendKey:
        return self.settings.engine, self.settings.device


@dataclass(frozen=True, slots=True)
class ModelUse:
    spec: ModelSpec
    source: Source
    ports: Mapping[str, Port]
    precision: str | None = None  # Where it was settled before the engine saw the model, with `notes` on how.
    notes: tuple[str, ...] = ()
    folder: Path = field(default=Path(), compare=False)  # What the paths in its options start from.
    is_lowered: bool = False  # It stands for an op.


@dataclass(frozen=True, slots=True)
class State:
    """`slot` holds what the stream's last item left: null for its first."""

    name: str
    slot: int
    next: Read
    type: TensorType
    current: int  # That, or else the initial value.


@dataclass(frozen=True, slots=True)
class Graph:
    steps: tuple[Step, ...]
    inputs: Mapping[str, int]  # The slots that hold what the caller gave.
    outputs: Mapping[str, Read]
    constants: Mapping[int, Any]
    states: tuple[State, ...]
    types: Mapping[int, Type]
    models: Mapping[str, ModelUse]
    placements: Mapping[str, Placement] = field(default_factory=dict)
    places: Mapping[int, str] = field(default_factory=dict)  # The slots that are not on the host.
    device_outputs: Mapping[str, tuple[BackendKey, Read]] = field(default_factory=dict)  # Before they are copied.

    @property
    def ends(self) -> tuple[Read, ...]:
        """What is read when all steps are done."""
        uncopied = (read for _, read in self.device_outputs.values())
        return (*self.outputs.values(), *uncopied, *(state.next for state in self.states))

    @property
    def input_kinds(self) -> dict[str, InputKind]:
        """The op that takes each input, by the input's name."""
        calls = (step for step in self.steps if isinstance(step, Call))
        return {call.name: call.op for call in calls if isinstance(call.op, InputKind)}

    def place_of(self, slot: int) -> str:
        return self.places.get(slot, HOST)
