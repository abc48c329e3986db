"""What runs for an item that asks for particular values in place of the pipeline's outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tightrope.runtime.graph.parts import NoSuchPart, type_at
from tightrope.runtime.graph.steps import BackendKey, Call, Graph, Infer, Named, Read, Step, slots_used
from tightrope.runtime.planning.strips import outputs_read
from tightrope.schemas.errors import InputError, did_you_mean


@dataclass(frozen=True, slots=True)
class Selection:
    """The values that an item wants, and the steps that it can do without. A step is known by its first output."""

    outputs: Mapping[str, Named]
    kept: frozenset[int]  # These slots are not freed after their last reader.
    skipped: frozenset[int]
    unfused: Mapping[int, tuple[Call, ...]]  # Fused calls with a wanted value inside, and the calls that run instead.
    devices: Mapping[int, BackendKey]  # The kept slots that are not on the host.


def select(graph: Graph, references: Sequence[str]) -> Selection:
    """Give the selection for these references, or raise InputError. State is always kept up to date."""
    if isinstance(references, str) or not references or not all(isinstance(text, str) for text in references):
        raise InputError(f"`outputs` must be a list of references, such as [{next(iter(graph.outputs))!r}]")
    outputs = {reference: _look_up(graph, reference) for reference in references}
    kept = frozenset(read.slot for named in outputs.values() for read in reads_in(named))
    needed = {*kept, *(state.next.slot for state in graph.states)}
    skipped, unfused, made = set(), {}, {*graph.constants}
    for step in reversed(graph.steps):
        parts = step.parts if isinstance(step, Call) else ()
        running: Sequence[Step] = () if needed.isdisjoint(step.writes) else (step,)
        if any(part.output in kept for part in parts[:-1]):
            last = max(index for index, part in enumerate(parts) if part.output in needed)
            running = unfused[step.writes[0]] = parts[: last + 1]
        if not running:
            skipped.add(step.writes[0])
        for part in running:
            needed |= slots_used(part)
            made.update(part.writes)
    for step in graph.steps:
        if isinstance(step, Infer) and step.model in graph.facts_in_strips:
            made -= {slot for name, slot in step.outputs.items() if name not in outputs_read(graph, step.model)}
    for reference, named in outputs.items():
        if any(read.slot not in made for read in reads_in(named)):
            raise InputError(f"no node reads {reference!r}, so its model was prepared without it; add it to `outputs`")
    devices = {slot: _backend_of(graph, slot) for slot in kept if slot in graph.places}
    return Selection(outputs, kept, frozenset(skipped), unfused, devices)


def reads_in(named: Named) -> Iterator[Read]:
    """Give all the reads that make up a value."""
    if isinstance(named, Read):
        yield named
    else:
        for field in named.values():
            yield from reads_in(field)


def _look_up(graph: Graph, reference: str) -> Named:
    """The names of outputs come before those of nodes. The longest match wins, since tensors' names may hold dots."""
    names: Mapping[str, Named] = {**graph.names, **graph.outputs}
    parts = reference.split(".")
    for count in range(len(parts), 0, -1):
        head = ".".join(parts[:count])
        named = names.get(head)
        if named is not None and count == len(parts):
            return named
        if isinstance(named, Read):
            path = tuple(int(part) if re.fullmatch(r"-?[0-9]{1,18}", part) else part for part in parts[count:])
            try:
                type_at(graph.types[named.slot], named.path + path, head)
            except NoSuchPart as error:
                raise InputError(str(error)) from None
            return Read(named.slot, named.path + path)
    raise InputError(f"there is no output, input or node {reference!r}{did_you_mean(reference, names)}")


def _backend_of(graph: Graph, slot: int) -> BackendKey:
    slot = next((state.next.slot for state in graph.states if state.current == slot), slot)
    maker = next(step for step in graph.steps if isinstance(step, Infer) and slot in step.writes)
    return graph.placements[maker.model].backend
