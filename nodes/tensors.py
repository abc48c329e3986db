"""Small rules that the ops on tensors share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tightrope.nodes.base import Mismatch, expect
from tightrope.schemas.dtypes import STRING
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import RecordType, Shape, TensorType, Type, plain_shape
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Array, Typed

# What numpy takes for any call, whatever the sizes: array headers, and a buffer for each operand that it converts.
NUMPY_BYTES = 256 * KiB


def expect_tensor(given: Type, port: str | None = None) -> TensorType:
    """Return the type if it is a tensor's, or raise Mismatch. For a record, the advice is to pick a field."""
    if isinstance(given, RecordType) and given.fields:
        raise Mismatch("needs one tensor", port, advice=f"pick it by name, as in NODE.{next(iter(given.fields))}")
    return expect(given, TensorType, port)


def expect_scores(given: Type) -> TensorType:
    """Return the type if it is a tensor of real values, and not of quantised ones, or raise Mismatch."""
    tensor = expect_tensor(given)
    if tensor.quantization:
        raise Mismatch("needs real scores", instead="not raw quantised ones: put a `dequantize` node before it")
    return tensor


def element_count(tensor: TensorType) -> int:
    """Count a tensor's elements. An axis that varies counts as 1."""
    return math.prod(plain_shape(tensor))


def check_axis(tensor: TensorType, axis: int) -> None:
    """Raise Mismatch if the tensor is known to have no such axis."""
    if tensor.shape is not None and not -len(tensor.shape) <= axis < len(tensor.shape):
        raise Mismatch(f"{tensor} has no axis {axis}", advice="axes count from 0, or back from -1")


def axis_or_last_long(axis: int | None, tensor: Array) -> int:
    """Return `axis`, or else the last that is longer than 1, which suits both [1, N] and [1, N, 1, 1]."""
    return max((index for index, dim in enumerate(tensor.shape) if dim > 1), default=-1) if axis is None else axis


def last_axes(tensor: TensorType, rank: int, wanted: str, port: str | None = None) -> Shape:
    """Give the shape of one item's tensor, without any leading axes of 1."""
    shape = (None,) * rank if tensor.shape is None else tensor.shape
    if len(shape) < rank or any(dim not in (1, None) for dim in shape[:-rank]):
        raise Mismatch(f"needs {wanted}", port, instead=f"not {tensor}")
    return shape[-rank:]


def float_name(dtype: str | None) -> str | None:
    """Give the type of a fractional result: floats keep theirs, and integers give float32."""
    return dtype if dtype is None or dtype.startswith("float") else "float32"


def as_float_result(result: Array, source: Array) -> Array:
    """Give a fractional result the type that `float_name` promises for its source."""
    return np.asarray(result, source.dtype if source.dtype.kind == "f" else np.float32, order="C")


def working_dtype(dtype: Any) -> np.dtype[Any]:
    """Give the type to compute in. Sums in float16 overflow and lose digits, so it is float32 at least."""
    return np.dtype(np.float64 if dtype == "float64" else np.float32)


def working_bytes(tensor: TensorType) -> int:
    """Give the size of a copy of the tensor in `working_dtype`."""
    return element_count(tensor) * working_dtype(tensor.dtype).itemsize


def softmax(logits: Array, axis: int = -1) -> Array:
    """Compute probabilities from logits, as a new array in the working type."""
    weights = logits.astype(working_dtype(logits.dtype), order="C")
    if weights.size:
        largest = weights.max(axis, keepdims=True)
        if not np.isfinite(largest).all():
            raise InputError("the scores hold NaN or infinity, so they have no softmax; check the model's input")
        weights -= largest
        np.exp(weights, out=weights)
        weights /= weights.sum(axis, keepdims=True)
    return weights


def refuse_nan(tensor: Array) -> None:
    """Raise InputError if the tensor holds NaN. Looking at its maximum takes no memory."""
    if tensor.dtype.kind == "f" and tensor.size and np.isnan(tensor.max()):
        raise InputError("the tensor holds NaN; check the model's input")


def best_first(scores: Array, most: int) -> Array:
    """Give the positions of the `most` highest floats in a vector. Of equal ones, the earlier comes first."""
    if most >= len(scores):
        return np.argsort(-scores, kind="stable")
    contenders = np.flatnonzero(scores >= np.partition(scores, -most)[-most])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:most]]


def as_tensor(given: Any, dtype: str | None) -> Array:
    """Any array-like value as a contiguous array in native byte order.

    An array that is so already is borrowed, read-only. `dtype` applies only to values that have none, such as lists.
    """
    if isinstance(given, Typed) and not isinstance(given.type, TensorType):
        raise InputError(f"needs a tensor, but got {given.type}")
    if dtype == STRING:
        return _as_strings(given)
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


def _as_strings(given: Any) -> Array:
    """Text or UTF-8 bytes, in an array or in nested lists, as a new array of `str` objects."""
    try:
        strings = np.array(given, object, order="C")
        elements = strings.reshape(-1)
        for index, element in enumerate(elements):
            if not isinstance(element, str | bytes):
                raise ValueError(f"it holds {type(element).__name__}")
            if isinstance(element, bytes):
                elements[index] = element.decode()
            elif not element.isascii():
                element.encode()  # Engines take UTF-8, which has no lone surrogates.
    except ValueError as error:
        raise InputError(f"needs evenly nested text in UTF-8, for a string tensor, but {error}") from None
    return strings
