"""Tensors on a CUDA device that belong to no model, and that are really freed.

onnxruntime takes such tensors from one arena for the process, which doubles and never shrinks. A session's own arena
can be told to grow by exactly what is asked, and to shrink. So the tensors here are the outputs of a small session that
does nothing else, and its arena is shrunk whenever one is freed.

Allocating and freeing are slow, so a tensor that is dropped waits for the next of its type, within the room that the
plan has granted for that.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tightrope.runtime.backends.ort.device.providers import Provider
from tightrope.runtime.backends.ort.engine import run_options, session_options
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.types import TensorType, plain_shape

_GRAIN_BYTES = 256  # The arena rounds each size up to this.
_EMPTY_SHAPE = np.zeros(1, np.int64)
_IR_VERSION, _OPSET, _TENSOR_ATTRIBUTE = 8, 17, 4


def shrinking(provider: Provider) -> Any:
    """Give options for a run that ends by returning the unused parts of its session's arena to the device."""
    options = run_options()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{provider.index}")
    return options


class TensorPool:
    """Gives out onnxruntime's values for tensors, and takes them back."""

    def __init__(self, provider: Provider, options: Mapping[str, Any]) -> None:
        self._provider = provider
        # A model's options must not change how it allocates. Its stream must be the same, if it names one.
        kept = {key: value for key, value in options.items() if key in ("library", "user_compute_stream")}
        self._session = provider.session(_allocating_model(), session_options("none", 1, {}), kept)
        self._lock = threading.RLock()  # The collector may release a tensor in a thread that holds it.
        self._grants: dict[object, int] = {}
        self._idle: list[tuple[TensorType, Any]] = []  # The oldest is first.
        self._idle_bytes = 0
        self._run(TensorType("float32", (1,)))
        self._run(None)

    def take(self, kind: TensorType) -> Any:
        """Give a value of this type, with any contents."""
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == kind:
                    self._idle_bytes -= _rounded(kind)
                    return self._idle.pop(place)[1]
            return self._run(kind)

    def release(self, kind: TensorType, held: list[Any]) -> None:
        """Take a value back. It is moved out of `held`, since a caller's reference would keep it from being freed."""
        with self._lock:
            room = sum(self._grants.values())
            if _rounded(kind) > room:
                held.clear()
                self._run(None)
                return
            self._idle.append((kind, held.pop()))
            self._idle_bytes += _rounded(kind)
            if self._idle_bytes > room:
                self._free_down_to(room)

    def grant(self, owner: object, nbytes: int) -> None:
        """Set the owner's share of the room for idle tensors."""
        with self._lock:
            self._grants[owner] = nbytes
            if not nbytes:
                del self._grants[owner]
            self._free_down_to(sum(self._grants.values()))

    def empty(self) -> None:
        """Free every idle tensor."""
        with self._lock:
            self._free_down_to(0)

    def _free_down_to(self, nbytes: int) -> None:
        while self._idle and self._idle_bytes > nbytes:
            self._idle_bytes -= _rounded(self._idle.pop(0)[0])
        self._run(None)

    def _run(self, kind: TensorType | None) -> Any:
        """Allocate a tensor, unless `kind` is None, and then shrink the arena."""
        binding = self._session.io_binding()
        for dtype in DTYPES:
            shape = np.array(plain_shape(kind), np.int64) if kind and dtype == kind.dtype else _EMPTY_SHAPE
            binding.bind_cpu_input(f"{dtype} shape", shape)
            binding.bind_output(dtype, self._provider.memory_kind, self._provider.index)
        self._session.run_with_iobinding(binding, shrinking(self._provider))
        return binding.get_outputs()[list(DTYPES).index(str(kind.dtype))] if kind else None


def _rounded(kind: TensorType) -> int:
    return max(_GRAIN_BYTES, kind.nbytes + -kind.nbytes % _GRAIN_BYTES)


def _allocating_model() -> bytes:
    """Write ONNX with a ConstantOfShape for each dtype. Importing onnx for that would cost 11 MiB in every run."""

    def declared(name: str, dtype: str) -> bytes:
        return _field(1, name) + _field(2, _field(1, _field(1, DTYPES[dtype].onnx)))

    graph = _field(2, "allocate")
    for dtype, element in DTYPES.items():
        zero = _field(1, 1) + _field(2, element.onnx) + _field(9, bytes(element.nbytes))
        value = _field(1, "value") + _field(5, zero) + _field(20, _TENSOR_ATTRIBUTE)
        node = _field(1, f"{dtype} shape") + _field(2, dtype) + _field(4, "ConstantOfShape") + _field(5, value)
        graph += _field(1, node) + _field(11, declared(f"{dtype} shape", "int64")) + _field(12, declared(dtype, dtype))
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(2, _OPSET))


def _field(number: int, value: int | str | bytes) -> bytes:
    """Encode one field of a protocol buffer. The numbers are those of onnx.proto."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
