"""What an engine's adapter provides. Importing an adapter must not import its engine.

`Backend` is the class to subclass. It is made of four small interfaces, and each part of Tightrope uses only its own:
`Preparer` before a plan is made, `Runner` while items run, and `DeviceFinder` and `TensorMover` for devices.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import HOST, Job, ModelFacts, ModelFile, Segment, Settings
from tightrope.schemas.facts import Inspection as Inspection
from tightrope.schemas.types import TensorType, plain_shape
from tightrope.schemas.values import Array

if TYPE_CHECKING:
    from tightrope.runtime.backends.steps import Steps
    from tightrope.schemas.spec import ModelSpec


class WorkExceeded(Exception):
    """A run needed more of the shared work block than was free. The model still works."""

    def __init__(self, nbytes: int = 0) -> None:
        super().__init__(nbytes)
        self.nbytes = nbytes  # The request that failed, where the engine says.


class Caller(Protocol):
    """The executor, as one run sees it."""

    def allow(self, nbytes: int) -> None:
        """Ask for room for the outputs. Call it once, before allocating them, and let what it raises pass."""

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        """Copy outputs on the host, so that they outlive the engine's own buffers. Call it in place of `allow`."""

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """Give the executor a way to stop this run from another thread."""

    def urgency(self) -> tuple[int, int]:
        """Give the priority of the run's first item, and that item's number in order of arrival."""


@dataclass(frozen=True, slots=True)
class Device:
    """A processor that an engine can run models on."""

    name: str  # As a pipeline spells it, such as cuda:0.
    description: str = ""
    memory_bytes: int | None = None
    shares_ram: bool = False
    is_software: bool = False  # It computes on the CPU, so `auto` never picks it.


