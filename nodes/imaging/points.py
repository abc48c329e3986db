"""Coordinates given to a port, either bare or as a field of a record."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tightrope.nodes.base import Mismatch
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, ListType, RecordType, TensorType, Type
from tightrope.schemas.values import Array


def expect_coordinates(given: Type, port: str, fields: tuple[str, ...], forms: str) -> None:
    """Raise Mismatch unless the type may be points, or a record with one of `fields`. `forms` describes them."""
    if isinstance(given, ListType) and isinstance(given.element, RecordType):
        raise Mismatch(f"needs {forms}", port, advice="use `for_each` to take a list's elements one at a time")
    if isinstance(given, RecordType):
        fits = not given.fields or any(name in given.fields for name in fields)
    else:
        fits = isinstance(given, ListType | TensorType) or given == UNKNOWN
    if not fits:
        raise Mismatch(f"needs {forms}", port)


def coordinates(value: object, port: str, fields: tuple[str, ...], counts: tuple[int, ...], forms: str) -> Array:
    """Give points [count, 2], from a value that holds them or from the first of its `fields` that is set."""
    if isinstance(value, Mapping):
        value = next((value[name] for name in fields if value.get(name) is not None), None)
    try:
        numbers = np.asarray(value, np.float64).squeeze()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if not any(numbers.shape in ((count, 2), (2 * count,)) for count in counts):
        raise InputError(f"`{port}` must be {forms}")
    if not np.isfinite(numbers).all():
        raise InputError(f"`{port}` has a coordinate that is not finite: {numbers.tolist()}")
    return numbers.reshape(-1, 2)
