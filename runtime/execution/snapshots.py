"""Copies of the inputs that `map` reads ahead. A camera may refill its buffer as soon as it is asked for more."""

from __future__ import annotations

import array
import copy
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from tightrope.schemas.values import Typed, size_of

_CPU = 1  # DLPack's number for it.


def may_be_refilled(items: Iterable[Any]) -> bool:
    """Say whether reading the next item could change an earlier one. A plain container holds them all at once."""
    return type(items) not in (list, tuple, set, frozenset, range, deque, np.ndarray)


def snapshot(value: Any) -> Any:
    """Give a copy of a value whose memory its maker could reuse, and any other value as it is."""
    try:
        return _copy_of(value)
    except (ValueError, TypeError, OSError, BufferError, RuntimeError):
        return value  # It cannot be read, so the pipeline will fail this item and say why.


def _copy_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(_copy_of, value))
    if isinstance(value, bytearray | array.array):
        return copy.copy(value)
    if isinstance(value, memoryview):
        is_bytes = value.ndim == 1 and value.format == "B"
        return memoryview(value.tobytes()) if is_bytes else np.array(value)
    if _is_pil_image(value):
        # One with tiles to read is still in its file, where only seeking to another frame could change it.
        is_in_its_file = getattr(value, "tile", None) and not getattr(value, "is_animated", False)
        return value if is_in_its_file else value.copy()
    if _is_foreign_array(value):
        return (np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)).copy()
    return value


def snapshot_bytes(value: Any) -> int:
    """Give the memory that `snapshot` of the value keeps alive."""
    if _is_pil_image(value):
        return 4 * int(value.width) * int(value.height)
    if isinstance(value, memoryview) or _is_foreign_array(value):
        return int(getattr(value, "nbytes", 0))
    return size_of(value)


def _is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # If it was never imported, nothing can be one.
    return module is not None and isinstance(value, module.Image)


def _is_foreign_array(value: Any) -> bool:
    """Say whether the value is another library's tensor in the host's memory."""
    if isinstance(value, Typed | np.ndarray | np.generic):
        return False
    if hasattr(value, "__dlpack_device__"):
        return bool(value.__dlpack_device__()[0] == _CPU)
    return hasattr(value, "__array__")
