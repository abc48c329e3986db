"""Finds a model's free axes, and the sizes at which to try it.

A model does not say which of its axes depend on each other, nor how short an input its kernels accept. So this module
only lists guesses, the likeliest first, and the driver keeps the first that the model takes.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tightrope.schemas.facts import Probe
from tightrope.schemas.growth import InputAxis
from tightrope.schemas.types import plain_shape

Position = tuple[str, int]  # An input's name, and the index of one of its axes.
DeclaredShape = Sequence[int | str | None]  # Each axis has a size, a name or neither.
Sizes = tuple[int, ...]  # One for each free axis.

_SHORTEST_SIDE = 16  # An axis that is planned shorter than this is taken for channels or the like, and is left alone.
_MOST_AXES = 5  # Each costs a pass through the model.
# By the number of sides that one input has: 1 for sound or text, 2 for a picture, 3 for a volume.
_LONGER_SIDES = {1: (256, 1024, 4096, 16384, 65536), 2: (128, 224, 256, 384, 512, 1024), 3: (96, 128)}
_AMPLE_SIDES = {1: (131072, 4096, 256), 2: (1024, 256), 3: (128,)}
_LARGE_SIDES = {1: (131072, 2048, 512), 2: (768, 512), 3: (128,)}
_LEAST_AMPLE_SIDE = {1: 8192, 2: 224, 3: 96}
_LENGTH_NAME = re.compile(r"len(gth)?s?($|[^a-z])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class FreeAxis:
    """Axes of the inputs that are taken to be equal."""

    positions: tuple[Position, ...]
    planned: int
    is_batch: bool

    @property
    def is_side(self) -> bool:
        """Say whether it is a length, a height or a width."""
        return not self.is_batch and self.planned >= _SHORTEST_SIDE


@dataclass(frozen=True, slots=True)
class AxisGuess:
    """One guess at how the free axes depend on each other."""

    planned: Mapping[str, Probe]
    axes: tuple[FreeAxis, ...]
    total: FreeAxis | None = None  # It is the sum of the other axes that are no batch, as a decoder's mask is.

    @property
    def planned_sizes(self) -> Sizes:
        return tuple(axis.planned for axis in self.axes)

    def formula_axes(self) -> tuple[InputAxis, ...]:
        """Say where a formula reads the size of each free axis."""
        return tuple(InputAxis(*axis.positions[0], axis.planned) for axis in self.axes)

    def sizes_in(self, probes: Mapping[str, Probe]) -> Sizes:
        """Give the sizes that the free axes have in `probes`."""
        types = {name: probe.type for name, probe in probes.items()}
        return tuple(axis.size_in(types) for axis in self.formula_axes())

    def probes_at(self, sizes: Sizes) -> dict[str, Probe]:
        """Give inputs whose free axes have these sizes, and whose lengths say so."""
        chosen = list(zip(self.axes, sizes, strict=True))
        if self.total:
            chosen.append((self.total, sum(size for axis, size in chosen if not axis.is_batch)))
        shapes = {name: list(plain_shape(probe.type)) for name, probe in self.planned.items()}
        for axis, size in chosen:
            for name, index in axis.positions:
                shapes[name][index] = size
        probes = {
            name: replace(probe, type=replace(probe.type, shape=tuple(shapes[name])))
            for name, probe in self.planned.items()
        }
        sides = [size for axis, size in chosen if axis.is_side]
        return _with_lengths(probes, min(sides)) if sides else probes

    def smaller_sizes(self) -> Iterator[Sizes]:
        """Give the planned sizes, and then ever smaller ones. Powers of two suit the strides of most models."""
        previous = self.planned_sizes
        yield previous
        for power in reversed(range(max(previous, default=0).bit_length())):
            sizes = tuple(_shrunk(axis, 2**power) for axis in self.axes)
            if sizes != previous:
                yield sizes
            previous = sizes

    def longer_sizes(self) -> Iterator[Sizes]:
        """Give ever longer sizes, for a model whose kernels refuse the planned ones."""
        for side in _LONGER_SIDES.get(self._side_count(), ()):
            yield tuple(side if axis.is_side else _shrunk(axis, 1) for axis in self.axes)

    def ample_sizes(self) -> Iterator[Sizes]:
        """Give sizes so large that kernels and padding hardly matter, for reading off how tensors grow."""
        count = self._side_count()
        planned = tuple(max(1, size) for size in self.planned_sizes)
        is_ample = all(axis.planned >= _LEAST_AMPLE_SIDE[count] for axis in self.axes if axis.is_side)
        if is_ample:
            yield planned
        for side in _AMPLE_SIDES.get(count, ()):
            yield tuple(side if axis.is_side else max(1, axis.planned) for axis in self.axes)
        if not is_ample:
            yield planned

    def large_sizes(self) -> Iterator[Sizes]:
        """Give the sizes of large but everyday inputs, for seeing which tensors decide the peak, and then others."""
        for side in _LARGE_SIDES.get(self._side_count(), ()):
            yield tuple(max(axis.planned, side if axis.is_side else 1) for axis in self.axes)
        yield from self.ample_sizes()

    def _side_count(self) -> int:
        sides = Counter(name for axis in self.axes if axis.is_side for name, _ in axis.positions)
        return min(max(sides.values(), default=0), max(_AMPLE_SIDES))


def doubled(sizes: Sizes, axis: int) -> Sizes:
    """Give the sizes with one axis twice as long."""
    return (*sizes[:axis], 2 * sizes[axis], *sizes[axis + 1 :])


def _shrunk(axis: FreeAxis, most: int) -> int:
    if axis.is_batch:
        return min(axis.planned, most)
    return min(axis.planned, max(most, _SHORTEST_SIDE // 2)) if axis.is_side else axis.planned


def _with_lengths(probes: Mapping[str, Probe], length: int) -> dict[str, Probe]:
    """Fill in inputs such as `input_lengths`, which tell a model how much of another input to read."""
    filled = dict(probes)
    for name, probe in probes.items():
        shape = plain_shape(probe.type)
        is_integer = probe.type.dtype in ("int32", "int64")
        if probe.value is None and is_integer and math.prod(shape[1:]) == 1 and _LENGTH_NAME.search(name):
            filled[name] = replace(probe, value=[length] * math.prod(shape))
    return filled


def axis_guesses(planned: Mapping[str, Probe], declared: Mapping[str, DeclaredShape | None]) -> list[AxisGuess]:
    """Guess how the axes depend on each other. An input whose declared shape is None has only free axes."""
    named = _axes_by_name(planned, declared)
    guesses = []
    if len(named) <= _MOST_AXES:
        guesses.append(AxisGuess(planned, tuple(named.values())))
        lengths = {name: axis for name, axis in named.items() if not axis.is_batch}
        for name, total in lengths.items():
            if len(lengths) == 3 and total.is_side:
                guess = AxisGuess(planned, tuple(axis for axis in named.values() if axis is not total), total)
                is_named_so = "+" in str(name) or "total" in str(name)
                guesses.insert(0 if is_named_so else len(guesses), guess)
    merged = AxisGuess(planned, _merged(list(named.values())))
    if len(merged.axes) < len(named) or not guesses:
        guesses.append(merged)
    return guesses


def _axes_by_name(planned: Mapping[str, Probe], declared: Mapping[str, DeclaredShape | None]) -> dict[object, FreeAxis]:
    """Axes of different inputs are equal if they have one name, or none and the same place in the same shape."""
    groups: dict[tuple[object, int, int, bool], list[Position]] = defaultdict(list)
    for name, probe in planned.items():
        shape = plain_shape(probe.type)
        labels = declared.get(name)
        if labels is None or len(labels) != len(shape):
            labels = [None] * len(shape)
        for index, label in enumerate(labels):
            if isinstance(label, int) or index in probe.fixed_axes or probe.value is not None:
                continue
            # Exporters often give a height and a width one name, though they may differ.
            repeats = list(labels[:index]).count(label) if label else 0
            is_batch = index == 0 and (len(shape) > 1 or shape[0] < _SHORTEST_SIDE)
            groups[label or (tuple(labels), index), repeats, shape[index], is_batch].append((name, index))
    return {key: FreeAxis(tuple(positions), key[2], key[3]) for key, positions in groups.items()}


def _merged(axes: Sequence[FreeAxis]) -> tuple[FreeAxis, ...]:
    """Take all batches to be equal, and all sides, and leave the other axes as they were planned."""
    merged = []
    for group in ([axis for axis in axes if axis.is_batch], [axis for axis in axes if axis.is_side]):
        if group:
            merged.append(replace(group[0], positions=tuple(place for axis in group for place in axis.positions)))
    return tuple(merged)
