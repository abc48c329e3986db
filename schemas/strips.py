"""How a segment is run a strip at a time.

A strip is the segment's tensors with the same number of *units* left out at the start, and at the end, of one axis.
A unit is a whole number of entries in every tensor, so strides fall in a strip where they fall in the whole.
"""

from __future__ import annotations

from dataclasses import dataclass

from tightrope.schemas.units import MiB

LEAST_WORK_BYTES = 6 * MiB  # Smaller strips would save little memory, and cost more calls.


@dataclass(frozen=True, slots=True)
class StripAxis:
    """The axis along which a tensor is divided, and how many of its entries make one unit."""

    index: int
    step: int


@dataclass(frozen=True, slots=True)
class Strips:
    """Says how to divide a segment's inputs, and how to put its outputs together again."""

    inputs: tuple[StripAxis | None, ...]  # None is for an input that every strip takes whole.
    outputs: StripAxis
    margin: int  # Where a strip was cut, this many entries of its outputs saw padding in place of their neighbours.
    overlap: int  # The units that neighbouring strips have in common, at most.

    @property
    def least_units(self) -> int:
        """The shortest strip that is worth running: it computes half as much again as it keeps."""
        return max(1, 3 * self.overlap)
