"""Running a model on made-up inputs, to measure it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.system.memory import resident_bytes, status_bytes
from tightrope.schemas.dtypes import STRING
from tightrope.schemas.facts import ModelFacts, Probe, Segment
from tightrope.schemas.types import TensorType, plain_shape
from tightrope.schemas.values import Array, dtype_name, size_of


class NoBudgetCaller:
    """A caller with no budget to keep and nothing to cancel."""

    def allow(self, nbytes: int) -> None:
        pass

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        return [each.copy() for each in arrays]

    def on_cancel(self, stop: Callable[[], None]) -> None:
        pass


def example_inputs(probes: Mapping[str, Probe]) -> dict[str, Array]:
    """Floats vary, so that comparing outputs means something. Integers are 1, a fair index, size or mask."""

    def example(probe: Probe) -> Array:
        shape = plain_shape(probe.type)
        if probe.type.dtype == STRING:
            return np.full(shape, "1", object)  # It also passes where text is cast to a number.
        dtype = np.dtype(probe.type.dtype)
        if probe.value is not None:
            return np.array(probe.value, dtype).reshape(shape)
        return np.resize((np.arange(251) / 251).astype(dtype), shape) if dtype.kind == "f" else np.ones(shape, dtype)

    return {name: example(probe) for name, probe in probes.items()}


def guess_note(cause: object) -> str:
    return f"its work memory is a guess, since it did not run on made-up inputs ({cause})"


class ProbeRun:
    """Made-up inputs on their way through a model's segments, until one of those refuses them."""

    def __init__(self, probes: Mapping[str, Probe]) -> None:
        self._values = example_inputs(probes)
        self.probe_bytes = self.carry_bytes
        self.seconds = 0.0
        self.failure: tuple[str, ...] = ()  # A note for the plan, once it has stopped.

    def feed(self, names: Sequence[str]) -> list[Array] | None:
        return None if self.failure else [self._values[name] for name in names]

    def advance(self, made: Iterable[tuple[str, Array]], alive: Collection[str], seconds: float) -> None:
        self._values = {name: value for name, value in (self._values | dict(made)).items() if name in alive}
        self.seconds += seconds

    def stop(self, cause: object) -> None:
        self._values, self.failure = {}, (guess_note(cause),)

    @property
    def carry_bytes(self) -> int:
        return sum(map(size_of, self._values.values()))

    def facts(self, segments: Iterable[Segment], notes: Iterable[str], **rest: Any) -> ModelFacts:
        return ModelFacts(
            tuple(segments),
            probe_bytes=self.probe_bytes,
            outputs={name: TensorType(dtype_name(value), value.shape) for name, value in self._values.items()},
            seconds=self.seconds,
            notes=tuple(dict.fromkeys(filter(None, (*notes, *self.failure)))),
            **rest,
        )


@contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """After the block, gives how far resident memory rose in it. Only for the child: it resets the process's peak."""
    with suppress(OSError):  # Without the reset the figure is too high, which is the safe side.
        Path("/proc/self/clear_refs").write_text("5")
    before = peak = resident_bytes()
    yield lambda: max(0, peak - before)
    peak = status_bytes("VmHWM")
