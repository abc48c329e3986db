"""A checked pipeline as steps over numbered slots. A slot holds one value for each row, or null.

A row is an item, one element of a list that a `for_each` block runs over, or one turn of a `repeat` block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

from tightrope.nodes.base import Op
from tightrope.nodes.input_kind import InputKind
from tightrope.runtime.graph.ports import ModelInput
from tightrope.schemas.facts import HOST, ModelFacts, Settings, Source
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.units import MiB

BackendKey = tuple[str, str]  # The engine and the device.

SEGMENT_BYTES = 10 * MiB


@dataclass(frozen=True, slots=True)
class Read:
    """A reference to the value in a slot, or to a part of it."""

    slot: int
    path: tuple[str | int, ...] = ()  # Fields and indexes into the value.


# What a name stands for: one value, or the several outputs of a model or of an included pipeline.
Named: TypeAlias = "Read | Mapping[str, Named]"


@dataclass(frozen=True, slots=True, kw_only=True)
class _Step:
    name: str
    guards: tuple[int, ...] = ()  # A row takes part only if all these are true, and nothing that it reads is null.
    frees: tuple[int, ...] = ()  # The slots that no later step reads.


@dataclass(frozen=True, slots=True, kw_only=True)
class Call(_Step):
    """Runs an op on the host, once for each row."""

    op: Op
    args: tuple[Read, ...]
    named: Mapping[str, Read] = field(default_factory=dict)
    output: int
    takes_null: bool = False
    parts: tuple[Call, ...] = ()  # The calls that it was fused from, in order.

    @property
    def reads(self) -> tuple[Read, ...]:
        return (*self.args, *self.named.values())

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


@dataclass(frozen=True, slots=True)
class CacheUse:
    """Says that some outputs of a decoder are written over its inputs, which are the tensors of the cache in `slot`."""

    slot: int
    present: Mapping[str, str]  # The output for each such input.


@dataclass(frozen=True, slots=True, kw_only=True)
class Infer(_Step):
    """Runs each of a model's segments in turn, over all the rows."""

    model: str
    inputs: Mapping[str, Read]
    outputs: Mapping[str, int]
    cache: CacheUse | None = None

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(self.inputs.values())

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(self.outputs.values())


@dataclass(frozen=True, slots=True, kw_only=True)
class Copy(_Step):
    """Copies a tensor between the host and a backend's device."""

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
        """These values are read when the body is done."""
        return (self.result,) if self.keep is None else (self.result, Read(self.keep))

    @property
    def reads(self) -> tuple[Read, ...]:
        """A loop reads its list, and whatever its body uses that is made outside it."""
        return (self.over, *_read_from_outside(self.steps, self.ends, {self.element}))

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


@dataclass(frozen=True, slots=True)
class Carry:
    """A value that each turn finds in `slot`: `initial` in the first, and then the `next` of the turn before."""

    slot: int
    initial: Read
    next: Read


@dataclass(frozen=True, slots=True, kw_only=True)
class Repeat(_Step):
    """Runs `steps` turn after turn, until `until` is true or the turns are used up, and gives the last `result`."""

    most_turns: int | None
    turn: int  # The slot of the turn's number, from 0.
    carries: tuple[Carry, ...] = ()
    steps: tuple[Step, ...]
    until: Read | None
    result: Read
    output: int
    grows: bool = False  # Each turn's result is a list that starts with that of the turn before.

    @property
    def ends(self) -> tuple[Read, ...]:
        """These values are read when a turn is done."""
        return (self.result, *(carry.next for carry in self.carries), *([self.until] if self.until else []))

    @property
    def reads(self) -> tuple[Read, ...]:
        """It reads the initial values, and whatever its body uses that is made outside it."""
        own = {self.turn, *(carry.slot for carry in self.carries)}
        return (*(carry.initial for carry in self.carries), *_read_from_outside(self.steps, self.ends, own))

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


Step = Call | Infer | Copy | Loop | Repeat


def _read_from_outside(steps: Sequence[Step], ends: Sequence[Read], given: set[int]) -> Iterator[Read]:
    inner = given.union(*(step.writes for step in steps))
    used = {read.slot for read in ends}.union(*map(slots_used, steps))
    return map(Read, sorted(used - inner))


