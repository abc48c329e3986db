"""Strict JSON for any result, piece by piece, so that a large tensor never becomes one list."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tightrope.schemas.values import Array

_BLOCK = 1024  # How many of a tensor's elements are Python objects at once.


def json_pieces(value: Any) -> Iterator[str]:
    if isinstance(value, float):
        yield json.dumps(value) if math.isfinite(value) else "null"
    elif value is None or isinstance(value, str | int):
        yield json.dumps(value)
    elif isinstance(value, Mapping):
        yield "{"
        for index, (name, each) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(str(name))}: "
            yield from json_pieces(each)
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
        yield from json_pieces(each)
    yield "]"


def _tensor(array: Array) -> Iterator[str]:
    if array.ndim == 0:
        item = array.item()
        yield from json_pieces(float(item) if isinstance(item, np.floating) else item)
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
