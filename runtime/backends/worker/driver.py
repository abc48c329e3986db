"""What a driver provides: the calls to one engine, and nothing about budgets.

Drivers and this module also run in workers, so they keep to Python 3.7, numpy 1.21, and imports of their own kind.
A driver is called by one thread at a time, though not always the same one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class DriverError(Exception):
    """A driver raises this, and its message reaches the user as an EngineError."""


class Spec(NamedTuple):
    """A model, and how to run it."""

    path: str | None
    data: bytes | None  # In place of a path, for a model that must stay off the disk.
    entry: str | None
    options: Mapping[str, Any]
    shapes: Mapping[str, Sequence[Sequence[int]]]  # By input, each axis's allowed sizes: a range, or gears.
    precision: str | None  # In the engine's own spelling.
    threads: int
    cores: Sequence[int] | None

    @property
    def nbytes(self) -> int:
        return Path(self.path).stat().st_size if self.path else len(self.data or b"")


class Port(NamedTuple):
    """An input or an output. The scales of a quantised one run along `axis`."""

    dtype: str
    shape: Sequence[int] | None  # -1 where an axis varies.
    scale: Sequence[float] = ()
    zero_point: Sequence[int] = ()
    axis: int = 0


class Description(NamedTuple):
    """A loaded model's inputs and outputs, by name."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    entries: Sequence[str] = ()  # The models in a packed file.


class Footprint(NamedTuple):
    """What a model takes on a device, where it cannot be measured as resident memory."""

    weight_bytes: int
    work_bytes: int = 0  # Shared with the other models, since they run in turn.
    scratch_bytes: int = 0  # For a run, besides its outputs.
    is_fixed: bool = True  # Otherwise the last two grow with the input.
    note: str = ""


class DeviceTensor(ABC):
    """A tensor in a device's own memory."""

    def __init__(self, dtype: str, shape: Sequence[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    @abstractmethod
    def download(self) -> Any:
        """Copy it into a numpy array."""

    @abstractmethod
    def free(self) -> None:
        """Give its memory back to the device."""


class Session(ABC):
    """A loaded model."""

    @abstractmethod
    def describe(self) -> Description:
        """Give the model's inputs and outputs."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Take and give arrays or device tensors, by name.

        Inputs may not be kept. Output arrays need last only until the next run.
        """

    def select(self, entry: str | None, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Choose which model of a packed file is meant. This is called before each run."""

    def schedule(self, priority: int, number: int) -> None:  # noqa: B027
        """Take the next run's priority, and its item's number in order of arrival. It is called after `select`."""

    def footprint(self) -> Footprint | None:
        """Give what the model takes on its device, or None if the engine cannot tell."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what dropping the last reference would not."""


class Driver(ABC):
    """One engine on one device. Making it reaches the device."""

    keeps_tensors = False
    """Whether sessions take and give `DeviceTensor`s."""
    shares_ram = False
    """Whether the device's memory is the host's, so that it counts against both budgets."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.device_id = int(device.partition(":")[2] or 0)

    @classmethod
    def count_devices(cls) -> int:
        return 1

    def memory_bytes(self) -> int | None:
        """Give the bytes that the device has free for us, if it can tell."""
        return None

    @abstractmethod
    def load(self, spec: Spec) -> Session:
        """Load a model. A load that fails must leave nothing behind."""

    def describe(self, spec: Spec) -> Description:
        """Give a model's inputs and outputs. Override it if the engine can read those without loading the model."""
        session = self.load(spec)
        try:
            return session.describe()
        finally:
            session.close()

    def upload(self, array: Any) -> DeviceTensor:
        """Copy an array to the device."""
        raise DriverError(f"{self.device} keeps no tensors of its own")

    def grant(self, nbytes: int, specs: Sequence[Spec], footprints: Sequence[Footprint]) -> None:  # noqa: B027
        """Take note of the most that the plan puts on the device, and of the models that may now be loaded."""

    def resize_work(self, nbytes: int) -> None:  # noqa: B027
        """Take note of the part of the grant that is for work memory."""

    def close(self) -> None:  # noqa: B027
        """Let go of the device. Its sessions are already closed, and its tensors freed."""
