"""Partial results: values that grow, the steps that can follow them meanwhile, and giving out what is new.

The list of a `generate` node or of a `for_each` block only ever gets longer. A step *follows* such a value if it can
work on the start of it: an op with a `run_partial` method, or another `for_each`. Its own value then grows too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from tightrope.runtime.graph.steps import Call, Graph, Loop, Read, Repeat, Step, slots_used

# It is told an output's name and the next piece of it, on the lane that runs the item.
OnPartial = Callable[[str, Any], object]


def followers_of(graph: Graph) -> dict[int, tuple[Call | Loop, ...]]:
    """Give, by the slot of each value that grows towards a partial output, the steps that take it there."""
    wanted = {graph.outputs[name].slot for name in graph.partial}
    followers = {}
    for index, step in enumerate(graph.steps):
        if isinstance(step, Loop) or (isinstance(step, Repeat) and step.grows):
            chain = _leading_to(wanted, _able_to_follow(step.output, graph.steps[index + 1 :]))
            if chain or step.output in wanted:
                followers[step.output] = chain
    return followers


def _able_to_follow(source: int, later: Sequence[Step]) -> list[Call | Loop]:
    growing, unmade, able = {source}, {source}, []
    for step in later:
        if isinstance(step, Call | Loop) and (first := _growing_port(step)) and first.slot in growing:
            others = {*step.guards, *(read.slot for read in step.reads[1:])}
            if not first.path and unmade.isdisjoint(others):
                growing.add(step.output)
                able.append(step)
        unmade.update(step.writes)
    return able


def _growing_port(step: Call | Loop) -> Read | None:
    if isinstance(step, Loop):
        return step.over
    return step.args[0] if step.args and hasattr(step.op, "run_partial") else None


def _leading_to(wanted: set[int], steps: Sequence[Call | Loop]) -> tuple[Call | Loop, ...]:
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if step.output in needed:
            needed |= slots_used(step)
            kept.append(step)
    return tuple(reversed(kept))


class Sender:
    """Gives one item's partial outputs out. It counts what has gone, so an item that starts again repeats nothing."""

    __slots__ = ("_on_partial", "_sent")

    def __init__(self, on_partial: OnPartial) -> None:
        self._on_partial = on_partial
        self._sent: dict[str, int] = {}

    def send(self, name: str, value: Any, exported: Callable[[Any], Any]) -> None:
        """Give out what is new in the value: each new element of a list, or the new end of a text or a sound."""
        can_be_sliced = isinstance(value, Sized) and hasattr(value, "__getitem__") and not isinstance(value, Mapping)
        start, stop = self._sent.get(name, 0), len(value) if can_be_sliced else 1
        if stop <= start:
            return
        self._sent[name] = stop
        new = value[start:] if can_be_sliced else value
        for piece in new if isinstance(new, list | tuple) else (new,):
            self._on_partial(name, exported(piece))
