"""A driver with its sessions and tensors, under numbers that can cross between processes. Keep to Python 3.7."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from tightrope.runtime.backends.worker.driver import DeviceTensor, Driver, DriverError, Session, Spec


class Handle(NamedTuple):
    """A tensor that stays with the driver, as its parent knows it."""

    number: int
    dtype: str
    shape: tuple[int, ...]


class DriverSessions:
    """Holds a driver, its sessions and its tensors. A link calls these methods by name."""

    _driver: Driver

    def __init__(self, kind: type[Driver]) -> None:
        self._kind = kind
        self._sessions: dict[int, Session] = {}
        self._tensors: dict[int, DeviceTensor] = {}
        self._numbers = itertools.count()

    def serve(self, dead: Sequence[int], method: str, arguments: Sequence[Any]) -> tuple[str | None, Any]:
        """Free the `dead` tensors, then call the method. Give what went wrong, or None and the result."""
        try:
            for number in dead:
                self._tensors.pop(number).free()
            return None, getattr(self, method)(*arguments)
        except DriverError as error:
            return str(error), None
        except Exception as error:
            return f"{type(error).__name__}: {error}", None

    def count_devices(self) -> int:
        return self._kind.count_devices()

    def start(self, device: str) -> bool:
        """Reach the device, and say whether the driver keeps tensors there."""
        self._driver = self._kind(device)
        return self._driver.keeps_tensors

    def shares_ram(self) -> bool:
        return self._driver.shares_ram

    def ask_driver(self, method: str, *arguments: Any) -> Any:
        return getattr(self._driver, method)(*arguments)

    def ask_session(self, number: int, method: str, *arguments: Any) -> Any:
        return getattr(self._sessions[number], method)(*arguments)

    def load(self, spec: Spec) -> int:
        number = next(self._numbers)
        self._sessions[number] = self._driver.load(spec)
        return number

    def unload(self, number: int) -> None:
        self._sessions.pop(number).close()

    def run(self, number: int, inputs: Mapping[str, Any], names: Sequence[str], on_device: bool) -> list[Any]:
        """Give the named outputs, as handles if they are to stay on the device and else as arrays."""
        with ExitStack() as after_run:

            def given(value: Any) -> Any:
                if isinstance(value, Handle):
                    return self._tensors[value.number]
                if self._driver.keeps_tensors:
                    value = self._driver.upload(value)
                    after_run.callback(value.free)
                return value

            outputs = self._sessions[number].run({name: given(value) for name, value in inputs.items()})
            if not self._driver.keeps_tensors:
                return [outputs[name] for name in names]
            for name, tensor in outputs.items():
                if not on_device or name not in names:
                    after_run.callback(tensor.free)
            return [self._kept(outputs[name]) if on_device else outputs[name].download() for name in names]

    def _kept(self, tensor: DeviceTensor) -> Handle:
        number = next(self._numbers)
        self._tensors[number] = tensor
        return Handle(number, tensor.dtype, tensor.shape)

    def upload(self, array: Any) -> Handle:
        return self._kept(self._driver.upload(array))

    def download(self, number: int) -> Any:
        return self._tensors[number].download()

    def close(self) -> None:
        """Free the tensors, and close the sessions and the driver. Each step is tried, whichever fails."""
        with ExitStack() as steps:
            if hasattr(self, "_driver"):
                steps.callback(self._driver.close)
                del self._driver
            while self._sessions:
                steps.callback(self._sessions.popitem()[1].close)
            while self._tensors:
                steps.callback(self._tensors.popitem()[1].free)
