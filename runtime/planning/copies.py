"""Gives every slot its place, and adds a copy wherever a value is needed in another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightrope.nodes.control_ops import IsNull
from tightrope.nodes.inputs.tensor import TensorInput
from tightrope.runtime.checking.scope import type_at
from tightrope.runtime.graph.steps import (
    Call,
    Copy,
    Graph,
    Infer,
    Loop,
    Placement,
    Read,
    State,
    Step,
    slots_used,
    walk,
)
from tightrope.schemas.facts import HOST


def add_copies(graph: Graph) -> Graph:
    placements = graph.placements
    # The placement whose backend holds each slot that is not on the host.
    holders = {
        slot: placements[step.model]
        for step in walk(graph.steps)
        if isinstance(step, Infer) and placements[step.model].ends_place != HOST
        for slot in step.writes
    }
    for state in graph.states:  # State stays where it is made.
        if state.next.slot in holders and not state.next.path:
            holders[state.slot] = holders[state.current] = holders[state.next.slot]
    graph = replace(graph, types=dict(graph.types))
    if not holders:
        return graph
    block = _Block(graph, holders)
    block.add(graph.steps)
    states = tuple(
        replace(state, next=block.fetch(state.next, holders.get(state.slot), (), f"{state.name} is kept on the host"))
        for state in graph.states
    )
    needed = len(block.steps)
    outputs = {name: block.fetch(read, None, (), f"{name} is an output") for name, read in graph.outputs.items()}
    uncopied = {
        name: (holders[read.slot].backend, read)
        for name, read in graph.outputs.items()
        if read.slot in holders and not read.path
    }
    steps = [_taking_device_tensors(step, block.steps, outputs, states) for step in block.steps[:needed]] + [
        replace(copy, only_for=frozenset(name for name, read in outputs.items() if read.slot == copy.output))
        for copy in block.steps[needed:]
        if isinstance(copy, Copy)
    ]
    places = {slot: holder.tensor_place for slot, holder in holders.items()}
    return replace(graph, steps=tuple(steps), outputs=outputs, states=states, places=places, device_outputs=uncopied)


def _taking_device_tensors(
    step: Step, steps: Sequence[Step], outputs: Mapping[str, Read], states: Sequence[State]
) -> Step:
    """An input that only ever goes to one device may be given as a tensor that is there already."""
    if not (isinstance(step, Call) and isinstance(step.op, TensorInput)):
        return step
    if any(read.slot == step.output for read in (*outputs.values(), *(state.next for state in states))):
        return step
    readers = [each for each in steps if step.output in slots_used(each)]
    devices = {each.backend[1] if isinstance(each, Copy) and not each.source.path else None for each in readers}
    return replace(step, op=step.op.read_only_on(devices.pop())) if len(devices) == 1 else step


class _Block:
    def __init__(self, graph: Graph, holders: dict[int, Placement]) -> None:
        self._graph = graph
        self._holders = holders
        self._copies: dict[tuple[Read, object], list[Copy]] = {}
        self.steps: list[Step] = []

    def add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.steps.append(self._rewired(step))

    def _rewired(self, step: Step) -> Step:
        if isinstance(step, Infer):
            placement = self._graph.placements[step.model]
            target = None if placement.ends_place == HOST else placement
            reason = f"{step.name} runs on {placement.settings.device}"
            inputs = {port: self.fetch(read, target, step.guards, reason) for port, read in step.inputs.items()}
            return replace(step, inputs=inputs)
        reason = f"{step.name} runs on the host"
        if isinstance(step, Loop):
            body = _Block(self._graph, self._holders)
            body.add(step.steps)
            result = body.fetch(step.result, None, (), f"{step.name} gathers it into a list")
            over = self.fetch(step.over, None, step.guards, reason)
            return replace(step, over=over, steps=tuple(body.steps), result=result)
        assert isinstance(step, Call)
        if isinstance(step.op, IsNull):
            return step
        if holder := self._holders.get(step.output):  # It chooses between a state and its initial value.
            first, initial, kept = step.args
            initial = self.fetch(initial, holder, (*step.guards, first.slot), f"{step.name} starts from it")
            return replace(step, args=(first, initial, kept))
        args = tuple(self.fetch(read, None, step.guards, reason) for read in step.args)
        named = {port: self.fetch(read, None, step.guards, reason) for port, read in step.named.items()}
        return replace(step, args=args, named=named)

    def fetch(self, read: Read, target: Placement | None, guards: tuple[int, ...], reason: str) -> Read:
        """`read`, on the target's device, or on the host if that is None."""
        holder = self._holders.get(read.slot)
        if holder and target and holder.backend == target.backend and not read.path:
            return read
        if holder:
            read = Read(self._copy(Read(read.slot), holder, guards, reason, to_host=True), read.path)
        return Read(self._copy(read, target, guards, reason, to_host=False)) if target else read

    def _copy(self, source: Read, device: Placement, guards: tuple[int, ...], reason: str, *, to_host: bool) -> int:
        earlier = self._copies.setdefault((source, None if to_host else device.backend), [])
        if usable := next((copy for copy in earlier if set(copy.guards) <= set(guards)), None):
            return usable.output
        types = self._graph.types
        assert isinstance(types, dict)
        slot = len(types)
        types[slot] = type_at(types[source.slot], source.path)
        if not to_host:
            self._holders[slot] = device
        name = f"to {HOST if to_host else device.tensor_place}"
        earlier.append(
            Copy(
                name=name,
                guards=guards,
                source=source,
                output=slot,
                backend=device.backend,
                to_host=to_host,
                reason=reason,
            )
        )
        self.steps.append(earlier[-1])
        return slot
