"""One pass through a model's parts, on inputs of one size: either run for real, or traced from shapes alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tightrope.runtime.backends.measuring import example_inputs
from tightrope.runtime.backends.steps import (
    Allocation,
    Known,
    Measurement,
    OptimisedPart,
    Part,
    ProbeFeed,
    Steps,
    type_of_known,
)
from tightrope.runtime.preparing.formulas import block_for
from tightrope.schemas.facts import Probe, Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array

_MOST_CONSTANT_NUMBERS = 16  # A tensor with no more may hold a shape, so a trace is given its values.


def known_inputs(probes: Mapping[str, Probe]) -> dict[str, Known]:
    """Give what holds for every input like these: their types, and the values of those that are constant."""
    constants = example_inputs({name: probe for name, probe in probes.items() if probe.value is not None})
    return {name: constants.get(name, probe.type) for name, probe in probes.items()}


@dataclass(slots=True)
class TracedPass:
    """What a run would allocate in each part, and the type of each tensor that enters or leaves one."""

    allocations: list[Sequence[Allocation]]
    types: dict[str, TensorType]
    is_complete: bool


def trace_pass(steps: Steps, parts: Sequence[OptimisedPart], probes: Mapping[str, Probe]) -> TracedPass | None:
    """Trace all the parts, or give None if one of them refuses its inputs or cannot be traced."""
    known = known_inputs(probes)
    allocations, is_complete = [], True
    for optimised in parts:
        trace = steps.trace(optimised, [known[name] for name in optimised.part.inputs])
        if trace is None:
            return None
        known.update(zip(optimised.part.outputs, trace.outputs, strict=True))
        allocations.append(trace.allocations)
        is_complete = is_complete and trace.is_complete
    return TracedPass(allocations, {name: type_of_known(tensor) for name, tensor in known.items()}, is_complete)


@dataclass(slots=True)
class RealPass:
    """Made-up inputs on their way through the parts, until one of those refuses them or does not fit."""

    steps: Steps
    probes: Mapping[str, Probe] | None  # None makes a pass that only opens the parts.
    most_work_bytes: int = 0
    work_bytes: int = 0
    seconds: float = 0.0
    refusal: str = ""
    segments: list[Segment] = field(default_factory=list)
    types: dict[str, TensorType] = field(default_factory=dict)  # Of each tensor that entered or left a part.
    _tensors: dict[str, Array] | None = None

    def __post_init__(self) -> None:
        if self.probes is not None:
            self._tensors = example_inputs(self.probes)
            self.types = {name: type_of_known(array) for name, array in self._tensors.items()}

    @property
    def has_run(self) -> bool:
        """Say whether every part so far has run."""
        return self._tensors is not None

    def arrays_for(self, part: Part) -> list[Array] | None:
        """Give the part's inputs, or None if the pass has stopped."""
        return None if self._tensors is None else [self._tensors[name] for name in part.inputs]

    def stop(self) -> None:
        """Let go of the tensors. Later parts are only opened."""
        self._tensors = None

    def measure(self, optimised: OptimisedPart) -> Measurement:
        """Measure the next part, and keep its outputs for those after it."""
        part = optimised.part
        measured = self.steps.measure(optimised, self._feed(optimised))
        self.segments.append(measured.segment)
        if self._tensors is None or measured.outputs is None:
            self.refusal = self.refusal or measured.refusal
            self.stop()
            return measured
        made = dict(zip(part.outputs, measured.outputs, strict=True))
        self.types |= {name: type_of_known(array) for name, array in made.items()}
        self._tensors = {name: array for name, array in (self._tensors | made).items() if name in part.alive_after}
        if not part.strips:  # Such a part is probed in one piece, but makes do with less.
            self.work_bytes = max(self.work_bytes, measured.work_bytes)
        self.seconds += measured.seconds
        return measured

    def finish(self, parts: Sequence[OptimisedPart]) -> RealPass:
        """Measure the parts that are left, for as long as they run."""
        for optimised in parts[len(self.segments) :]:
            if self.has_run:
                self.measure(optimised)
        if self._tensors is not None:
            self._tensors = {}
        return self

    def _feed(self, optimised: OptimisedPart) -> ProbeFeed | None:
        arrays = self.arrays_for(optimised.part)
        if arrays is None:
            return None
        trace = self.steps.trace(optimised, [_as_known(array) for array in arrays])
        expected = block_for(trace.allocations) if trace else 0
        return ProbeFeed(arrays, max(self.work_bytes, expected), self.most_work_bytes)


def _as_known(array: Array) -> Known:
    is_small = array.size <= _MOST_CONSTANT_NUMBERS and not array.dtype.hasobject
    return array if is_small else type_of_known(array)
