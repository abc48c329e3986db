"""Small rules that the ops share when they are written as ONNX text, for a device."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np

from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.types import TensorType, Type

FLOATS = ("float32", "float16")


def is_lowerable(given: Type, dtypes: tuple[str, ...] = FLOATS) -> TypeGuard[TensorType]:
    """Tell whether a device can take this type. They agree on few element types, and need the rank declared."""
    return isinstance(given, TensorType) and given.dtype in dtypes and given.shape is not None


def constant(name: str, values: Any, kind: str = "float") -> str:
    """Write the node that defines `name` as these values, of the ONNX element type `kind`."""
    array = np.asarray(values, np.float32 if kind == "float" else kind)
    listed = ", ".join(f"{number:.9e}" if kind == "float" else str(number) for number in array.ravel().tolist())
    shape = str(list(array.shape)) if array.ndim else ""
    return f"{name} = Constant<value = {kind}{shape} {{{listed}}}>()"


def cast(name: str, source: str, dtype: str | None = "float32") -> str:
    """Write the node that defines `name` as `source` in another type. An engine drops a cast that changes nothing."""
    return f"{name} = Cast<to = {DTYPES[str(dtype)].onnx}>({source})"


def lines(*nodes: str) -> str:
    """Join nodes into the body of a graph."""
    return "\n".join(nodes)
