"""How the memory that a run takes grows with the axes of the model's inputs."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tightrope.schemas.strips import LEAST_WORK_BYTES
from tightrope.schemas.types import TensorType

Term = tuple[float, tuple[int, ...]]
"""A number of bytes, and the power of each free axis by which that is multiplied."""

_MOST_REMEMBERED = 256


@dataclass(frozen=True, slots=True)
class RunSizes:
    """The bytes that one run of a model is expected to take, for inputs of particular shapes."""

    work_bytes: int  # Its share of the work block.
    scratch_bytes: tuple[int, ...]  # For each segment: what it takes outside the work block.
    carry_bytes: tuple[int, ...]  # For each segment: the tensors that are alive after it.
    output_bytes: Mapping[str, int]  # Empty if the sizes of the outputs are not known.
    output_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # Roughly, where shapes decide them.
    whole_work_bytes: Mapping[int, int] = field(default_factory=dict)  # By segment with strips: its work in one piece.
    made_bytes: tuple[int, ...] = ()  # For each segment: its own outputs. Empty if only `carry_bytes` is known.

    def most_alive(self, segment: int) -> int:
        """Give the tensors that are alive when a segment has run, and before its inputs have gone."""
        before = self.carry_bytes[segment - 1] if segment else 0
        return before + min(self.carry_bytes[segment], (self.made_bytes or self.carry_bytes)[segment])


@dataclass(frozen=True, slots=True)
class InputAxis:
    """An axis whose size may differ from one run to the next. It stands for all the axes that must equal it."""

    input: str
    index: int
    usual_size: int  # Taken where a caller does not give the size.

    def size_in(self, inputs: Mapping[str, TensorType]) -> int:
        """Give the size that this axis has in `inputs`."""
        shape = inputs[self.input].shape if self.input in inputs else None
        size = shape[self.index] if shape is not None and self.index < len(shape) else None
        return self.usual_size if size is None else size


@dataclass(frozen=True, slots=True)
class Formula:
    """A number of bytes as the greatest of several polynomials in the sizes of the free axes.

    Tensors leave holes between them in the work block. `packing` lists, for rising values of the polynomials, the
    factor by which the block must be larger for that.
    """

    polynomials: tuple[tuple[Term, ...], ...] = ()
    packing: tuple[tuple[float, float], ...] = ()

    def at(self, sizes: Sequence[float]) -> float:
        """Give the bytes where the free axes have these sizes."""
        nbytes = max((value_of(terms, sizes) for terms in self.polynomials), default=0.0)
        # Between two entries the holes are not known, so the worse is taken.
        after = bisect.bisect(self.packing, (nbytes * 1.001,))
        before = bisect.bisect(self.packing, (nbytes * 0.999,))
        nearest = self.packing[before:after] or self.packing[max(0, before - 1) : before + 1]
        return nbytes * max((factor for _, factor in nearest), default=1.0)


def value_of(terms: Sequence[Term], sizes: Sequence[float]) -> float:
    """Give the value of a polynomial where the free axes have these sizes."""
    return sum(nbytes * math.prod(map(pow, sizes, powers)) for nbytes, powers in terms)


@dataclass(frozen=True, slots=True)
class StripGrowth:
    """The sizes of a segment that can run in strips, if it ran in one piece."""

    segment: int
    work: Formula
    divided_inputs: Formula  # Each strip of these is copied.
    length: tuple[Term, ...]  # Of its outputs, along the axis that is divided.
    least_length: int  # Of the shortest strip.

    def planned_share(self, sizes: Sequence[int]) -> float:
        """Give the part of the whole that a strip must at least be able to cover."""
        shortest = self.least_length / max(1.0, value_of(self.length, sizes))
        whole_bytes = max(1.0, self.work.at(sizes), self.divided_inputs.at(sizes))
        return min(1.0, max(shortest, LEAST_WORK_BYTES / whole_bytes))


@dataclass(frozen=True)
class Growth:
    """A formula for each size of a run. The work is the greatest of its formulas, times a factor, plus a fixed part."""

    axes: tuple[InputAxis, ...]
    work: tuple[Formula, ...]
    scratch: tuple[Formula, ...]
    carry: tuple[Formula, ...]
    outputs: Mapping[str, Formula] = field(default_factory=dict)
    output_shapes: Mapping[str, tuple[tuple[Term, ...], ...]] = field(default_factory=dict)  # One for each axis.
    work_factor: float = 1.0
    fixed_work_bytes: int = 0
    strips: tuple[StripGrowth, ...] = ()  # `work` leaves these segments out.
    made: tuple[Formula, ...] = ()

    def sizes_for(self, inputs: Mapping[str, TensorType]) -> RunSizes:
        """Work the formulas out for these inputs. Recent answers are remembered, since every run asks."""
        sizes = tuple(axis.size_in(inputs) for axis in self.axes)
        answer = self._answers.get(sizes)
        if answer is None:
            if len(self._answers) >= _MOST_REMEMBERED:
                self._answers.clear()
            answer = self._answers[sizes] = self._evaluate(sizes)
        return answer

    @cached_property
    def _answers(self) -> dict[tuple[int, ...], RunSizes]:
        return {}

    def _evaluate(self, sizes: Sequence[int]) -> RunSizes:
        work = max((formula.at(sizes) for formula in self.work), default=0.0)
        work *= self.work_factor
        scratch = [round(formula.at(sizes)) for formula in self.scratch]
        for strips in self.strips:
            share = strips.planned_share(sizes)
            work = max(work, share * strips.work.at(sizes))
            scratch[strips.segment] += round(share * strips.divided_inputs.at(sizes))
        return RunSizes(
            round(work) + self.fixed_work_bytes,
            tuple(scratch),
            tuple(round(formula.at(sizes)) for formula in self.carry),
            {name: round(formula.at(sizes)) for name, formula in self.outputs.items()},
            {name: _shape_at(shape, sizes) for name, shape in self.output_shapes.items()},
            {strips.segment: round(strips.work.at(sizes)) for strips in self.strips},
            tuple(round(formula.at(sizes)) for formula in self.made),
        )


def _shape_at(shape: Sequence[Sequence[Term]], sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(1, round(value_of(terms, sizes))) for terms in shape)
