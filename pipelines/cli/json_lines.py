"""One line of strict JSON for each item, written piece by piece so that a large tensor never becomes one list."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import Array

if TYPE_CHECKING:
    from tightrope.cli.items import Label
    from tightrope.cli.job import Result

_BLOCK = 1024  # How many of a tensor's elements are Python objects at once.


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, label: Label, result: Result) -> None:
        failed = isinstance(result, TightropeError)
        self._file.write(line_start(label, failed=failed))
        self._file.writelines(piece.encode() for piece in _pieces(str(result) if failed else result))
        self._file.write(b"}\n")
        self._file.flush()


def line_start(label: Label, *, failed: bool) -> bytes:
    """All that comes before the outputs or the message. It is ASCII, so even an undecodable file name survives."""
    frame = {} if label.frame is None else {"frame": label.frame, "time": label.time}
    head = "".join(_pieces({"input": label.input, **frame})).removesuffix("}")
    return f'{head}, "{"error" if failed else "outputs"}": '.encode()


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, float):
        yield json.dumps(value) if math.isfinite(value) else "null"
    elif value is None or isinstance(value, str | int):
        yield json.dumps(value)
    elif isinstance(value, Mapping):
        yield "{"
        for index, (name, each) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(str(name))}: "
            yield from _pieces(each)
        yield "}"
    elif isinstance(value, list | tuple | set | frozenset):
        yield from _listed(value)
    elif hasattr(value, "__array__"):
        yield from _tensor(np.asarray(value))
    else:  # A Python node may return anything.
        yield json.dumps(str(value))


def _listed(values: Iterable[Any]) -> Iterator[str]:
    yield "["
    for index, each in enumerate(values):
        if index:
            yield ", "
        yield from _pieces(each)
    yield "]"


def _tensor(array: Array) -> Iterator[str]:
    if array.ndim == 0:
        item = array.item()
        yield from _pieces(float(item) if isinstance(item, np.floating) else item)
    elif array.dtype.kind not in "biuf" or array.itemsize > 8 or not array.size or array[0].size > _BLOCK:
        yield from _listed(array)
    else:
        rows = _BLOCK // array[0].size
        for start in range(0, len(array), rows):
            block = array[start : start + rows]
            if not (finite := np.isfinite(block)).all():
                block = np.where(finite, block.astype(object), np.array(None))
            yield (", " if start else "[") + json.dumps(block.tolist())[1:-1]
        yield "]"
