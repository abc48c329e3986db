"""How close a model's outputs are to the original's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tightrope.runtime.preparing.precision.spool import Tensors
from tightrope.schemas.values import Array

_CLOSE_ERROR, _CLOSE_TOP = 0.15, 0.9
_CLOSE_ERROR_OF_SCORES = 0.4  # Most of it is in classes that are nowhere near the best.
_BROKEN_ERROR, _BROKEN_TOP = 0.5, 0.7
_FLUKES = 1  # Among a few samples, one near tie must not decide.
_MOST_ERROR = 9.99


@dataclass(frozen=True, slots=True)
class Agreement:
    """The result of comparing a model's outputs with the original's, over some samples."""

    samples: int
    error: float  # For the worst output: the differences' root mean square, over the values' standard deviation.
    same_top: int | None  # For a classifier: the samples whose best class is unchanged.

    def _within(self, error: float, top: float) -> bool:
        keeps_best_class = self.same_top is None or self.same_top >= top * self.samples - _FLUKES
        return self.error <= error and keeps_best_class

    @property
    def is_close(self) -> bool:
        """It is near enough to the original for `fastest` to choose it unasked."""
        return self._within(_CLOSE_ERROR if self.same_top is None else _CLOSE_ERROR_OF_SCORES, _CLOSE_TOP)

    @property
    def is_broken(self) -> bool:
        """It is so far from the original that it is refused even when it is asked for."""
        return not self._within(_BROKEN_ERROR, _BROKEN_TOP)

    def __str__(self) -> str:
        top = "" if self.same_top is None else f", same best class on {self.same_top} of {self.samples}"
        return f"outputs differ by {self.error:.1%}{top}"


@dataclass(slots=True)
class _Sums:
    """Running sums over one output's values, from which its error follows."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    differences: float = 0.0

    def add(self, original: Array, other: Array) -> None:
        if other.shape != original.shape:
            other = np.zeros_like(original)
        if original.dtype.hasobject:  # Strings either match or do not.
            original, other = np.ones(original.shape), np.asarray(original == other, np.float64)
        is_number = np.isfinite(original)  # Masks hold infinities.
        original, other = original[is_number].astype(np.float64), other[is_number].astype(np.float64)
        self.count += original.size
        self.total += float(original.sum())
        self.squares += float(np.square(original).sum())
        with np.errstate(all="ignore"):
            self.differences += float(np.square(other - original).sum())

    @property
    def error(self) -> float:
        if not self.differences:
            return 0.0
        # Values that hardly vary, such as a single score, are judged against their size.
        spread = max(self.squares - self.total**2 / self.count, self.squares / 100)
        ratio = math.sqrt(self.differences / spread) if spread else math.inf
        return ratio if ratio < _MOST_ERROR else _MOST_ERROR


def compare(pairs: Iterable[tuple[Tensors, Tensors]], scores: str | None) -> Agreement:
    """Compare outputs, the original's first in each pair. `scores` names the output that ranks classes, if any."""
    sums: dict[str, _Sums] = defaultdict(_Sums)
    count = same = 0
    for original, other in pairs:
        count += 1
        for name, value in original.items():
            sums[name].add(value, other[name])
        if scores and _best(original[scores]) == _best(other[scores]):
            same += 1
    return Agreement(count, max(output.error for output in sums.values()), same if scores else None)


def _best(scores: Array) -> int | None:
    return int(scores.argmax()) if scores.size else None
