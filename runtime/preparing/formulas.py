"""Fits formulas to sizes that were seen at a few points, and works out the work block that a trace needs.

A tensor's size is nearly always a product of powers of the free axes. So it is enough to see it at one point, and
again with each axis doubled: doubling shows a power of one as a factor of two, and attention's square as four.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tightrope.runtime.backends.steps import Allocation
from tightrope.schemas.growth import Formula, Term, value_of

Polynomial = tuple[Term, ...]

_GRAIN = 256  # The work block hands out multiples of this.
_MARGIN = 1 + 1 / 32  # For the small buffers of kernels, which no trace lists.
_SCALES = [2 ** (step / 2) for step in range(-24, 7)]


def fit(at_base: int, doubled: Sequence[int | None], base: Sequence[int], tolerance: float) -> Polynomial:
    """Fit a size that is `at_base` at the point `base`, and `doubled[i]` when only axis i is twice as long.

    A size that was not seen doubled is taken to double. Growth within `tolerance` of a whole power is that power.
    Other growth is a mixture of the powers on either side, such as a fixed part and a growing one.
    """
    if not at_base:
        return ()
    powers, shares = [], {}
    for axis, size in enumerate(doubled):
        ratio = 2.0 if size is None else max(1.0, size / at_base)
        power = int(math.log2(ratio))
        share = ratio / 2**power - 1  # How much of the size grows with the next power.
        powers.append(power + 1 if share > 1 - tolerance else power)
        if tolerance <= share <= 1 - tolerance:
            shares[axis] = share

    def term(share: float, raised: Iterable[int]) -> Term:
        own = list(powers)
        for axis in raised:
            own[axis] += 1
        return share * at_base / math.prod(map(pow, base, own)), tuple(own)

    if sum(shares.values()) <= 1 + tolerance:  # Each axis has a part of its own, as when tensors are concatenated.
        growing = [term(share, [axis]) for axis, share in shares.items()]
        rest = 1 - sum(shares.values())
    else:  # One part grows with all of them, as with an area.
        growing = [term(max(shares.values()), shares)]
        rest = 1 - max(shares.values())
    return (*growing, term(rest, [])) if rest > 0 else tuple(growing)


def added(polynomials: Iterable[Polynomial]) -> Polynomial:
    """Give the sum of the polynomials."""
    total: dict[tuple[int, ...], float] = defaultdict(float)
    for nbytes, powers in itertools.chain.from_iterable(polynomials):
        total[powers] += nbytes
    return tuple((nbytes, powers) for powers, nbytes in sorted(total.items()))


def block_for(allocations: Sequence[Allocation]) -> int:
    """Give the size of a work block in which these allocations fit, holes included."""
    return math.ceil(_MARGIN * _highest_address(allocations, [allocation.nbytes for allocation in allocations]))


def _highest_address(allocations: Sequence[Allocation], sizes: Sequence[float]) -> int:
    """Play the allocations as the engine's allocator would: each takes the smallest hole that it fits."""
    held: list[tuple[int, int, int]] = []  # The start, end and last step of each, by address.
    highest = 0
    for allocation, size in zip(allocations, sizes, strict=True):
        nbytes = _GRAIN * math.ceil(size / _GRAIN)
        if not nbytes:
            continue
        held = [stretch for stretch in held if stretch[2] >= allocation.first_step]
        holes, end = [], 0
        for next_start, next_end, _ in held:
            if next_start - end >= nbytes:
                holes.append((next_start - end, end))
            end = next_end
        start = min(holes)[1] if holes else end
        held.append((start, start + nbytes, allocation.last_step))
        held.sort()
        highest = max(highest, start + nbytes)
    return highest


def work_formula(
    allocations: Sequence[Allocation], sizes: Sequence[Polynomial], base: Sequence[int], scaled: Sequence[bool]
) -> Formula:
    """Give the work block of one segment, from a polynomial for each of its allocations.

    It keeps what is alive at those steps that are the fullest for some input. Holes are found by playing the
    allocations at a range of sizes, which differ from `base` in the axes that `scaled` marks.
    """
    if not allocations:
        return Formula()
    first_steps = np.array([allocation.first_step for allocation in allocations])
    last_steps = np.array([allocation.last_step for allocation in allocations])
    distinct = set(sizes)

    def sizes_at(point: Sequence[float]) -> list[float]:
        values = {polynomial: value_of(polynomial, point) for polynomial in distinct}
        return [values[polynomial] for polynomial in sizes]

    def fullest_step(nbytes: Sequence[float]) -> tuple[int, float]:
        steps = last_steps.max() + 2
        alive = np.cumsum(np.bincount(first_steps, nbytes, steps) - np.bincount(last_steps + 1, nbytes, steps))
        return int(alive.argmax()), float(alive.max())

    packing = []
    for point in _points_along(base, scaled):
        nbytes = sizes_at(point)
        _, alive_bytes = fullest_step(nbytes)
        if alive_bytes:
            packing.append(
                (round(alive_bytes), round(_MARGIN * _highest_address(allocations, nbytes) / alive_bytes, 2))
            )
    polynomials = set()
    for step in {fullest_step(sizes_at(point))[0] for point in _points_around(base, scaled)}:
        alive = np.flatnonzero((first_steps <= step) & (step <= last_steps)).tolist()
        polynomials.add(added(sizes[index] for index in alive))
    # A tiny tensor is rounded up to many times its size, which the fixed part of the work covers.
    worthwhile = [entry for entry in packing if entry[0] >= 256 * _GRAIN] or [(0, _MARGIN)]
    return Formula(tuple(sorted(polynomials)), tuple(sorted(set(worthwhile))))


def dominant(formulas: Sequence[Formula], base: Sequence[int], scaled: Sequence[bool]) -> tuple[Formula, ...]:
    """Leave out the formulas that are nowhere near the greatest, since every new shape of input evaluates them all."""
    distinct = list(dict.fromkeys(formulas))
    kept: dict[Formula, None] = {}
    for point in _points_around(base, scaled):
        values = [formula.at(point) for formula in distinct]
        kept |= {formula: None for formula, value in zip(distinct, values, strict=True) if value > 0.9 * max(values)}
    return tuple(kept)


def _points_along(base: Sequence[int], scaled: Sequence[bool]) -> list[list[float]]:
    scales = _SCALES if any(scaled) else [1.0]
    return [
        [size * scale if is_scaled else size for size, is_scaled in zip(base, scaled, strict=True)] for scale in scales
    ]


def _points_around(base: Sequence[int], scaled: Sequence[bool]) -> list[list[float]]:
    points = _points_along(base, scaled)
    for axis, scale in itertools.product(range(len(base)), (1 / 64, 1 / 8, 8, 64)):
        points.append([size * scale if index == axis else size for index, size in enumerate(base)])
    return points
