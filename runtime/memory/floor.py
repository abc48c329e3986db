"""The floor: the resident memory that is taken before any model is loaded, by the interpreter, libraries and labels.

It is measured, since no estimate knows what a library will take. Where the budget covers the whole process, the floor
is all that the pool does not explain. In a host program, only the growth while a pipeline loads can be told from the
host's own memory, so the floor is the sum of those.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence

from tightrope.runtime.system.memory import resident_bytes
from tightrope.schemas.units import MiB

_HEADROOM_BYTES = 4 * MiB  # For what the interpreter and libraries gather as they run.


def take_reading() -> int:
    """Give a reading from which a new runtime can count its growth."""
    return resident_bytes()


class Floor:
    """Keeps the floor from readings of the *unexplained* memory: what is resident, less what the pool accounts for."""

    def __init__(self, *, is_whole_process: bool, set_aside: int) -> None:
        self._is_whole_process = is_whole_process
        self._set_aside = set_aside
        self._measured = 0
        self._growth_by_pipeline: dict[Hashable, int] = {}  # The parts of `_measured` that go when a pipeline closes.
        self._last_reading = 0
        self._measured_before_load = 0
        self._modules_before_load = 0

    @property
    def nbytes(self) -> int:
        return self._measured + self._set_aside + _HEADROOM_BYTES

    @property
    def baseline(self) -> int:
        """This much resident memory belongs to the host program, as of the last reading."""
        return 0 if self._is_whole_process else self._last_reading - self._measured - self._set_aside

    def before_loading(self, unexplained: int) -> None:
        """Start to count growth as ours. What changed since the last reading was the host program's doing."""
        self._last_reading = unexplained
        self._measured_before_load = self._measured
        self._modules_before_load = len(sys.modules)

    def measured_with(self, unexplained: int) -> int:
        """Give the floor, without its allowances, that this reading would make."""
        if self._is_whole_process:
            return unexplained
        return max(self._measured_before_load, self._measured + unexplained - self._last_reading)

    def while_loading(self, unexplained: int) -> None:
        self._measured = self.measured_with(unexplained)
        self._last_reading = unexplained

    def after_loading(self, pipelines: Sequence[Hashable]) -> None:
        """Say whose the growth was. It stays for good if modules were imported, since those are never unloaded."""
        growth = self._measured - self._measured_before_load
        if self._is_whole_process or len(sys.modules) > self._modules_before_load:
            return
        if not pipelines:
            self._measured -= growth
        for pipeline in pipelines:
            self._growth_by_pipeline[pipeline] = growth // len(pipelines)

    def after_closing(self, pipeline: Hashable, unexplained: int) -> None:
        self._measured -= self._growth_by_pipeline.pop(pipeline, 0)
        self._last_reading = unexplained
        if self._is_whole_process:
            self._measured = min(self._measured, unexplained)
