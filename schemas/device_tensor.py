"""A tensor in a device's memory, as a caller holds it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array, Typed


class DeviceTensor(Typed):
    """A tensor in a device's memory, which can be a pipeline's input or `out`.

    `numpy()` copies it to the host, and DLPack shares it if the device can.
    """

    __slots__ = ("_backend", "_held")

    def __init__(self, backend: Any, held: Any) -> None:
        self._backend = backend
        self._held = held

    @property
    def type(self) -> TensorType:
        kind: TensorType = self._held.type
        return kind

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.type.shape or ()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.type.dtype)

    @property
    def place(self) -> str:
        return str(self._backend.tensor_place)

    def numpy(self) -> Array:
        return np.asarray(self._backend.download(self._held))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.place} cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def _lent(self) -> Any:
        if (lent := self._backend.lend(self._held)) is None:
            raise BufferError(f"tensors on {self.place} cannot be shared through DLPack; `numpy()` gives a copy")
        return lent

    def __dlpack__(self, **_: Any) -> Any:
        return self._lent().__dlpack__()  # The run that made it has finished, so no stream need wait.

    def __dlpack_device__(self) -> Any:
        return self._lent().__dlpack_device__()

    def __repr__(self) -> str:
        return f"DeviceTensor({self.type} on {self.place})"


def parts_of(tensor: DeviceTensor) -> tuple[Any, Any]:
    """Give the backend that holds the tensor, and that backend's own object for it."""
    return tensor._backend, tensor._held