class Model(ABC):
    """One segment on one device. The pool never loads or unloads it during a run; runs may overlap each other."""

    must_open: bool = False
    """Whether the next `load` or `run` will take the segment's `open_bytes`."""

    @abstractmethod
    def load(self) -> None:
        """Make the weights resident."""

    @abstractmethod
    def run(self, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        """Take and give tensors in the segment's order. The outputs belong to the caller and outlive this model."""

    def run_segment(self, segment: Segment, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        """The executor calls this. Override it where segments share a key, as the models of one packed file do."""
        return self.run(inputs, caller)

    @abstractmethod
    def unload(self) -> None:
        """Give back the memory of the weights. The model may be loaded again."""

    def close(self) -> None:
        """Give back all its memory, for good."""
        self.unload()

    def read_ahead(self) -> None:  # noqa: B027
        """Start fetching the weights from storage, without making them resident."""


class Preparer(ABC):
    """Reads and prepares models. It overrides either `preparation_steps` or `prepare`."""

    needs_child: ClassVar[bool] = True
    """Whether models are read and prepared in a child process, which keeps the engine's imports out of this one."""

    def check_options(self, options: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
        """Give a model's options with any paths resolved from `folder`, or raise PipelineError."""
        return options

    @classmethod
    @abstractmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        """Read the model's inputs and outputs, but none of its weights."""

    @classmethod
    def inspect_as(cls, file: ModelFile, spec: ModelSpec, folder: Path) -> Inspection:
        """This is called for `inspect` where no child is needed. Override it if a model must be loaded to be read."""
        return cls.inspect(file)

    @classmethod
    def preparation_steps(cls, job: Job) -> Sequence[Steps]:
        """Give the engine's own steps for Tightrope's preparation driver, and any others to fall back to.

        If there are none, `prepare` is called.
        """
        return ()

    @classmethod
    def prepare(cls, job: Job) -> ModelFacts:
        """Cut, optimise and measure a model without the driver. Each segment's files go in the cache under its key."""
        raise EngineError(f"{cls.__name__} must override `prepare` or `preparation_steps`")

    @abstractmethod
    def identity(self) -> str:
        """Give a text that changes whenever prepared files would: with the engine's version, or the hardware."""


class Runner(ABC):
    """Opens prepared segments on one device, and keeps the work memory that their runs share."""

    device: str

    @property
    def place(self) -> str:
        """Name the budget that weights and work memory count against."""
        return HOST if self.device == "cpu" else self.device

    @property
    def tensor_place(self) -> str:
        """Name the place where `Model.run` takes and leaves tensors. On the host they are numpy arrays."""
        return self.place

    def expect(self, settings: Settings) -> None:  # noqa: B027
        """Take note of a model that is placed here. This is called for each, before `start`."""

    @abstractmethod
    def start(self) -> None:
        """Import the engine and reach the device, or raise EngineError with the cause and the fix."""

    @abstractmethod
    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        """Make the model of a segment. It takes no memory until it is loaded."""

    def grant(self, nbytes: int) -> None:  # noqa: B027
        """Take note of the most that the plan puts in `place`, for an engine that takes its memory as one slab.

        It is called before `resize_work` whenever the plan changes, while nothing runs.
        """

    def resize_work(self, nbytes: int) -> None:  # noqa: B027
        """Set the size of the work block that this backend's runs share. None of them is running."""

    def lend_work(self, nbytes: int) -> bool:
        """Keep runs out of this much of the work block, and free its pages, until the next call or `resize_work`.

        It is for an engine to which resizing is costly. Any other returns False, and is resized instead.
        """
        return False

    def release_work(self) -> None:  # noqa: B027
        """Let the work block's pages go, if nothing is using them."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever is left. All its models are closed already."""


class DeviceFinder:
    """Tells which devices an engine has, and how much memory. As it stands, it describes an engine for the CPU."""

    device: str

    @classmethod
    def devices(cls) -> list[Device]:
        """List the devices that are present. It may import the engine, and raises EngineError if that is missing."""
        return [Device("cpu")]

    @classmethod
    def may_have_accelerators(cls) -> bool:
        """Say, without importing the engine, whether `devices` is worth a child process."""
        return True

    @property
    def runs_onnx_text(self) -> bool:
        """Say whether it takes files in ONNX's text syntax, which is how small ops are moved onto its device."""
        return False

    def describe(self) -> Device:
        """Describe this backend's device. It is asked after `start`, and only of a backend with a place of its own."""
        try:
            present = {device.name: device for device in self.devices()}
        except EngineError:  # Its engine runs in a worker.
            present = {}
        return present.get(self.device, Device(self.device))

    def host_bytes(self, facts: ModelFacts) -> int:
        """Give about how much more of the host's memory it would take to run this model on the device."""
        sessions = sum(segment.fixed_bytes for segment in facts.segments)
        return facts.engine_bytes + sessions + max(segment.open_bytes for segment in facts.segments)

    def used_bytes(self) -> int | None:
        """Give how much of the device's memory is taken, if that can be told. It is asked before `start` too."""
        return None


class TensorMover:
    """Moves tensors to and from a device with memory of its own. An engine for the host overrides none of this."""

    device: str

    def upload(self, array: Array) -> Any:
        """Copy an array into a `Typed` tensor on the device, which is freed when the last reference to it goes."""
        raise EngineError(f"{self.device} keeps no tensors of its own")

    def download(self, tensor: Any) -> Array:
        """Copy one of its tensors to the host."""
        raise EngineError(f"{self.device} keeps no tensors of its own")

    def empty(self, kind: TensorType) -> Any:
        """Make a tensor of this type on the device."""
        return self.upload(np.zeros(plain_shape(kind), np.dtype(kind.dtype)))

    def copy(self, source: Any, target: Any) -> None:
        """Copy one of its tensors into another of the same type."""
        raise EngineError(f"{self.device} cannot write into a caller's tensor; give `out` as an array")

    def borrow(self, foreign: Any) -> Any | None:
        """Give a tensor that shares the memory of another library's, through DLPack, if that is on this device."""
        return None

    def lend(self, tensor: Any) -> Any | None:
        """Give an object that offers the tensor through DLPack, if the engine can."""
        return None


class Backend(Preparer, Runner, DeviceFinder, TensorMover):
    """One engine on one device, for one runtime."""

    def __init__(self, device: str) -> None:
        self.device = device
