"""What an engine's adapter provides. Importing an adapter must not import its engine."""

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
    from tightrope.schemas.spec import ModelSpec


class WorkExceeded(Exception):
    """A run needed more of the shared work block than was free. The model still works."""

    def __init__(self, nbytes: int = 0) -> None:
        super().__init__(nbytes)
        self.nbytes = nbytes  # The request that failed, where the engine says.


class Caller(Protocol):
    """The executor, as one run sees it."""

    def allow(self, nbytes: int) -> None:
        """Call once, before allocating the outputs. Let what it raises pass."""

    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        """In place of `allow`, for outputs on the host: copies that outlive the engine's own buffers."""

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """Give a way to stop this run from another thread."""


@dataclass(frozen=True, slots=True)
class Device:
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
    def load(self) -> None: ...

    @abstractmethod
    def run(self, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        """Tensors in the segment's order. The outputs belong to the caller and outlive this model."""

    def run_segment(self, segment: Segment, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        """What the executor calls. Override it where segments share a key, as the models of one packed file do."""
        return self.run(inputs, caller)

    @abstractmethod
    def unload(self) -> None: ...

    def close(self) -> None:
        self.unload()

    def read_ahead(self) -> None:  # noqa: B027
        """Start fetching the weights from storage, without making them resident."""


class Backend(ABC):
    """One engine on one device, for one runtime. `inspect` and `prepare` are called in a child process."""

    needs_child: ClassVar[bool] = True

    def __init__(self, device: str) -> None:
        self.device = device

    @property
    def place(self) -> str:
        """Whose budget pays for weights and work memory."""
        return HOST if self.device == "cpu" else self.device

    @property
    def tensor_place(self) -> str:
        """Where `Model.run` takes and leaves tensors. On the host they are numpy arrays."""
        return self.place

    @classmethod
    def devices(cls) -> list[Device]:
        """Those that are present. It may import the engine, and raises EngineError if that is missing."""
        return [Device("cpu")]

    @classmethod
    def may_have_accelerators(cls) -> bool:
        """False spares `auto` a child process. It must not import the engine."""
        return True

    @property
    def runs_onnx_text(self) -> bool:
        """Whether it takes files in ONNX's text syntax, which is how small ops are moved onto its device."""
        return False

    def check_options(self, options: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
        """Gives them with any paths resolved from `folder`, or raises PipelineError."""
        return options

    def expect(self, settings: Settings) -> None:  # noqa: B027
        """Told of each model that is placed here, before `start`."""

    def describe(self) -> Device:
        """Asked after `start`, and only of a backend with a place of its own."""
        try:
            return next((each for each in self.devices() if each.name == self.device), Device(self.device))
        except EngineError:  # Its engine runs in a worker.
            return Device(self.device)

    def used_bytes(self) -> int | None:
        """What is taken of the device's memory, if that can be told. It is asked before `start` too."""
        return None

    @classmethod
    @abstractmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        """Reads no weights."""

    @classmethod
    def inspect_as(cls, file: ModelFile, spec: ModelSpec, folder: Path) -> Inspection:
        """In place of `inspect` where no child is needed. Override it if a model must be loaded to be read."""
        return cls.inspect(file)

    @classmethod
    @abstractmethod
    def prepare(cls, job: Job) -> ModelFacts:
        """Cut, optimise and measure, leaving each segment's files in the cache under its key."""

    @abstractmethod
    def identity(self) -> str:
        """Changes whenever prepared files would: with the engine's version, or the hardware."""

    @abstractmethod
    def start(self) -> None:
        """Import the engine and reach the device, or raise EngineError with the cause and the fix."""

    @abstractmethod
    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        """Takes no memory until `load`."""

    def grant(self, nbytes: int) -> None:  # noqa: B027
        """The most that the plan puts in `place`, for an engine that takes its memory as one slab.

        It is called before `resize_work` whenever the plan changes, while nothing runs.
        """

    def resize_work(self, nbytes: int) -> None:  # noqa: B027
        """Set the size of the work block that this backend's runs share. None of them is running."""

    def release_work(self) -> None:  # noqa: B027
        """Let the work block's pages go, if nothing is using them."""

    def upload(self, array: Array) -> Any:
        """A `Typed` tensor on the device, freed when the last reference to it goes."""
        raise EngineError(f"{self.device} keeps no tensors of its own")

    def download(self, tensor: Any) -> Array:
        raise EngineError(f"{self.device} keeps no tensors of its own")

    def empty(self, kind: TensorType) -> Any:
        return self.upload(np.zeros(plain_shape(kind), np.dtype(kind.dtype)))

    def copy(self, source: Any, target: Any) -> None:
        """Between two of its tensors of one type."""
        raise EngineError(f"{self.device} cannot write into a caller's tensor; give `out` as an array")

    def borrow(self, foreign: Any) -> Any | None:
        """A tensor that shares the memory of another library's, through DLPack, if that is on this device."""
        return None

    def lend(self, tensor: Any) -> Any | None:
        """An object that offers the tensor through DLPack."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called after all its models are closed."""
