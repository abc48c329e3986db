"""Strict JSON for any result, piece by piece, so that a large tensor never becomes one list."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tightrope.schemas.errors import InputError, TightropeError
from tightrope.schemas.values import Array, Mask

_BLOCK = 1024  # How many of a tensor's elements are Python objects at once.
_TEXT_BLOCK = 8192  # How many of a string's characters are escaped at once. One may become twelve.
_DEEPEST = 200  # Each level takes frames of Python's stack, here and in the program that reads the JSON.
_NUMERIC_KINDS = "biuf"


def writable(result: Mapping[str, Any] | TightropeError) -> Mapping[str, Any] | TightropeError:
    """Give the result, or an error in its place if `json_pieces` would fail partway through it.

    A custom op may return anything. With this check its item fails alone, before any of the text has been sent.
    """
    if isinstance(result, TightropeError):
        return result
    for name, value in result.items():
        try:
            _try_out(value, 0)
        except Exception as error:  # It comes from the value's own methods.
            return InputError(f"the output {name!r} cannot be written: {type(error).__name__}: {error}")
    return result


def _try_out(value: Any, depth: int) -> None:
    if value is None or isinstance(value, str | float | Mask):
        return
    if depth > _DEEPEST:
        raise ValueError(f"it contains itself, or is nested more than {_DEEPEST} levels deep")
    if isinstance(value, Mapping):
        for name, field in value.items():
            str(name)
            _try_out(field, depth + 1)
    elif isinstance(value, list | tuple | set | frozenset):
        for element in value:
            _try_out(element, depth + 1)
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            for element in array.flat:
                _try_out(element, depth + 1)
    else:
        str(value)


def json_pieces(value: Any) -> Iterator[str]:
    """Give a value's JSON in short pieces of ASCII. NaN and infinities are null, and an unknown object is its `str`."""
    if isinstance(value, float):
        yield json.dumps(value) if math.isfinite(value) else "null"
    elif isinstance(value, str):
        yield from _text(value)
    elif value is None or isinstance(value, int):
        yield json.dumps(value)
    elif isinstance(value, Mapping):
        yield "{"
        for index, (name, field) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(str(name))}: "
            yield from json_pieces(field)
        yield "}"
    elif isinstance(value, list | tuple | set | frozenset):
        yield from _listed(value)
    elif isinstance(value, Mask):
        yield from _listed(_mask_rows(value))
    elif hasattr(value, "__array__"):
        yield from _tensor(np.asarray(value))
    else:
        yield from _text(str(value))


def _text(text: str) -> Iterator[str]:
    if len(text) <= _TEXT_BLOCK:
        yield json.dumps(text)
        return
    yield '"'
    for start in range(0, len(text), _TEXT_BLOCK):
        yield json.dumps(text[start : start + _TEXT_BLOCK])[1:-1]
    yield '"'


def _listed(elements: Iterable[Any]) -> Iterator[str]:
    yield "["
    for index, element in enumerate(elements):
        if index:
            yield ", "
        yield from json_pieces(element)
    yield "]"


def _mask_rows(mask: Mask) -> Iterator[Array]:
    """Give a mask a row at a time, since it is not stored whole. 0 and 1 are shorter than false and true."""
    for top in range(mask.height):
        yield mask.rows(top, top + 1)[0].astype(np.uint16)


def _tensor(array: Array) -> Iterator[str]:
    if array.ndim == 0:
        element = array.item()
        yield from json_pieces(float(element) if isinstance(element, np.floating) else element)
        return
    has_plain_numbers = array.dtype.kind in _NUMERIC_KINDS and array.itemsize <= 8
    if not has_plain_numbers or not array.size or array[0].size > _BLOCK:
        yield from _listed(array)
        return
    rows = _BLOCK // array[0].size
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        is_finite = np.isfinite(block)
        if not is_finite.all():
            block = np.where(is_finite, block.astype(object), np.array(None))
        yield (", " if start else "[") + json.dumps(block.tolist())[1:-1]
    yield "]"
