"""The type of a part of a value: a field of a record, or an element of a list or tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.types import UNKNOWN, ListType, RecordType, TensorType, Type


class NoSuchPart(ValueError):
    """A value of this type cannot have the field or element that was asked for."""


def type_at(whole: Type, path: Sequence[str | int], head: str = "it") -> Type:
    """Give the type of what `path` leads to. `head` is what a message should call the whole value."""
    for part in path:
        if whole == UNKNOWN:
            break
        whole = _type_of_part(whole, part, head)
        head = f"{head}.{part}"
    return whole


def _type_of_part(whole: Type, part: str | int, head: str) -> Type:
    if isinstance(whole, RecordType):
        if str(part) not in whole.fields:
            raise NoSuchPart(f"{head!r} has no field {str(part)!r}{did_you_mean(str(part), whole.fields)}")
        return whole.fields[str(part)]
    if isinstance(whole, ListType) and isinstance(part, int):
        if whole.most is not None and not -whole.most <= part < whole.most:
            raise NoSuchPart(f"{head!r} holds at most {whole.most} elements, so it has none at {part}")
        return whole.element
    if isinstance(whole, TensorType) and isinstance(part, int) and whole.shape != ():
        if whole.shape and whole.shape[0] is not None and not -whole.shape[0] <= part < whole.shape[0]:
            raise NoSuchPart(f"{head!r} is {whole}, so it has nothing at {part}")
        return TensorType(whole.dtype, whole.shape and whole.shape[1:])
    hint = f"; take an element first, as in {head}.0.{part}" if isinstance(whole, ListType) else ""
    raise NoSuchPart(f"{head!r} is {whole}, which has no {part!r}{hint}")
