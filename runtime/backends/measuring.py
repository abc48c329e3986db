"""What engines use to measure a model on made-up inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tightrope.schemas.dtypes import STRING
from tightrope.schemas.facts import Probe
from tightrope.schemas.types import plain_shape
from tightrope.schemas.values import Array

_MOST_SETTINGS = 4  # A float input with no more numbers than this is taken for settings, such as a speed or a scale.


class NoBudgetCaller:
    """A caller with no budget to keep and nothing to cancel."""

    def allow(self, nbytes: int) -> None:
        pass

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        return [array.copy() for array in arrays]

    def on_cancel(self, stop: Callable[[], None]) -> None:
        pass

    def urgency(self) -> tuple[int, int]:
        return 0, 0


def example_inputs(probes: Mapping[str, Probe]) -> dict[str, Array]:
    """Make an array for each probe. Floats vary, so that outputs can be compared. Integers are 1, a fair index."""
    return {name: _example(probe) for name, probe in probes.items()}


def _example(probe: Probe) -> Array:
    shape = plain_shape(probe.type)
    if probe.type.dtype == STRING:
        return np.full(shape, "1", object)  # It also passes where text is cast to a number.
    dtype = np.dtype(probe.type.dtype)
    if probe.value is not None:
        return np.array(probe.value, dtype).reshape(shape)
    if dtype.kind != "f" or (len(shape) <= 1 and sum(shape) <= _MOST_SETTINGS):
        return np.ones(shape, dtype)
    return np.resize((np.arange(251) / 251).astype(dtype), shape)


def guess_note(cause: object) -> str:
    """Give the plan's note for a model that refused its made-up inputs."""
    return f"its work memory is a guess, since it did not run on made-up inputs ({cause})"
