"""Tensors that the caller owns: `out`, outputs left on a device, and other libraries' tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.schemas.device_tensor import DeviceTensor, parts_of
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.types import UNKNOWN, TensorType, Type, plain_shape
from tightrope.schemas.values import Array, type_of

Buffers = Mapping[str, Array | DeviceTensor]


class OutputBuffers:
    """Makes and checks the buffers that one pipeline's outputs can be written into."""

    def __init__(self, graph: Graph, memory: MemoryManager) -> None:
        used = [placement.backend for placement in graph.placements.values()]
        self._backends = {key: memory.work_blocks[key].backend for key in used}
        self._types = {name: type_at(graph.types[read.slot], read.path) for name, read in graph.outputs.items()}
        # These outputs are made on a device, by these backends.
        self._makers: dict[str, Backend] = {
            name: self._backends[key] for name, (key, _) in graph.device_outputs.items()
        }

    def empty(self, name: str, shape: Sequence[int] | None) -> Array | DeviceTensor:
        wanted = self._type_of(name, "empty")
        if not isinstance(wanted, TensorType) or not wanted.dtype:
            raise InputError(f"the output {name!r} is {wanted}, not a tensor of a known type")
        kind = wanted if shape is None else TensorType(wanted.dtype, tuple(shape))
        if not (kind.is_concrete and kind.agrees_with(wanted)) or any(size < 0 for size in plain_shape(kind)):
            raise InputError(f"the output {name!r} is {wanted}, so give a `shape` that it can have")
        if backend := self._makers.get(name):
            return DeviceTensor(backend, backend.empty(kind))
        return np.empty(plain_shape(kind), kind.dtype)

    def borrowed(self, given: Any) -> Any:
        """Wrap another library's tensor that is on one of the pipeline's devices. Anything else is left as it is."""
        if not isinstance(given, np.ndarray | DeviceTensor) and hasattr(given, "__dlpack_device__"):
            for backend in self._backends.values():
                if (tensor := backend.borrow(given)) is not None:
                    return DeviceTensor(backend, tensor)
        return given

    def checked(self, out: Any) -> Buffers:
        """Give the caller's `out` as buffers by output name, or raise InputError if one does not suit its output."""
        if not isinstance(out, Mapping):
            if len(self._types) > 1:
                raise InputError(f"there are several outputs, so `out` must be a mapping from {', '.join(self._types)}")
            out = dict.fromkeys(self._types, out)
        return {name: self._checked_one(name, self.borrowed(buffer)) for name, buffer in out.items()}

    def staying_on_device(self, on_device: bool | Collection[str], buffers: Buffers) -> frozenset[str]:
        """Give the names of the outputs that need no copy to the host."""
        if isinstance(on_device, bool):
            on_device = self._makers if on_device else ()
        names = {on_device} if isinstance(on_device, str) else set(on_device)
        if on_host := [name for name in names if name not in self._makers]:
            self._type_of(on_host[0], "on_device")
            raise InputError(f"`on_device` names {on_host[0]!r}, but that output is made on the host")
        written_there = {name for name, buffer in buffers.items() if isinstance(buffer, DeviceTensor)}
        return frozenset((names - buffers.keys()) | written_there)

    def _type_of(self, name: str, argument: str) -> Type:
        if name not in self._types:
            hint = did_you_mean(str(name), self._types)
            raise InputError(f"`{argument}` names {name!r}, which is not an output{hint}")
        return self._types[name]

    def _checked_one(self, name: str, buffer: Any) -> Array | DeviceTensor:
        wanted = self._type_of(name, "out")
        checked = self._on_its_device(name, buffer) if isinstance(buffer, DeviceTensor) else _writable(name, buffer)
        given = type_of(checked)
        assert isinstance(given, TensorType)
        if wanted != UNKNOWN and not (isinstance(wanted, TensorType) and given.agrees_with(wanted)):
            raise InputError(f"`out` for {name!r} is {given}, but that output is {wanted}")
        return checked

    def _on_its_device(self, name: str, buffer: DeviceTensor) -> DeviceTensor:
        maker, (owner, _) = self._makers.get(name), parts_of(buffer)
        if not maker or type(maker) is not type(owner) or maker.tensor_place != buffer.place:
            place = maker.tensor_place if maker else "the host"
            raise InputError(f"`out` for {name!r} is on {buffer.place}, but that output is made on {place}")
        return buffer


def _writable(name: str, buffer: Any) -> Array:
    if not isinstance(buffer, np.ndarray) and hasattr(buffer, "__dlpack__"):
        with suppress(BufferError, RuntimeError, TypeError, ValueError):
            buffer = np.from_dlpack(buffer)
    if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
        raise InputError(f"`out` for {name!r} must be an array that can be written, or come from `empty`")
    return buffer


def filled(buffers: Buffers, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy outputs into their buffers, and give the outputs with those in their place. A mismatch writes nothing."""
    written = {name: buffer for name, buffer in buffers.items() if outputs[name] is not None}
    for name, buffer in written.items():
        if type_of(outputs[name]) != type_of(buffer):
            raise InputError(f"`out` for {name!r} is {type_of(buffer)}, but that output is {type_of(outputs[name])}")
    for name, buffer in written.items():
        if isinstance(buffer, DeviceTensor):
            (backend, target), (_, source) = parts_of(buffer), parts_of(outputs[name])
            backend.copy(source, target)
        else:
            np.copyto(buffer, outputs[name])
    return {**outputs, **written}
