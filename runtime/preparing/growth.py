"""Works out how a prepared model's memory grows with its inputs.

Sizes are derived from shapes wherever the engine can trace a run, which takes no memory however large the input is.
Where values decide a size, or there is no trace, they are fitted to a few small real runs. Last, the work is checked
against the real run of the probe, and raised if that took more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tightrope.runtime.backends.steps import OptimisedPart, Part, Steps
from tightrope.runtime.preparing.formulas import Polynomial, added, dominant, fit, work_formula
from tightrope.runtime.preparing.passes import RealPass, TracedPass, trace_pass
from tightrope.runtime.preparing.probes import AxisGuess, Sizes, doubled
from tightrope.schemas.growth import Formula, Growth, StripGrowth
from tightrope.schemas.types import TensorType, plain_shape
from tightrope.schemas.units import KiB, MiB

Pass = TypeVar("Pass", TracedPass, RealPass)

# How far growth may be from a whole power and still count as it. Padding blurs shapes, and a search blurs real runs.
_SHAPE_TOLERANCE, _RUN_TOLERANCE = 0.12, 0.3
_TELLING_WORK_BYTES = 2 * MiB  # What a smaller run takes beyond its trace is mostly fixed, so it is not scaled.
_FIXED_WORK_BYTES = 256 * KiB
_UNMEASURED_BYTES = 8 * MiB


@dataclass(frozen=True, slots=True)
class _Samples(Generic[Pass]):
    """A pass at the point `base`, and one with each axis doubled, or None where that could not be made."""

    guess: AxisGuess
    base: Sizes
    at_base: Pass
    doubled: Sequence[Pass | None]
    tolerance: float

    @property
    def missing_sides(self) -> int:
        return sum(seen is None and axis.is_side for axis, seen in zip(self.guess.axes, self.doubled, strict=True))

    def fit(self, size_in: Callable[[Pass], int]) -> Polynomial:
        longer = [None if seen is None else size_in(seen) for seen in self.doubled]
        return fit(size_in(self.at_base), longer, self.base, self.tolerance)

    def tensors(self, names: Iterable[str]) -> Polynomial:
        return added(self._tensor(name) for name in sorted(names) if name in self.at_base.types)

    def shape(self, name: str) -> tuple[Polynomial, ...]:
        return tuple(self.axis(name, index) for index in range(len(plain_shape(self.at_base.types[name]))))

    def axis(self, name: str, index: int) -> Polynomial:
        return self.fit(lambda seen: math.prod(plain_shape(seen.types[name])[index : index + 1]))

    def _tensor(self, name: str) -> Polynomial:
        return self.fit(lambda seen: _known_bytes(seen.types[name]))


@dataclass(frozen=True, slots=True)
class Findings:
    """The formulas, and whether every size in them follows from shapes."""

    growth: Growth
    is_derived: bool


def find_growth(
    steps: Steps, parts: Sequence[OptimisedPart], guesses: Sequence[AxisGuess], probe: RealPass | None
) -> Findings:
    """Give formulas for the parts. `probe` is the pass in which they all ran, if there was one."""
    traced = _traced_samples(steps, parts, guesses)
    guess = traced.guess if traced else guesses[0]
    is_derived = traced is not None and traced.at_base.is_complete
    ran = None
    if probe is not None:
        ran = _real_samples(steps, parts, guess, probe, may_run_more=not is_derived)
    sources: list[_Samples[TracedPass] | _Samples[RealPass]] = []
    work: list[Formula] = []
    strips: tuple[StripGrowth, ...] = ()
    if traced:
        sources.append(traced)
        traced_work, strips = _traced_work(traced, parts)
        work += traced_work
    if ran and not is_derived:
        sources.append(ran)
        work.append(Formula((ran.fit(lambda seen: seen.work_bytes),)))

    def tensors(names: Iterable[str]) -> Formula:
        return Formula(tuple(samples.tensors(names) for samples in sources))

    def scratch(index: int) -> Formula:
        if ran:
            return Formula((ran.fit(lambda seen: seen.segments[index].scratch_bytes),))
        return Formula() if steps.has_work_block else Formula((((_UNMEASURED_BYTES, ()),),))

    knows_outputs = is_derived or ran is not None
    growth = Growth(
        guess.formula_axes(),
        tuple(work),
        tuple(scratch(index) for index in range(len(parts))),
        tuple(tensors(optimised.part.alive_after) for optimised in parts),
        {name: tensors([name]) for name in sorted(parts[-1].part.model_outputs) if knows_outputs},
        strips=strips,
    )
    if knows_outputs:
        growth = replace(growth, made=tuple(tensors(optimised.part.outputs) for optimised in parts))
    if traced and is_derived:
        growth = replace(growth, output_shapes={name: traced.shape(name) for name in growth.outputs})
    if steps.has_work_block:
        growth = replace(growth, fixed_work_bytes=_FIXED_WORK_BYTES if knows_outputs else _UNMEASURED_BYTES)
    return Findings(_raised_to(probe, growth, parts) if probe else growth, is_derived)


def _known_bytes(kind: TensorType) -> int:
    return kind.nbytes if kind.is_concrete else 0


def _traced_samples(
    steps: Steps, parts: Sequence[OptimisedPart], guesses: Sequence[AxisGuess]
) -> _Samples[TracedPass] | None:
    """Find a point at which the model takes each side doubled, or else the one at which it takes most."""
    best: _Samples[TracedPass] | None = None
    for guess in guesses:
        for base in dict.fromkeys(guess.ample_sizes()):
            at_base = trace_pass(steps, parts, guess.probes_at(base))
            if at_base is None:
                continue
            longer = [trace_pass(steps, parts, guess.probes_at(doubled(base, axis))) for axis in range(len(base))]
            samples = _Samples(guess, base, at_base, longer, _SHAPE_TOLERANCE)
            if not samples.missing_sides:
                return samples
            if best is None or samples.missing_sides < best.missing_sides:
                best = samples
    return best


def _traced_work(
    samples: _Samples[TracedPass], parts: Sequence[OptimisedPart]
) -> tuple[tuple[Formula, ...], tuple[StripGrowth, ...]]:
    """Give the work of the parts that run in one piece, and the sizes of those that can run in strips."""
    scaled = [axis.is_side for axis in samples.guess.axes]
    if not any(scaled):
        scaled = [axis.is_batch for axis in samples.guess.axes]

    def size_of(part: int, index: int) -> Polynomial:
        return samples.fit(lambda seen: seen.allocations[part][index].nbytes)

    formulas, strips = [], []
    for number, allocations in enumerate(samples.at_base.allocations):
        sizes = [size_of(number, index) for index in range(len(allocations))]
        work = work_formula(allocations, sizes, samples.base, scaled)
        if parts[number].part.strips:
            strips.append(_strip_growth(samples, number, parts[number].part, work))
        else:
            formulas.append(work)
    return dominant(formulas, samples.base, scaled), tuple(strips)


def _strip_growth(samples: _Samples[TracedPass], number: int, part: Part, work: Formula) -> StripGrowth:
    assert part.strips
    divided = [name for name, axis in zip(part.inputs, part.strips.inputs, strict=True) if axis]
    length = samples.axis(part.outputs[0], part.strips.outputs.index)
    least_length = part.strips.least_units * part.strips.outputs.step
    return StripGrowth(number, work, Formula((samples.tensors(divided),)), length, least_length)


def _real_samples(
    steps: Steps, parts: Sequence[OptimisedPart], guess: AxisGuess, probe: RealPass, *, may_run_more: bool
) -> _Samples[RealPass]:
    """Run the model with each side doubled, from the probe if that leaves room, or else from half of it."""
    assert probe.probes is not None
    base = tuple(max(1, size) for size in guess.sizes_in(probe.probes))
    only_probe = _Samples(guess, base, probe, [None] * len(base), _RUN_TOLERANCE)
    if not may_run_more or not only_probe.missing_sides:
        return only_probe

    def run_at(sizes: Sizes) -> RealPass | None:
        seen = RealPass(steps, guess.probes_at(sizes), probe.most_work_bytes).finish(parts)
        return seen if seen.has_run else None

    def around(point: Sizes, at_point: RealPass) -> _Samples[RealPass]:
        longer = [run_at(doubled(point, index)) if axis.is_side else None for index, axis in enumerate(guess.axes)]
        return _Samples(guess, point, at_point, longer, _RUN_TOLERANCE)

    taken = probe.work_bytes + max(segment.scratch_bytes for segment in probe.segments)
    samples = around(base, probe) if 3 * taken <= probe.most_work_bytes else only_probe
    if samples.missing_sides:
        half = tuple(max(1, size // 2) if axis.is_side else size for axis, size in zip(guess.axes, base, strict=True))
        at_half = run_at(half)
        if at_half is not None:
            return min(samples, around(half, at_half), key=lambda found: found.missing_sides)
    return samples


def _raised_to(probe: RealPass, growth: Growth, parts: Sequence[OptimisedPart]) -> Growth:
    """Raise any formula that gives less for the probe than its real run took."""
    expected = growth.sizes_for(probe.types)
    growing_work = expected.work_bytes - growth.fixed_work_bytes
    missing_work = max(0, probe.work_bytes - expected.work_bytes)
    if growing_work >= _TELLING_WORK_BYTES:
        growth = replace(growth, work_factor=1 + missing_work / growing_work)
    else:
        growth = replace(growth, fixed_work_bytes=growth.fixed_work_bytes + missing_work)
    carry = [
        _at_least(formula, nbytes, _total_bytes(probe.types, optimised.part.alive_after))
        for formula, nbytes, optimised in zip(growth.carry, expected.carry_bytes, parts, strict=True)
    ]
    outputs = {
        name: _at_least(formula, expected.output_bytes[name], probe.types[name].nbytes)
        for name, formula in growth.outputs.items()
    }
    return replace(growth, carry=tuple(carry), outputs=outputs)


def _total_bytes(types: Mapping[str, TensorType], names: Iterable[str]) -> int:
    return sum(types[name].nbytes for name in names if name in types)


def _at_least(formula: Formula, expected: int, seen: int) -> Formula:
    if seen <= expected:
        return formula
    return Formula(tuple((*polynomial, (seen - expected, ())) for polynomial in formula.polynomials))
