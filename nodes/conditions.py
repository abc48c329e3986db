"""The conditions of `when` and `keep`. They are parsed into a small tree, and never run as Python."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import type_of

MOST_CHARACTERS = 4096
MOST_NESTING = 32

_TOKEN = re.compile(
    r"""(?P<number>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>[^\W\d][\w-]*(?:\.[\w-]+)*)
      | (?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<sign>[<>=!]=|\S)""",
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = {"and", "or", "not", "in"}
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_HINTS = {
    "=": "compare with ==, !=, <, <=, > or >=",
    "is": "compare with == or !=",
    "&": "write `and`",
    "|": "write `or`",
    "!": "write `not`",
    "[": "pick an element with a dot, as in best.0.score",
    "(": "the only function is len()",
    **dict.fromkeys("\"'", "the quote is never closed"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "write straight quotes"),
    **dict.fromkeys("+-*/%", "conditions do no arithmetic; use a `python` node for that"),
}


@dataclass(frozen=True, slots=True)
class _Term:
    source: str  # As written, for messages.

    def type(self, types: Sequence[Type]) -> Type:
        raise NotImplementedError

    def value(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def check_truth(self, types: Sequence[Type]) -> None:
        _scalar_type(self.type(types), self.source)

    def is_true(self, values: Sequence[Any]) -> bool:
        return bool(_scalar(self.value(values), self.source))


@dataclass(frozen=True, slots=True)
class _Constant(_Term):
    constant: float | str | None

    def type(self, types: Sequence[Type]) -> Type:
        return type_of(self.constant)

    def value(self, values: Sequence[Any]) -> Any:
        return self.constant


@dataclass(frozen=True, slots=True)
class _Reference(_Term):
    position: int

    def type(self, types: Sequence[Type]) -> Type:
        return types[self.position]

    def value(self, values: Sequence[Any]) -> Any:
        return values[self.position]


@dataclass(frozen=True, slots=True)
class _List(_Term):
    elements: tuple[_Term, ...]

    def type(self, types: Sequence[Type]) -> Type:
        kinds = {_scalar_type(each.type(types), each.source) for each in self.elements}
        return ListType(kinds.pop() if len(kinds) == 1 else UNKNOWN)

    def value(self, values: Sequence[Any]) -> Any:
        return [each.value(values) for each in self.elements]


@dataclass(frozen=True, slots=True)
class _Length(_Term):
    of: _Term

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
class _Logic(_Term):
    combine: Callable[[Iterator[bool]], bool]
    terms: tuple[_Term, ...]

    def type(self, types: Sequence[Type]) -> Type:
        for term in self.terms:
            term.check_truth(types)
        return NumberType()

    def value(self, values: Sequence[Any]) -> Any:
        return self.combine(term.is_true(values) for term in self.terms)


@dataclass(frozen=True, slots=True)
class _Comparison(_Term):
    left: _Term
    sign: str
    right: _Term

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
            kinds = (NumberType, TextType) if self.sign in _ORDERINGS else (NumberType, TextType, ListType, RecordType)
            works = _alike(left, right) and all(each == UNKNOWN or isinstance(each, kinds) for each in (left, right))
        if self.sign in _ORDERINGS and self._has_null:
            raise ValueError(f"`{self.source}` is never true; compare with null by == or !=")
        if not works:
            raise ValueError(self._clash(left, right))
        return NumberType()

    def value(self, values: Sequence[Any]) -> Any:
        left, right = self.left.value(values), self.right.value(values)
        if self.sign.endswith("in"):
            return self._contains(right, _scalar(left, self.left.source)) == (self.sign == "in")
        if self.sign not in _ORDERINGS:
            return self._equal(left, right) == (self.sign == "==")
        left, right = _scalar(left, self.left.source), _scalar(right, self.right.source)
        if left is None or right is None:
            return False
        if not any(isinstance(left, kind) and isinstance(right, kind) for kind in (int | float, str)):
            raise InputError(self._clash(type_of(left), type_of(right)))
        return _ORDERINGS[self.sign](left, right)

    @property
    def _has_null(self) -> bool:
        return any(isinstance(side, _Constant) and side.constant is None for side in (self.left, self.right))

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
            return any(self._equal(member, each) for each in container)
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
    if not isinstance(given, TensorType):
        return given
    if any(dim not in (1, None) for dim in given.shape or ()):
        raise ValueError(_not_one_number(given, source))
    return NumberType()


def _scalar(value: Any, source: str) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.size != 1:
        raise InputError(_not_one_number(type_of(value), source))
    return value.item()


@dataclass(frozen=True, slots=True)
class Condition:
    """`check` and `holds` take a type or a value for each of `references`, in that order."""

    references: tuple[str, ...]
    _root: _Term

    def check(self, types: Sequence[Type]) -> None:
        """Raise ValueError for a comparison that can never work."""
        self._root.check_truth(types)

    def holds(self, values: Sequence[Any]) -> bool:
        """An ordering with null is false. Raises InputError for values that cannot be compared."""
        return self._root.is_true(values)

    def __str__(self) -> str:
        return self._root.source


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _Parser:
    """Recursive descent, loosest first: or, and, not, comparisons, operands."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [_Token(str(found.lastgroup), found[0], found.start()) for found in _TOKEN.finditer(text)]
        self.tokens.append(_Token("end", "", len(text)))
        self.position = 0
        self.references: dict[str, int] = {}

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self, *words: str) -> bool:
        ahead = self.tokens[self.position : self.position + len(words)]
        found = tuple(token.text for token in ahead) == words
        self.position += len(words) * found
        return found

    def since(self, start: int) -> str:
        return self.text[start : self.next.start].strip()

    def unexpected(self, wanted: str) -> ValueError:
        kind, text, start = self.next
        if kind == "end":
            return ValueError(f"the condition stops short at column {start + 1}; expected {wanted}")
        hint = _HINTS.get(text[0] if kind == "number" else text, f"expected {wanted}")
        return ValueError(f"unexpected {text!r} at column {start + 1} of the condition; {hint}")

    def either(self, depth: int) -> _Term:
        return self.joined("or", any, lambda: self.joined("and", all, lambda: self.negation(depth)))

    def joined(self, word: str, combine: Callable[[Iterator[bool]], bool], part: Callable[[], _Term]) -> _Term:
        start, terms = self.next.start, [part()]
        while self.take(word):
            terms.append(part())
        return terms[0] if len(terms) == 1 else _Logic(self.since(start), combine, tuple(terms))

    def negation(self, depth: int) -> _Term:
        start = self.next.start
        if depth > MOST_NESTING:
            raise ValueError(f"the condition nests more than {MOST_NESTING} deep at column {start + 1}; flatten it")
        if not self.take("not"):
            return self.comparisons(depth)
        term = self.negation(depth + 1)
        return _Logic(self.since(start), lambda truths: not any(truths), (term,))

    def comparisons(self, depth: int) -> _Term:
        start, left = self.next.start, self.operand(depth)
        links: list[_Term] = []
        while sign := next((s for s in (*_ORDERINGS, "==", "!=", "in", "not in") if self.take(*s.split())), None):
            right = self.operand(depth)
            if links and not isinstance(left, _Constant | _Reference | _Length):
                # The middle of a chain is evaluated twice, which nesting would make exponential.
                raise ValueError(f"the comparisons from column {start + 1} cannot be chained; join them with `and`")
            links.append(_Comparison(f"{left.source} {sign} {right.source}", left, sign, right))
            left = right
        if len(links) > 1:
            return _Logic(self.since(start), all, tuple(links))
        return links[0] if links else left

    def operand(self, depth: int) -> _Term:
        start = self.next.start
        if self.take("len", "("):
            measured = self.atom()
            self.close(")")
            return _Length(self.since(start), measured)
        if self.take("("):
            inner = self.either(depth + 1)
            if self.next.text == ",":
                raise self.unexpected("`)`; a list is written [1, 2]")
            self.close(")")
            return inner
        if not self.take("["):
            return self.atom()
        elements = []
        while not self.take("]"):
            elements.append(self.atom())
            if not self.take(",") and self.next.text != "]":
                raise self.unexpected("`,` or `]`")
        return _List(self.since(start), tuple(elements))

    def close(self, bracket: str) -> None:
        if not self.take(bracket):
            raise self.unexpected(f"`{bracket}`")

    def atom(self) -> _Term:
        kind, text, _ = self.next
        if kind in ("sign", "end") or text in _KEYWORDS:
            raise self.unexpected("a reference, a number or quoted text")
        self.position += 1
        if kind == "number":
            return _Constant(text, int(text) if text.lstrip("+-").isdigit() else float(text))
        if kind == "text":
            return _Constant(text, re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]))
        if text in _CONSTANTS:
            return _Constant(text, _CONSTANTS[text])
        return _Reference(text, self.references.setdefault(text, len(self.references)))


def parse_condition(text: str) -> Condition:
    """Raises ValueError, with the column."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the condition has {len(text)} characters, and the most is {MOST_CHARACTERS}")
    parser = _Parser(text)
    root = parser.either(depth=0)
    if parser.next.kind != "end":
        raise parser.unexpected("a comparison, `and` or `or`")
    return Condition(tuple(parser.references), root)
