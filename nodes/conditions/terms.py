"""The parts of a parsed condition. Each can check its types, and compute its value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import type_of

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True, slots=True)
class Term:
    """A part of a condition. Its methods take a type or a value for each reference in the whole condition."""

    source: str  # As written, for messages.

    def type(self, types: Sequence[Type]) -> Type:
        """Give the term's type. Raises ValueError if it can never be computed."""
        raise NotImplementedError

    def value(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def check_truth(self, types: Sequence[Type]) -> None:
        """Raise ValueError if the term cannot stand as true or false."""
        _scalar_type(self.type(types), self.source)

    def is_true(self, values: Sequence[Any]) -> bool:
        return bool(_scalar(self.value(values), self.source))


@dataclass(frozen=True, slots=True)
class LiteralTerm(Term):
    """A number, quoted text, true, false or null."""

    constant: float | str | None

    def type(self, types: Sequence[Type]) -> Type:
        return type_of(self.constant)

    def value(self, values: Sequence[Any]) -> Any:
        return self.constant


@dataclass(frozen=True, slots=True)
class Reference(Term):
    """The value of an input or a node, by its position among the condition's references."""

    position: int

    def type(self, types: Sequence[Type]) -> Type:
        return types[self.position]

    def value(self, values: Sequence[Any]) -> Any:
        return values[self.position]


@dataclass(frozen=True, slots=True)
class Listed(Term):
    """A list in square brackets."""

    elements: tuple[Term, ...]

    def type(self, types: Sequence[Type]) -> Type:
        kinds = {_scalar_type(element.type(types), element.source) for element in self.elements}
        return ListType(kinds.pop() if len(kinds) == 1 else UNKNOWN)

    def value(self, values: Sequence[Any]) -> Any:
        return [element.value(values) for element in self.elements]


@dataclass(frozen=True, slots=True)
class Length(Term):
    """A call of `len`."""

    of: Term

    def type(self, types: Sequence[Type]) -> Type:
        given = self.of.type(types)
        has_axes = isinstance(given, TensorType) and given.shape != ()
        if not (has_axes or given == UNKNOWN or isinstance(given, ListType | TextType | RecordType)):
            raise ValueError(
                f"`{self.of.source}` is {given}, which has no length; len() takes a list, text or a tensor"
            )
        return NumberType()

    def value(self, values: Sequence[Any]) -> Any:
        given = self.of.value(values)
        try:
            return None if given is None else len(given)
        except TypeError:
            raise InputError(f"`{self.of.source}` is {type_of(given)}, which has no length") from None


@dataclass(frozen=True, slots=True)
class Logic(Term):
    """Terms that are joined by `and` or `or`, or one under `not`."""

    combine: Callable[[Iterator[bool]], bool]
    terms: tuple[Term, ...]

    def type(self, types: Sequence[Type]) -> Type:
        for term in self.terms:
            term.check_truth(types)
        return NumberType()

    def value(self, values: Sequence[Any]) -> Any:
        return self.combine(term.is_true(values) for term in self.terms)


@dataclass(frozen=True, slots=True)
class Comparison(Term):
    """Two terms with a sign between them, such as `<`, `==` or `not in`."""

    left: Term
    sign: str
    right: Term

    def type(self, types: Sequence[Type]) -> Type:
        if self.sign in ("==", "!=") and self._has_null:
            self.left.type(types)
            self.right.type(types)
            return NumberType()
        left, right = _scalar_type(self.left.type(types), self.left.source), self.right.type(types)
        if self.sign.endswith("in"):
            works = _alike(left, self._member_type(right))
        else:
            right = _scalar_type(right, self.right.source)
            kinds = (NumberType, TextType) if self.sign in ORDERINGS else (NumberType, TextType, ListType, RecordType)
            works = _alike(left, right) and all(side == UNKNOWN or isinstance(side, kinds) for side in (left, right))
        if self.sign in ORDERINGS and self._has_null:
            raise ValueError(f"`{self.source}` is never true; compare with null by == or !=")
        if not works:
            raise ValueError(self._clash(left, right))
        return NumberType()

    def value(self, values: Sequence[Any]) -> Any:
        left, right = self.left.value(values), self.right.value(values)
        if self.sign.endswith("in"):
            return self._contains(right, _scalar(left, self.left.source)) == (self.sign == "in")
        if self.sign not in ORDERINGS:
            return self._equal(left, right) == (self.sign == "==")
        left, right = _scalar(left, self.left.source), _scalar(right, self.right.source)
        if left is None or right is None:
            return False
        if not any(isinstance(left, kind) and isinstance(right, kind) for kind in (int | float, str)):
            raise InputError(self._clash(type_of(left), type_of(right)))
        return ORDERINGS[self.sign](left, right)

    @property
    def _has_null(self) -> bool:
        return any(isinstance(side, LiteralTerm) and side.constant is None for side in (self.left, self.right))

    def _member_type(self, container: Type) -> Type:
        if isinstance(container, ListType):
            return _scalar_type(container.element, f"{self.right.source}.0")
        if isinstance(container, TensorType):
            return NumberType()
        if isinstance(container, TextType | RecordType):
            return TextType()
        if container != UNKNOWN:
            raise ValueError(f"`{self.right.source}` is {container}; after `in` comes a list, such as [1, 2], or text")
        return UNKNOWN

    def _equal(self, left: Any, right: Any) -> bool:
        if left is None or right is None:
            return left is right
        if isinstance(left, list | tuple) and isinstance(right, list | tuple):
            return len(left) == len(right) and all(map(self._equal, left, right))
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            return left.keys() == right.keys() and all(self._equal(left[name], right[name]) for name in left)
        return bool(_scalar(left, self.left.source) == _scalar(right, self.right.source))

    def _contains(self, container: Any, member: Any) -> bool:
        if isinstance(container, list | tuple):
            return any(self._equal(member, element) for element in container)
        if container is None or member is None:
            return False
        if isinstance(container, np.ndarray) and isinstance(member, int | float):
            return bool((container == member).any())
        if isinstance(container, str | Mapping) and isinstance(member, str):
            return member in container
        raise InputError(self._clash(type_of(member), type_of(container)))

    def _clash(self, left: Type, right: Type) -> str:
        other = f"a list in which each is {right.element}" if isinstance(right, ListType) else right
        return (
            f"`{self.source}` cannot work: `{self.left.source}` is {left} and `{self.right.source}` is {other}; "
            "compare numbers with numbers, and text with quoted text"
        )


def _alike(left: Type, right: Type) -> bool:
    return UNKNOWN in (left, right) or type(left) is type(right)


def _not_one_number(tensor: Type, source: str) -> str:
    return f"`{source}` is {tensor}, not one number; reduce it first, with `top_k` or `mean`"


def _scalar_type(given: Type, source: str) -> Type:
    """Give the type that `_scalar` gives. Raises ValueError for a tensor with several elements."""
    if not isinstance(given, TensorType):
        return given
    if any(dim not in (1, None) for dim in given.shape or ()):
        raise ValueError(_not_one_number(given, source))
    return NumberType()


def _scalar(value: Any, source: str) -> Any:
    """Return a tensor's sole element, or any other value as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.size != 1:
        raise InputError(_not_one_number(type_of(value), source))
    return value.item()


@dataclass(frozen=True, slots=True)
class Condition:
    """A parsed condition. `check` and `holds` take a type or a value for each of `references`, in that order."""

    references: tuple[str, ...]
    _root: Term

    def check(self, types: Sequence[Type]) -> None:
        """Raise ValueError for a comparison that can never work."""
        self._root.check_truth(types)

    def holds(self, values: Sequence[Any]) -> bool:
        """Test real values. An ordering with null is false. Raises InputError for what cannot be compared."""
        return self._root.is_true(values)

    def __str__(self) -> str:
        return self._root.source
