"""The `join` op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import PrivateAttr

from tightrope.nodes.base import Context, Contract, Mismatch, Op, expect
from tightrope.schemas.audio import Audio, AudioType
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.types import UNKNOWN, ListType, RecordType, TextType, Type
from tightrope.schemas.values import size_of, type_of

_RATE_OF_NO_SOUND = 16000


class Join(Op):
    """Join a list of texts, of sounds or of lists into one. Null and empty elements are left out."""

    separator: str = " "
    """What goes between texts."""
    field: str | None = None
    """Join this field of a list of records."""

    _element: Type = PrivateAttr(default=UNKNOWN)  # An empty list does not show what it is a list of.

    def bind(self, context: Context) -> Self:
        bound = self.model_copy()
        if context.given and isinstance(context.given[0], ListType):
            element = context.given[0].element
            bound._element = (
                element.fields.get(self.field or "", UNKNOWN) if isinstance(element, RecordType) else element
            )
        return bound

    def contract(self, parts: Type) -> Contract:
        listed = expect(parts, ListType)
        element = listed.element
        if self.field is not None and element != UNKNOWN:
            if not isinstance(element, RecordType):
                raise Mismatch("`field` is for a list of records", instead=f"not of {element}")
            if self.field not in element.fields:
                raise Mismatch(f"there is no field {self.field!r}{did_you_mean(self.field, element.fields)}")
            element = element.fields[self.field]
        if isinstance(element, AudioType):
            is_known = element.samples is not None and listed.most is not None
            return Contract(AudioType((element.samples or 0) * (listed.most or 0) if is_known else None))
        if isinstance(element, ListType):
            return Contract(ListType(element.element))
        if element not in (UNKNOWN, TextType()):
            advice = "name one with `field`" if isinstance(element, RecordType) else ""
            raise Mismatch("needs a list of texts, sounds or lists", instead=f"not of {element}", advice=advice)
        return Contract(element)

    def cost(self, parts: Sequence[Any]) -> int:
        chosen = self._chosen(parts)
        # One wide character makes Python store all of a text in four bytes for each.
        widening = 4 if chosen and isinstance(chosen[0], str) else 1
        return widening * (size_of(chosen) + len(chosen) * len(self.separator))

    def run(self, parts: Sequence[Any]) -> Any:
        chosen = self._chosen(parts)
        kind = type_of(chosen[0]) if chosen else self._element
        if isinstance(kind, ListType) and all(isinstance(part, list | tuple) for part in chosen):
            return [element for part in chosen for element in part]
        if isinstance(kind, AudioType) and all(isinstance(part, Audio) for part in chosen):
            return _joined_sound(chosen)
        if not all(isinstance(part, str) for part in chosen):
            raise InputError(f"needs a list of only texts, only sounds or only lists, but it starts with {kind}")
        return self.separator.join(filter(None, chosen))

    def run_partial(self, parts: Sequence[Any]) -> Any:
        return self.run(parts)

    def _chosen(self, parts: Sequence[Any]) -> list[Any]:
        if not isinstance(parts, list | tuple):
            raise InputError(f"needs a list, not {type_of(parts)}")
        if self.field is not None:
            if not all(part is None or (isinstance(part, Mapping) and self.field in part) for part in parts):
                raise InputError(f"needs a list of records with the field {self.field!r}")
            parts = [part[self.field] for part in parts if part is not None]
        return [part for part in parts if part is not None]


def _joined_sound(parts: Sequence[Audio]) -> Audio:
    if not parts:
        return Audio(np.zeros(0, np.float32), _RATE_OF_NO_SOUND)
    if len(rates := sorted({part.rate for part in parts})) > 1:
        raise InputError(f"cannot join sounds of {rates[0]} and {rates[-1]} samples a second")
    return Audio(np.concatenate([part.samples for part in parts]), parts[0].rate)
