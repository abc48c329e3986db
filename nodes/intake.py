"""The first step of every plan: what the caller gave becomes a value, priced from its header."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import PhotoType, TensorType, TextType, Type
from tightrope.schemas.values import Array, Typed, size_of, type_of

_ORDINARY_PHOTO = PhotoType(1080, 1920)


class Intake(Op):
    """Its contract is given the type that `example` or `peek` gave."""

    def contract(self, given: Type) -> Contract:
        return Contract(given)

    def cost(self, given: Any) -> int:
        return size_of(given)

    def example(self) -> Type:
        """What plans are made for."""
        raise NotImplementedError

    def peek(self, given: Any) -> Type:
        return type_of(self.run(given))


class TakeImage(Intake):
    max_pixels: int | None = None

    def example(self) -> Type:
        if self.max_pixels is None:
            return _ORDINARY_PHOTO
        height = max(1, math.isqrt(self.max_pixels * 3 // 4))
        return PhotoType(height, -(-self.max_pixels // height))

    def warm(self) -> None:
        import tightrope.nodes.imaging.photo  # noqa: F401

    def cost(self, given: Any) -> int:
        return PhotoType().nbytes

    def run(self, given: Any) -> Any:
        from tightrope.nodes.imaging.photo import open_photo

        return open_photo(given, self.max_pixels)


class TakeText(Intake):
    def example(self) -> Type:
        return TextType()

    def run(self, given: Any) -> str:
        if not isinstance(given, str):
            raise InputError(f"needs text, not {type(given).__name__}")
        return given


class TakeTensor(Intake):
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    device: str | None = None  # Where all its readers are, if that is not the host.

    def example(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def peek(self, given: Any) -> Type:
        if isinstance(given, str | os.PathLike):
            from tightrope.nodes.tensor_files import tensor_file_type

            return tensor_file_type(Path(given))
        return type_of(given)

    def cost(self, given: Any) -> int:
        return self.peek(given).nbytes if isinstance(given, str | os.PathLike) else size_of(given)

    def run(self, given: Any) -> Array | DeviceTensor:
        array: Array | DeviceTensor
        if isinstance(given, DeviceTensor):
            if given.place != self.device:
                raise InputError(f"is read on {self.device or 'the host'}, but got {given!r}; give its `.numpy()`")
            array = given
        elif isinstance(given, str | os.PathLike):
            from tightrope.nodes.tensor_files import read_tensor

            array = read_tensor(Path(given))
        else:
            array = as_tensor(given, self.dtype)
        actual = type_of(array)
        assert isinstance(actual, TensorType)
        if not actual.agrees_with(self.example()):
            differs = self.dtype not in (None, actual.dtype)
            hint = f"; convert it with .astype({self.dtype!r}), or put a `cast` node first" if differs else ""
            raise InputError(f"needs {self.example()}, but got {actual}{hint}")
        return array


def as_tensor(given: Any, dtype: str | None) -> Array:
    """Contiguous and in native byte order. An array that is so already is borrowed, read-only; it keeps its dtype."""
    if isinstance(given, Typed) and not isinstance(given.type, TensorType):
        raise InputError(f"needs a tensor, but got {given.type}")
    try:
        is_foreign = not hasattr(given, "__array__") and hasattr(given, "__dlpack__")
        array = np.from_dlpack(given) if is_foreign else np.asarray(given)
        if dtype and not hasattr(given, "dtype") and array.dtype.kind in "biuf":
            if np.dtype(dtype).kind != "f" and not np.array_equal(array, array.astype(dtype)):
                raise ValueError(f"its values do not fit {dtype}")
            array = array.astype(dtype)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"cannot be read as a tensor: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"needs an array of numbers, or a .npy or .pb file, not {type(given).__name__}")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        array = array.view()
        array.flags.writeable = False
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")
