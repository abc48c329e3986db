"""The one walk over steps.

Only this module tells all the kinds of step apart. A new kind is added here, and the type checker then lists every
visitor that must learn about it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar, assert_never

from tightrope.runtime.graph.steps import Call, Copy, Infer, Loop, Read, Repeat, Step

# Neighbouring calls form one phase, and each other step is a phase by itself.
Phase = tuple[Call, ...] | Infer | Copy | Loop | Repeat

# A block is the steps of a pipeline or of a loop. A pass is given them, and what is read after the last one.
BlockPass = Callable[[Sequence[Step], Sequence[Read]], Sequence[Step]]


T = TypeVar("T")


class PhaseVisitor(ABC, Generic[T]):
    """Has a method for each kind of step. Those for steps with a body decide how to enter it."""

    def visit(self, phase: Phase) -> T:
        if isinstance(phase, tuple):
            return self.visit_calls(phase)
        if isinstance(phase, Infer):
            return self.visit_infer(phase)
        if isinstance(phase, Copy):
            return self.visit_copy(phase)
        if isinstance(phase, Loop):
            return self.visit_loop(phase)
        if isinstance(phase, Repeat):
            return self.visit_repeat(phase)
        assert_never(phase)

    @abstractmethod
    def visit_calls(self, calls: tuple[Call, ...]) -> T: ...

    @abstractmethod
    def visit_infer(self, step: Infer) -> T: ...

    @abstractmethod
    def visit_copy(self, step: Copy) -> T: ...

    @abstractmethod
    def visit_loop(self, step: Loop) -> T: ...

    @abstractmethod
    def visit_repeat(self, step: Repeat) -> T: ...


class StepVisitor(PhaseVisitor[None]):
    """A pass over one block."""

    def visit_block(self, steps: Sequence[Step]) -> None:
        for phase in phases(steps):
            self.visit(phase)


def phases(steps: Sequence[Step]) -> Iterator[Phase]:
    """Group neighbouring calls. They run row by row, so that a window holds small tensors and not whole photos."""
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


def with_body(step: Step) -> Loop | Repeat | None:
    """Give the step if it holds a block of its own, and otherwise None."""
    if isinstance(step, Loop | Repeat):
        return step
    if isinstance(step, Call | Infer | Copy):
        return None
    assert_never(step)


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Give every step in the order in which it starts, including those inside loops."""
    for step in steps:
        yield step
        if outer := with_body(step):
            yield from walk(outer.steps)


def blocks(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Give this block, and then every block inside it."""
    yield steps
    for step in steps:
        if outer := with_body(step):
            yield from blocks(outer.steps)


def in_every_block(apply: BlockPass, steps: Sequence[Step], ends: Sequence[Read]) -> tuple[Step, ...]:
    """Apply a pass to this block and to every block inside it, innermost first."""
    rewritten = []
    for step in steps:
        if outer := with_body(step):
            step = replace(outer, steps=in_every_block(apply, outer.steps, outer.ends))
        rewritten.append(step)
    return tuple(apply(rewritten, ends))
