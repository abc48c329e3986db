"""The `tensor` input."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np

from tightrope.nodes.input_kind import InputKind, WireForm
from tightrope.nodes.tensor_files import read_tensor, tensor_file_bytes, tensor_file_type
from tightrope.nodes.tensors import as_tensor
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.dtypes import STRING, TensorDType
from tightrope.schemas.errors import InputError
from tightrope.schemas.spec import FreeAxis
from tightrope.schemas.types import UNKNOWN, TensorType, Type
from tightrope.schemas.values import Array, size_of, type_of


class TensorInput(InputKind):
    """An array, or a .npy or ONNX .pb file. What is not stated here is taken from the models that read it."""

    shape: tuple[FreeAxis, ...] | None = None
    """The tensor's shape; null, -1 or "?" for an axis that varies."""
    dtype: TensorDType | None = None

    suffixes = (".npy", ".pb")
    wire_form = WireForm.TENSOR

    def declared_type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def narrowed_to(self, needed: Type) -> Self:
        assert isinstance(needed, TensorType)
        return self.model_copy(update={"dtype": needed.dtype, "shape": needed.shape})

    def accepts(self, given: Type) -> bool:
        return given == UNKNOWN or (isinstance(given, TensorType) and given.agrees_with(self.declared_type()))

    def read_only_on(self, device: str | None) -> TensorInput:
        """Give the same input, which may also be given a tensor that is already on the device of all its readers."""
        return _DeviceTensorInput.model_construct(shape=self.shape, dtype=self.dtype, device=device)

    def peek(self, given: Any) -> Type:
        return tensor_file_type(given) if isinstance(given, str | os.PathLike) else type_of(given)

    def cost(self, given: Any) -> int:
        if isinstance(given, str | os.PathLike):
            return tensor_file_bytes(given)
        if self.dtype == STRING and isinstance(given, np.ndarray):
            return 2 * size_of(given) + TensorType(STRING, given.shape).nbytes  # Each element becomes an object.
        return size_of(given)

    def run(self, given: Any) -> Array | DeviceTensor:
        tensor: Array | DeviceTensor
        if isinstance(given, DeviceTensor):
            if given.place != self._device():
                raise InputError(f"is read on {self._device() or 'the host'}, but got {given!r}; give its `.numpy()`")
            tensor = given
        elif isinstance(given, str | os.PathLike):
            tensor = read_tensor(given)
        else:
            tensor = as_tensor(given, self.dtype)
        actual = type_of(tensor)
        assert isinstance(actual, TensorType)
        if not actual.agrees_with(self.declared_type()):
            hint = ""
            if self.dtype not in (None, actual.dtype):
                hint = f"; convert it with .astype({self.dtype!r}), or put a `cast` node first"
            raise InputError(f"needs {self.declared_type()}, but got {actual}{hint}")
        return tensor

    def _device(self) -> str | None:
        return None


class _DeviceTensorInput(TensorInput):
    device: str | None

    def _device(self) -> str | None:
        return self.device
