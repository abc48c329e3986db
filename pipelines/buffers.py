"""Tensors that the caller owns: `out`, outputs left on a device, and other libraries' tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tightrope.runtime.checking.scope import type_at
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.types import UNKNOWN, TensorType, Type, plain_shape
from tightrope.schemas.values import Array, type_of

Buffers = Mapping[str, Array | DeviceTensor]


def _output_type(program: LoadedPipeline, name: str, asker: str) -> Type:
    graph = program.plan.graph
    if name not in graph.outputs:
        raise InputError(f"`{asker}` names {name!r}, which is not an output{did_you_mean(str(name), graph.outputs)}")
    return type_at(graph.types[graph.outputs[name].slot], graph.outputs[name].path)


def empty(program: LoadedPipeline, name: str, shape: Sequence[int] | None) -> Array | DeviceTensor:
    wanted = _output_type(program, name, "empty")
    if not isinstance(wanted, TensorType) or not wanted.dtype:
        raise InputError(f"the output {name!r} is {wanted}, not a tensor of a known type")
    kind = wanted if shape is None else TensorType(wanted.dtype, tuple(shape))
    if not (kind.is_concrete and kind.agrees_with(wanted)) or any((size or 0) < 0 for size in kind.shape or ()):
        raise InputError(f"the output {name!r} is {wanted}, so give a `shape` that it can have")
    if made := program.plan.graph.device_outputs.get(name):
        backend = program.workspaces[made[0]].backend
        return DeviceTensor(backend, backend.empty(kind))
    return np.empty(plain_shape(kind), kind.dtype)


def borrowed(program: LoadedPipeline, given: Any) -> Any:
    """Another library's tensor on one of the program's devices, as ours. Anything else is left as it is."""
    if not isinstance(given, np.ndarray | DeviceTensor) and hasattr(given, "__dlpack_device__"):
        for workspace in program.workspaces.values():
            if (held := workspace.backend.borrow(given)) is not None:
                return DeviceTensor(workspace.backend, held)
    return given


def checked(program: LoadedPipeline, out: Any) -> Buffers:
    outputs = program.plan.graph.outputs
    if not isinstance(out, Mapping) and len(outputs) > 1:
        raise InputError(f"there are several outputs, so `out` must be a mapping from {', '.join(outputs)}")
    given = out if isinstance(out, Mapping) else dict.fromkeys(outputs, out)
    return {name: _checked(program, name, borrowed(program, buffer)) for name, buffer in given.items()}


def _checked(program: LoadedPipeline, name: str, buffer: Any) -> Array | DeviceTensor:
    wanted = _output_type(program, name, "out")
    if isinstance(buffer, DeviceTensor):
        made = program.plan.graph.device_outputs.get(name)
        backend = program.workspaces[made[0]].backend if made else None
        if not backend or (type(backend), backend.tensor_place) != (type(buffer._backend), buffer.place):
            place = backend.tensor_place if backend else "the host"
            raise InputError(f"`out` for {name!r} is on {buffer.place}, but that output is made on {place}")
    else:
        if not isinstance(buffer, np.ndarray) and hasattr(buffer, "__dlpack__"):
            with suppress(BufferError, RuntimeError, TypeError, ValueError):
                buffer = np.from_dlpack(buffer)
        if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
            raise InputError(f"`out` for {name!r} must be an array that can be written, or come from `empty`")
    given = type_of(buffer)
    assert isinstance(given, TensorType) and isinstance(buffer, np.ndarray | DeviceTensor)
    if wanted != UNKNOWN and not (isinstance(wanted, TensorType) and given.agrees_with(wanted)):
        raise InputError(f"`out` for {name!r} is {given}, but that output is {wanted}")
    return buffer


def staying(program: LoadedPipeline, on_device: bool | Collection[str], buffers: Buffers) -> frozenset[str]:
    """The outputs that need no copy to the host."""
    made = program.plan.graph.device_outputs
    if isinstance(on_device, bool):
        on_device = made if on_device else ()
    names = {on_device} if isinstance(on_device, str) else set(on_device)
    for name in names - made.keys():
        _output_type(program, name, "on_device")
        raise InputError(f"`on_device` names {name!r}, but that output is made on the host")
    on_it = {name for name, buffer in buffers.items() if isinstance(buffer, DeviceTensor)}
    return frozenset(names - buffers.keys() | on_it)


def filled(buffers: Buffers, outputs: Mapping[str, Any]) -> dict[str, Any]:
    made = {name: buffer for name, buffer in buffers.items() if outputs[name] is not None}
    for name, buffer in made.items():
        if type_of(outputs[name]) != type_of(buffer):
            raise InputError(f"`out` for {name!r} is {type_of(buffer)}, but that output is {type_of(outputs[name])}")
    for name, buffer in made.items():
        if isinstance(buffer, DeviceTensor):
            buffer._backend.copy(outputs[name]._held, buffer._held)
        else:
            np.copyto(buffer, outputs[name])
    return {**outputs, **made}
