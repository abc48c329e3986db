"""Passes over the steps of each block: their order, their fusion, and when values die."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tightrope.runtime.graph.steps import Call, Graph, Read, Step, slots_used
from tightrope.runtime.graph.walk import in_every_block


def schedule(graph: Graph) -> Graph:
    """Put the steps in the order in which they run, and give each the values that die with it."""
    steps = graph.steps
    for block_pass in (host_work_first, fuse_calls, free_after_last_use):
        steps = in_every_block(block_pass, steps, graph.ends)
    return replace(graph, steps=steps)


def host_work_first(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """Run every call as soon as it can, so that a photo has become small tensors before any model waits on it."""

    def rank(index: int) -> tuple[bool, int]:
        return not isinstance(steps[index], Call), index

    maker = {slot: index for index, step in enumerate(steps) for slot in step.writes}
    waits_for = [{maker[slot] for slot in slots_used(step) if slot in maker} for step in steps]
    readers = defaultdict(list)
    for index, makers in enumerate(waits_for):
        for other in makers:
            readers[other].append(index)
    ready = sorted(rank(index) for index, makers in enumerate(waits_for) if not makers)
    ordered = []
    while ready:
        _, index = heapq.heappop(ready)
        ordered.append(steps[index])
        for reader in readers[index]:
            waits_for[reader].remove(index)
            if not waits_for[reader]:
                heapq.heappush(ready, rank(reader))
    return ordered


def fuse_calls(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """Join a call to its only reader, wherever the ops offer to."""
    readers = Counter(slot for step in steps for slot in slots_used(step))
    readers.update(read.slot for read in ends)
    fused: list[Step] = []
    position: dict[int, int] = {}  # Of the step in `fused` that writes each slot.
    for step in steps:
        slot = _sole_argument(step)
        is_only_reader = slot is not None and slot in position and readers[slot] == 1
        if slot is not None and is_only_reader and (both := _fused(fused[position[slot]], step)):
            position[both.output] = position[slot]
            fused[position[slot]] = both
        else:
            position.update(dict.fromkeys(step.writes, len(fused)))
            fused.append(step)
    return fused


def _sole_argument(step: Step) -> int | None:
    """Give the slot that the step reads, if it is a call that reads one whole value and nothing else."""
    if isinstance(step, Call) and len(step.args) == 1 and not step.named and not step.args[0].path:
        return step.args[0].slot
    return None


def _fused(first: Step, second: Step) -> Call | None:
    if not (isinstance(first, Call) and isinstance(second, Call) and first.guards == second.guards):
        return None
    if op := first.op.fuse(second.op):
        parts = (*(first.parts or (first,)), second)
        return replace(first, name=f"{first.name} + {second.name}", op=op, output=second.output, parts=parts)
    return None


def free_after_last_use(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """Give each step the values that die with it. A block frees only what it makes."""
    # A write counts as a use, so that what nobody reads goes at once.
    last_use = {slot: index for index, step in enumerate(steps) for slot in (*slots_used(step), *step.writes)}
    made = {slot for step in steps for slot in step.writes} - {read.slot for read in ends}
    dying = defaultdict(list)
    for slot in sorted(made):
        dying[last_use[slot]].append(slot)
    return [replace(step, frees=tuple(dying[index])) for index, step in enumerate(steps)]
