"""What is asked of an engine, and what it measured. Plain dataclasses, since the prepare child imports no pydantic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightrope.schemas.growth import Growth
from tightrope.schemas.growth import RunSizes as RunSizes
from tightrope.schemas.signature import Signature
from tightrope.schemas.strips import Strips
from tightrope.schemas.types import TensorType

HOST = "host"
ONNX_TEXT = ".onnxtxt"  # The suffix of a model in ONNX's text syntax.


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A model on disk, or as `data` when it must stay off the disk."""

    label: str  # As the user wrote it, for messages.
    path: Path | None = None
    weights_folder: Path | None = None  # What the locations of its external weights start from.
    data: bytes | None = field(default=None, repr=False)
    entry: str | None = None


@dataclass(frozen=True, slots=True)
class Inspection:
    """What an engine reads from a model's file without reading its weights."""

    signature: Signature
    weight_files: Mapping[str, int] = field(default_factory=dict)  # Other files it needs, and their least sizes.


@dataclass(frozen=True, slots=True)
class Source:
    """A model that has been found and inspected."""

    file: ModelFile
    engine: str
    signature: Signature
    weight_files: tuple[Path, ...] = ()
    digest: str = ""  # Of its files' contents. It is empty if the model was only inspected, and not loaded.


@dataclass(frozen=True, slots=True)
class Settings:
    """How one model is to be run."""

    engine: str
    device: str = "cpu"
    precision: str = "original"
    optimize: str = "all"
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int | str | tuple[int, ...], ...]] = field(default_factory=dict)
    cores: tuple[int, ...] | None = None
    batch: int | None = None  # Only for a device, which may build its kernels for a range of sizes.


@dataclass(frozen=True, slots=True)
class Probe:
    """An input to measure with. `value` is given where the pipeline holds it constant."""

    type: TensorType
    value: Any = None
    fixed_axes: tuple[int, ...] = ()  # Those that the pipeline never varies, though the model may allow it.


@dataclass(frozen=True, slots=True)
class Job:
    """Prepare `file` in segments of about `segment_bytes`, or whole when that is None."""

    file: ModelFile
    settings: Settings
    probes: Mapping[str, Probe]
    segment_bytes: int | None
    strips_for: tuple[str, ...] | None = None  # If given, only these outputs are computed, and large tensors in strips.


@dataclass(frozen=True, slots=True)
class Segment:
    """A piece of a model that is loaded and unloaded as one. Sizes that vary with the input are for the probe."""

    key: str  # Equal keys are the same computation on the same weights, whichever model they come from.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weight_bytes: int  # Comes with `load` and goes with `unload`.
    fixed_bytes: int = 0  # Host memory that stays from the first load until `close`.
    open_bytes: int = 0  # Host memory needed besides, for a moment, while it opens.
    scratch_bytes: int = 0  # Taken during a run, outside the engine's shared work block.
    carry_bytes: int = 0  # The tensors alive after it: those for later segments, and the model's outputs so far.
    mapped: bool = False  # Its weights are pages of a file, so one more session of it costs little.
    cached: bool = True  # It has files in the cache, under its key.
    recipe: Mapping[str, Any] = field(default_factory=dict, hash=False)  # The engine's own notes on opening it.
    strips: Strips | None = None  # Given if it can run a strip at a time.


@dataclass(frozen=True, slots=True)
class Scaling:
    """How much two cores get done, where one core gets 1."""

    two_threads: float  # Sharing one run.
    two_lanes: float  # Each with a run of its own.


@dataclass(frozen=True, slots=True)
class Timing:
    """How a model's speed depends on the way it is run. Each field is None where it could not be timed."""

    scaling: Scaling | None = None
    best_batch: int | None = None  # Larger batches were no faster.


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What a prepared model takes. Its sizes are for the job's probes, and `sizes_for` gives those for other inputs."""

    segments: tuple[Segment, ...]
    work_bytes: int  # The shared work block that one run on the probe needs.
    probe_bytes: int  # The size of the probe's inputs.
    outputs: Mapping[str, TensorType]  # What the probe gave; empty if it could not run.
    engine_bytes: int = 0  # Host memory that the engine takes on first use, once for all models: mostly its code.
    precision: str = "original"  # The one obtained.
    seconds: float = 0.0  # One run on the probe.
    notes: tuple[str, ...] = ()  # What the plan should say: why it was not cut or mapped, what fell back.
    timing: Timing = Timing()
    growth: Growth | None = None  # Without it, sizes are taken to grow in proportion to the inputs.
    probed: Mapping[str, Probe] | None = None  # The inputs that really ran, which may be smaller than the job's.
    frugal_room_bytes: int | None = None  # The memory that preparing had, if it optimised less for want of more.
    can_use_strips: bool = False  # Its engine could prepare it for strips.

    @property
    def weight_bytes(self) -> int:
        return sum(segment.weight_bytes for segment in self.segments)

    def with_more_work(self, nbytes: int) -> ModelFacts:
        """Give these facts with a fixed number of bytes added to the work, for inputs of any size."""
        growth = self.growth and replace(self.growth, fixed_work_bytes=self.growth.fixed_work_bytes + nbytes)
        return replace(self, work_bytes=self.work_bytes + nbytes, growth=growth)

    def sizes_for(self, inputs: Mapping[str, TensorType]) -> RunSizes:
        """Estimate a run on inputs of these concrete types. Runs are capped, so a low estimate costs only a retry."""
        if self.growth is not None:
            return self.growth.sizes_for(inputs)
        fed_bytes = sum(kind.nbytes for kind in inputs.values())

        def scaled(nbytes: int) -> int:
            return math.ceil(nbytes * fed_bytes / self.probe_bytes) if self.probe_bytes else nbytes

        return RunSizes(
            scaled(self.work_bytes),
            tuple(scaled(segment.scratch_bytes) for segment in self.segments),
            tuple(scaled(segment.carry_bytes) for segment in self.segments),
            {name: scaled(kind.nbytes) for name, kind in self.outputs.items()},
        )
