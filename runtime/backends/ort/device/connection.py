"""A provider's device, reached: its sessions, and tensors in its memory that belong to none of them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from tightrope.runtime.backends.ort.device.pool import TensorPool
from tightrope.runtime.backends.ort.device.providers import Provider
from tightrope.runtime.backends.ort.engine import TRIVIAL_MODEL, ort, session_options
from tightrope.runtime.system.child import allow_reservations
from tightrope.runtime.system.memory import resident_bytes
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.errors import EngineError, InputError, TightropeError
from tightrope.schemas.types import TensorType, plain_shape
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array, Typed

_WORTH_WAITING_BYTES = MiB
_DLPACK_CUDA, _DEFAULT_STREAM = 2, 1
_connections: dict[str, DeviceConnection] = {}
_connecting = threading.Lock()


class OrtTensor(Typed):
    """A tensor in a device's memory. When the last reference to it goes, it is freed or returns to its pool."""

    __slots__ = ("_pool", "_turn", "_type", "value")

    def __init__(self, value: Any, turn: AbstractContextManager[object], pool: TensorPool | None = None) -> None:
        self.value, self._turn, self._pool = value, turn, pool
        self._type = TensorType(FROM_ONNX.get(value.element_type()), tuple(value.shape()))

    @property
    def type(self) -> TensorType:
        return self._type

    def lend(self) -> Any:
        """Give its value to another library, which may keep that for longer, so it is never used again."""
        self._pool = None
        return self.value

    def __del__(self) -> None:
        if self._pool and not sys.is_finalizing():
            held = [self.value]
            del self.value
            self._pool.release(self._type, held)
            return
        with self._turn:
            del self.value


class DeviceConnection:
    """The process has one for each device, since onnxruntime has one context for it, set up by its first session."""

    def __init__(self, provider: Provider, options: Mapping[str, Any]) -> None:
        resident_before = resident_bytes()
        self.provider = provider
        self.device = provider.describe(options)
        # WebGPU records all work in one queue, which has no lock of its own.
        self.turn: AbstractContextManager[object] = threading.RLock() if provider.runs_later else nullcontext()
        plugins = provider.plugin_devices(options)[provider.index :]
        self._where: dict[str, Any] = {"device_type": provider.memory_kind, "device_id": provider.index}
        if plugins:
            self._where = {"memory_info": plugins[0].memory_info(ort().OrtDeviceMemoryType.DEFAULT)}
        self.pool: TensorPool | None = None
        try:
            if provider.has_arenas and provider.memory_kind:
                self.pool = TensorPool(provider, options)
            else:
                self._first = provider.session(TRIVIAL_MODEL, session_options("none", 1, {}), options)
                self._first.run(None, {"x": np.zeros((), np.float32)})
        except TightropeError:
            raise
        except Exception as error:
            raise provider.missing(str(error).strip()) from None
        self._marker = self.empty(TensorType("float32", (1,))) if provider.runs_later else None
        self.host_bytes = max(0, resident_bytes() - resident_before)  # What reaching the device took on the host.

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """Take a turn on the device, and report a failure as "failed to `what`"."""
        try:
            with self.turn:
                yield
        except TightropeError:
            raise
        except Exception as error:
            raise EngineError(f"onnxruntime failed to {what} on {self.device.name}: {error}") from None

    def empty(self, kind: TensorType) -> OrtTensor:
        with self.doing(f"allocate {kind}"):
            if self.pool:
                return OrtTensor(self.pool.take(kind), self.turn, self.pool)
            value = ort().OrtValue.ortvalue_from_shape_and_type(kind.shape, np.dtype(kind.dtype), **self._where)
            return OrtTensor(value, self.turn)

    def upload(self, array: Array) -> OrtTensor:
        tensor = self.empty(TensorType(array.dtype.name, array.shape))
        if array.size:
            with self.doing("copy a tensor"):
                tensor.value.update_inplace(array)
        if array.nbytes >= _WORTH_WAITING_BYTES:
            self.synchronise()  # Or the copy that it staged would stay.
        return tensor

    def download(self, tensor: OrtTensor) -> Array:
        array = np.empty(plain_shape(tensor.type), np.dtype(tensor.type.dtype))
        with self.doing("read a tensor"):
            if array.size and "memory_info" in self._where:
                ort().copy_tensors([tensor.value], [ort().OrtValue.ortvalue_from_numpy(array)])
            elif array.size:
                return np.asarray(tensor.value.numpy())
        return array

    def copy(self, source: OrtTensor, target: OrtTensor) -> None:
        if source.type.nbytes:
            with self.doing("copy a tensor"):
                target.value.update_inplace(source.value)

    def synchronise(self) -> None:
        """Wait for the work that is queued, so that what has been let go is really freed."""
        if self._marker:
            self.download(self._marker)

    def borrow(self, foreign: Any) -> OrtTensor | None:
        """Give a tensor that shares the memory of another library's, or None if that is not on this device."""
        if not self.provider.has_dlpack or tuple(foreign.__dlpack_device__()) != (_DLPACK_CUDA, self.provider.index):
            return None
        try:
            # The producer makes that stream wait for its own, and a run begins by waiting for the whole device.
            return OrtTensor(ort().OrtValue.from_dlpack(foreign.__dlpack__(stream=_DEFAULT_STREAM)), self.turn)
        except Exception as error:
            raise InputError(f"cannot borrow this tensor, which must be contiguous: {error}") from None


def is_connected(provider: Provider) -> bool:
    """Say whether this process has reached the provider's device."""
    return provider.device in _connections


def connect(provider: Provider, options: Mapping[str, Any]) -> DeviceConnection:
    """Give the process's one connection to the provider's device, reaching that the first time."""
    allow_reservations()
    with _connecting:
        if provider.device not in _connections:
            _connections[provider.device] = DeviceConnection(provider, options)
        return _connections[provider.device]
