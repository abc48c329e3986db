"""Small rules that the ops share when they are written as ONNX text, for a device."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np

from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.types import TensorType, Type

FLOATS = ("float32", "float16")


def is_lowerable(given: Type, dtypes: tuple[str, ...] = FLOATS) -> TypeGuard[TensorType]:
    """Devices agree only on a few element types, and a graph must declare its rank."""
    return isinstance(given, TensorType) and given.dtype in dtypes and given.shape is not None


def constant(name: str, values: Any, kind: str = "float") -> str:
    array = np.asarray(values, np.float32 if kind == "float" else kind)
    listed = ", ".join(f"{each:.9e}" if kind == "float" else str(each) for each in array.ravel().tolist())
    shape = str(list(array.shape)) if array.ndim else ""
    return f"{name} = Constant<value = {kind}{shape} {{{listed}}}>()"


def cast(name: str, source: str, dtype: str | None = "float32") -> str:
    """An engine drops a cast that changes nothing."""
    return f"{name} = Cast<to = {DTYPES[str(dtype)].onnx}>({source})"


def lines(*nodes: str) -> str:
    return "\n".join(nodes)
