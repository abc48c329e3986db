"""Passes over the steps of each block: their order, their fusion, and when values die."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tightrope.runtime.graph.steps import Call, Graph, Loop, Read, Step, slots_used

# A pass is given a block's steps, and what is read after the last step.
Pass = Callable[[Sequence[Step], Sequence[Read]], Sequence[Step]]


def schedule(graph: Graph) -> Graph:
    steps = graph.steps
    for each in (host_work_first, fuse_calls, free_after_last_use):
        steps = _in_every_block(each, steps, graph.ends)
    return replace(graph, steps=steps)


def _in_every_block(apply: Pass, steps: Sequence[Step], ends: Sequence[Read]) -> tuple[Step, ...]:
    inner_done = [
        replace(step, steps=_in_every_block(apply, step.steps, step.ends)) if isinstance(step, Loop) else step
        for step in steps
    ]
    return tuple(apply(inner_done, ends))


def host_work_first(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """Every call runs as soon as it can, so that a photo has become small tensors before any model waits on it."""
    maker = {slot: index for index, step in enumerate(steps) for slot in step.writes}
    waits = [{maker[slot] for slot in slots_used(step) if slot in maker} for step in steps]
    readers = defaultdict(list)
    for index, awaited in enumerate(waits):
        for other in awaited:
            readers[other].append(index)
    ready = sorted((not isinstance(steps[index], Call), index) for index, awaited in enumerate(waits) if not awaited)
    ordered = []
    while ready:
        _, index = heapq.heappop(ready)
        ordered.append(steps[index])
        for reader in readers[index]:
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, (not isinstance(steps[reader], Call), reader))
    return ordered


def fuse_calls(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """Joins a call to its only reader, wherever the ops offer to."""
    readers = Counter([*(slot for step in steps for slot in slots_used(step)), *(read.slot for read in ends)])
    fused: list[Step] = []
    position: dict[int, int] = {}
    for step in steps:
        if isinstance(step, Call) and len(step.args) == 1 and not step.named and not step.args[0].path:
            slot = step.args[0].slot
            before = fused[position[slot]] if slot in position and readers[slot] == 1 else None
            if isinstance(before, Call) and before.guards == step.guards and (op := before.op.fuse(step.op)):
                position[step.output] = position[slot]
                fused[position[slot]] = replace(before, name=f"{before.name} + {step.name}", op=op, output=step.output)
                continue
        position.update(dict.fromkeys(step.writes, len(fused)))
        fused.append(step)
    return fused


def free_after_last_use(steps: Sequence[Step], ends: Sequence[Read]) -> list[Step]:
    """A block frees only what it makes. A write counts as a use, so that what nobody reads goes at once."""
    last_use = {slot: index for index, step in enumerate(steps) for slot in (*slots_used(step), *step.writes)}
    made = {slot for step in steps for slot in step.writes} - {read.slot for read in ends}
    dying = defaultdict(list)
    for slot in sorted(made):
        dying[last_use[slot]].append(slot)
    return [replace(step, frees=tuple(dying[index])) for index, step in enumerate(steps)]
