"""Reading what a model's folder holds: its JSON files, and safetensors one tensor at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightrope.schemas.errors import PipelineError

Config = dict[str, Any]
Floats = NDArray[np.float32]

# numpy has no bfloat16, so those are read as their bits.
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def read_json(path: Path) -> Config:
    """Read a file that must hold one JSON object."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise PipelineError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise PipelineError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True, slots=True)
class _StoredTensor:
    path: Path
    offset: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """A checkpoint reads tensors from safetensors files. It does not map them, since mapped pages stay resident."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors = {_current_name(name): stored for path in files for name, stored in _read_header(path).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """Give a tensor's shape without reading it."""
        if name not in self._tensors:
            raise PipelineError(f"the weights have no tensor {name!r}, which the model in config.json needs")
        return self._tensors[name].shape

    def read(self, name: str, rows: range | None = None) -> Floats:
        """Give a tensor, or some of its rows, as a new float32 array, which the caller may change."""
        shape = self.shape(name)
        stored = self._tensors[name]
        if stored.dtype not in _STORED_AS:
            raise PipelineError(f"{stored.path}: {name!r} is {stored.dtype}; only {', '.join(_STORED_AS)} can be read")
        dtype, count = np.dtype(_STORED_AS[stored.dtype]), math.prod(stored.shape)
        if count * dtype.itemsize != stored.size_bytes:
            raise PipelineError(f"{stored.path} is damaged: {name!r} has {stored.size_bytes} bytes for {count} values")
        offset = stored.offset
        if rows is not None:
            offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = (len(rows), *shape[1:])
        values = np.fromfile(stored.path, dtype, math.prod(shape), offset=offset).reshape(shape)
        if stored.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


def _current_name(name: str) -> str:
    """Early BERT checkpoints have TensorFlow's names for two tensors."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _read_header(path: Path) -> dict[str, _StoredTensor]:
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(file_bytes - 8, _MAX_HEADER_BYTES):
                raise ValueError("it does not start with a whole header")
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            if end > file_bytes:
                raise ValueError(f"it is cut short: {name!r} ends at byte {end} of {file_bytes}")
            tensors[name] = _StoredTensor(path, start, end - start, entry["dtype"], tuple(entry["shape"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise PipelineError(f"cannot read {path} as safetensors: {error}") from error
    return tensors