def slots_used(step: Step) -> set[int]:
    """Give the slots that must be alive for the step: those that it reads, and its guards."""
    return {*step.guards, *(read.slot for read in step.reads)}


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a model runs, and why. A place is a memory with a budget of its own: the host's, or a device's."""

    settings: Settings
    place: str = HOST  # It holds the weights and the work memory.
    tensor_place: str = HOST  # The engine takes and leaves tensors there.
    reason: str = ""
    runs_onnx_text: bool = False
    ends_on_host: bool = False  # Its step copies each batch to the device, and the outputs back.

    @property
    def ends_place(self) -> str:
        """The step finds its inputs in this place, and leaves its outputs there."""
        return HOST if self.ends_on_host else self.tensor_place

    @property
    def backend(self) -> BackendKey:
        return self.settings.engine, self.settings.device


@dataclass(frozen=True, slots=True)
class ModelUse:
    """A model as one pipeline uses it."""

    spec: ModelSpec
    source: Source
    ports: Mapping[str, ModelInput]
    precision: str | None = None  # Set if it was chosen before the engine saw the model, with `notes` on how.
    notes: tuple[str, ...] = ()
    folder: Path = field(default=Path(), compare=False)  # The paths in its options start from here.
    is_lowered: bool = False  # It stands for an op that was moved onto a device.


class Cut(Enum):
    """Says which models are cut into segments: those with more bytes of weights than its value."""

    NONE = math.inf
    LARGE = 32 * MiB
    ALL = SEGMENT_BYTES * 5 // 4  # It needs the least memory, so it decides the smallest budget.

    def applies_to(self, use: ModelUse) -> bool:
        return use.spec.variant == "auto" and use.source.signature.weight_bytes > self.value


@dataclass(frozen=True, slots=True)
class State:
    """A tensor that each item of a stream leaves for the next."""

    name: str
    slot: int  # It holds what the last item left, and is null for the first.
    next: Read
    type: TensorType
    current: int  # It holds the same, or the initial value for the first item.
    ranges: Mapping[int, range] = field(default_factory=dict)  # By axis, the sizes that it may grow through.

    @property
    def starting_bytes(self) -> int:
        """It takes this much with every axis that can grow at its smallest. Growth is counted when it happens."""
        shape = list(self.type.shape or ())
        for axis, sizes in self.ranges.items():
            shape[axis] = sizes[0]
        return TensorType(self.type.dtype, tuple(shape)).nbytes


@dataclass(frozen=True, slots=True)
class Graph:
    """A pipeline's steps, and all that is known about them. Each stage of compile.py fills in more of its fields."""

    # From checking.
    steps: tuple[Step, ...]
    inputs: Mapping[str, int]  # The slots that hold what the caller gave.
    outputs: Mapping[str, Read]
    constants: Mapping[int, Any]
    states: tuple[State, ...]
    types: Mapping[int, Type]
    models: Mapping[str, ModelUse]
    files: tuple[Path, ...] = ()  # The other files that it names, such as labels and code.
    names: Mapping[str, Named] = field(default_factory=dict)  # Its inputs, states and outermost nodes.
    partial: tuple[str, ...] = ()  # The outputs that are given out as they grow.
    request: int | None = None  # If it generates, the slot that holds what an item's generations share.

    # From placing.
    placements: Mapping[str, Placement] = field(default_factory=dict)
    places: Mapping[int, str] = field(default_factory=dict)  # Only the slots that are not on the host.
    device_outputs: Mapping[str, tuple[BackendKey, Read]] = field(default_factory=dict)  # Before they are copied.
    threads: int = 1
    cores: frozenset[int] = frozenset()  # Its lanes keep to these, if there are any.

    # From preparing, by model.
    digests: Mapping[str, str] = field(default_factory=dict)
    facts_by_cut: Mapping[Cut, Mapping[str, ModelFacts]] = field(default_factory=dict)
    facts_in_strips: Mapping[str, ModelFacts] = field(default_factory=dict)  # These hold for every cut.
    facts: Mapping[str, ModelFacts] = field(default_factory=dict)  # For the cut that is being planned or run.

    @property
    def ends(self) -> tuple[Read, ...]:
        """These values are read when all steps are done."""
        uncopied = (read for _, read in self.device_outputs.values())
        return (*self.outputs.values(), *uncopied, *(state.next for state in self.states))

    @property
    def input_kinds(self) -> dict[str, InputKind]:
        """The op that takes each input, by the input's name."""
        calls = (step for step in self.steps if isinstance(step, Call))
        return {call.name: call.op for call in calls if isinstance(call.op, InputKind)}

    def place_of(self, slot: int) -> str:
        return self.places.get(slot, HOST)

    def with_facts(self, cut: Cut, facts: Mapping[str, ModelFacts]) -> Graph:
        """Give this graph with its models as they were prepared for `cut`."""
        return replace(self, facts=facts, facts_by_cut={**self.facts_by_cut, cut: facts})

    def batch_limit(self, model: str) -> int:
        """Give the most rows that are joined for one run of the model: its `batch`, unless fewer were as fast."""
        return self.facts[model].timing.best_batch or self.models[model].spec.batch or 1

    def batch_size(self, model: str, rows: int) -> int:
        """Give the size of the batch that runs when `rows` are waiting, with any padding that the model needs."""
        size = min(self.batch_limit(model), rows)
        allowed = max((port.batches for port in self.models[model].ports.values()), key=len, default=())
        if not allowed:
            return size
        return next((larger for larger in allowed if larger >= size), allowed[-1])
