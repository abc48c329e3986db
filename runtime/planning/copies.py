"""Gives every slot its place, and adds a copy wherever a value is needed in another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightrope.nodes.control_ops import IsNull
from tightrope.nodes.inputs.tensor import TensorInput
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import (
    BackendKey,
    Call,
    Copy,
    Graph,
    Infer,
    Loop,
    Placement,
    Read,
    Repeat,
    State,
    Step,
    slots_used,
)
from tightrope.runtime.graph.walk import StepVisitor, walk
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import Type


def add_copies(graph: Graph) -> Graph:
    """Give the graph with its `places`, and with a Copy step wherever a tensor crosses between host and device."""
    holders: dict[int, Placement] = {}  # The placement whose backend holds each slot that is not on the host.
    for step in walk(graph.steps):
        if isinstance(step, Infer) and graph.placements[step.model].ends_place != HOST:
            holders |= dict.fromkeys(step.writes, graph.placements[step.model])
    if not holders:
        return graph
    for state in graph.states:  # State stays where it is made.
        if state.next.slot in holders and not state.next.path:
            holders[state.slot] = holders[state.current] = holders[state.next.slot]
    types = dict(graph.types)
    block = _BlockCopies(graph.placements, types, holders)
    block.visit_block(graph.steps)
    states = []
    for state in graph.states:
        following = block.fetch(state.next, holders.get(state.slot), (), f"{state.name} is kept on the host")
        states.append(replace(state, next=following))
    always_run = len(block.steps)
    outputs = {name: block.fetch(read, None, (), f"{name} is an output") for name, read in graph.outputs.items()}
    steps = [_taking_device_tensors(step, block.steps, outputs, states) for step in block.steps[:always_run]]
    for copy in block.steps[always_run:]:  # These are skipped for an item that leaves its outputs on the device.
        assert isinstance(copy, Copy)
        names = frozenset(name for name, read in outputs.items() if read.slot == copy.output)
        steps.append(replace(copy, only_for=names))
    device_outputs = {
        name: (holders[read.slot].backend, read)
        for name, read in graph.outputs.items()
        if read.slot in holders and not read.path
    }
    return replace(
        graph,
        steps=tuple(steps),
        types=types,
        outputs=outputs,
        states=tuple(states),
        places={slot: holder.tensor_place for slot, holder in holders.items()},
        device_outputs=device_outputs,
    )


def _taking_device_tensors(
    step: Step, steps: Sequence[Step], outputs: Mapping[str, Read], states: Sequence[State]
) -> Step:
    """Let an input that only ever goes to one device be given as a tensor that is there already."""
    if not (isinstance(step, Call) and isinstance(step.op, TensorInput)):
        return step
    if any(read.slot == step.output for read in (*outputs.values(), *(state.next for state in states))):
        return step
    devices: set[str | None] = set()  # None is the host.
    for reader in steps:
        if step.output in slots_used(reader):
            devices.add(reader.backend[1] if isinstance(reader, Copy) and not reader.source.path else None)
    if len(devices) != 1:
        return step
    return replace(step, op=step.op.read_only_on(devices.pop()))


class _BlockCopies(StepVisitor):
    """Rewrites one block so that each step reads its values in the place where it runs."""

    def __init__(
        self, placements: Mapping[str, Placement], types: dict[int, Type], holders: dict[int, Placement]
    ) -> None:
        self._placements = placements
        self._types = types
        self._holders = holders
        self._copies: dict[tuple[Read, BackendKey | None], list[Copy]] = {}  # By source and destination.
        self.steps: list[Step] = []

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            rewired = self._rewired(call)
            self.steps.append(rewired)

    def _rewired(self, call: Call) -> Call:
        if isinstance(call.op, IsNull):
            return call
        if holder := self._holders.get(call.output):  # It chooses between a state and its initial value.
            is_first, initial, kept = call.args
            initial = self.fetch(initial, holder, (*call.guards, is_first.slot), f"{call.name} starts from it")
            return replace(call, args=(is_first, initial, kept))
        reason = f"{call.name} runs on the host"
        args = tuple(self.fetch(read, None, call.guards, reason) for read in call.args)
        named = {port: self.fetch(read, None, call.guards, reason) for port, read in call.named.items()}
        return replace(call, args=args, named=named)

    def visit_infer(self, step: Infer) -> None:
        placement = self._placements[step.model]
        target = None if placement.ends_place == HOST else placement
        reason = f"{step.name} runs on {placement.settings.device}"
        inputs = {port: self.fetch(read, target, step.guards, reason) for port, read in step.inputs.items()}
        self.steps.append(replace(step, inputs=inputs))

    def visit_copy(self, step: Copy) -> None:
        self.steps.append(step)

    def visit_loop(self, step: Loop) -> None:
        body = _BlockCopies(self._placements, self._types, self._holders)
        body.visit_block(step.steps)
        result = body.fetch(step.result, None, (), f"{step.name} gathers it into a list")
        over = self.fetch(step.over, None, step.guards, f"{step.name} runs on the host")
        self.steps.append(replace(step, over=over, steps=tuple(body.steps), result=result))

    def visit_repeat(self, step: Repeat) -> None:
        body = _BlockCopies(self._placements, self._types, self._holders)
        body.visit_block(step.steps)
        reason = f"{step.name} keeps it on the host between turns"
        carries = []
        for carry in step.carries:
            initial = self.fetch(carry.initial, None, step.guards, reason)
            carries.append(replace(carry, initial=initial, next=body.fetch(carry.next, None, (), reason)))
        result = body.fetch(step.result, None, (), reason)
        self.steps.append(replace(step, carries=tuple(carries), steps=tuple(body.steps), result=result))

    def fetch(self, read: Read, target: Placement | None, guards: tuple[int, ...], reason: str) -> Read:
        """Give a read of the same value on the target's device, or on the host if that is None, copying if need be."""
        holder = self._holders.get(read.slot)
        if holder and target and holder.backend == target.backend and not read.path:
            return read
        if holder:
            read = Read(self._copy(Read(read.slot), holder, guards, reason, to_host=True), read.path)
        if target:
            read = Read(self._copy(read, target, guards, reason, to_host=False))
        return read

    def _copy(self, source: Read, device: Placement, guards: tuple[int, ...], reason: str, *, to_host: bool) -> int:
        """Give the slot of a copy of `source`. An earlier one serves if it runs whenever this one would."""
        earlier = self._copies.setdefault((source, None if to_host else device.backend), [])
        for copy in earlier:
            if set(copy.guards) <= set(guards):
                return copy.output
        slot = len(self._types)
        self._types[slot] = type_at(self._types[source.slot], source.path)
        if not to_host:
            self._holders[slot] = device
        copy = Copy(
            name=f"to {HOST if to_host else device.tensor_place}",
            guards=guards,
            source=source,
            output=slot,
            backend=device.backend,
            to_host=to_host,
            reason=reason,
        )
        earlier.append(copy)
        self.steps.append(copy)
        return slot
