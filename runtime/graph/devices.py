"""What is asked for and what is on offer, when models are given their devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tightrope.runtime.graph.steps import Placement
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.facts import ModelFacts
from tightrope.schemas.spec import DeviceSpec


@dataclass(frozen=True, slots=True)
class ModelDefaults:
    """The settings for every model of a pipeline that does not state its own."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    devices: Mapping[str, DeviceSpec] = field(default_factory=dict)
    folder: Path = Path()  # The paths in `devices` start from here.

    @property
    def cpu(self) -> DeviceSpec:
        return self.devices.get("cpu", DeviceSpec())

    @property
    def stated_threads(self) -> int | None:
        return self.threads or self.cpu.threads or len(set(self.cpu.cores or ())) or None


@dataclass(frozen=True, slots=True)
class Candidate:
    """One device that a model might run on, and what is known about running it there."""

    device: str
    placement: Placement | None  # It is None if the model cannot be set up there.
    problem: TightropeError | None = None  # Why it could not be set up or measured.
    is_present: bool = False  # The engine listed the device, so `auto` considers it.
    is_software: bool = False  # It computes on the CPU, so `auto` never picks it.
    capacity: int | None = None  # The device's stated budget, or else its memory.
    facts: ModelFacts | None = None  # Measured only where `auto` has a choice.
    input_bytes: tuple[int, ...] = ()  # The size of each input that it was measured with.
