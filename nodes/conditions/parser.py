"""From a condition's text to its terms."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tightrope.nodes.conditions.terms import (
    ORDERINGS,
    Comparison,
    Condition,
    Length,
    Listed,
    LiteralTerm,
    Logic,
    Reference,
    Term,
)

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
        """Pass these words if they come next, and tell whether they did."""
        ahead = self.tokens[self.position : self.position + len(words)]
        found = tuple(token.text for token in ahead) == words
        if found:
            self.position += len(words)
        return found

    def take_sign(self) -> str | None:
        """Pass a comparison's sign and return it, if one comes next."""
        for sign in (*ORDERINGS, "==", "!=", "in", "not in"):
            if self.take(*sign.split()):
                return sign
        return None

    def since(self, start: int) -> str:
        """Give the text from `start` up to the next token."""
        return self.text[start : self.next.start].strip()

    def unexpected(self, wanted: str) -> ValueError:
        kind, text, start = self.next
        if kind == "end":
            return ValueError(f"the condition stops short at column {start + 1}; expected {wanted}")
        hint = _HINTS.get(text[0] if kind == "number" else text, f"expected {wanted}")
        return ValueError(f"unexpected {text!r} at column {start + 1} of the condition; {hint}")

    def either(self, depth: int) -> Term:
        """Parse a whole condition, or one in brackets."""
        return self.joined("or", any, lambda: self.joined("and", all, lambda: self.negation(depth)))

    def joined(self, word: str, combine: Callable[[Iterator[bool]], bool], part: Callable[[], Term]) -> Term:
        """Parse one or more parts with `word` between them."""
        start, terms = self.next.start, [part()]
        while self.take(word):
            terms.append(part())
        return terms[0] if len(terms) == 1 else Logic(self.since(start), combine, tuple(terms))

    def negation(self, depth: int) -> Term:
        start = self.next.start
        if depth > MOST_NESTING:
            raise ValueError(f"the condition nests more than {MOST_NESTING} deep at column {start + 1}; flatten it")
        if not self.take("not"):
            return self.comparisons(depth)
        term = self.negation(depth + 1)
        return Logic(self.since(start), lambda truths: not any(truths), (term,))

    def comparisons(self, depth: int) -> Term:
        start, left = self.next.start, self.operand(depth)
        links: list[Term] = []
        while sign := self.take_sign():
            right = self.operand(depth)
            if links and not isinstance(left, LiteralTerm | Reference | Length):
                # The middle of a chain is evaluated twice, which nesting would make exponential.
                raise ValueError(f"the comparisons from column {start + 1} cannot be chained; join them with `and`")
            links.append(Comparison(f"{left.source} {sign} {right.source}", left, sign, right))
            left = right
        if len(links) > 1:
            return Logic(self.since(start), all, tuple(links))
        return links[0] if links else left

    def operand(self, depth: int) -> Term:
        start = self.next.start
        if self.take("len", "("):
            measured = self.atom()
            self.close(")")
            return Length(self.since(start), measured)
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
        return Listed(self.since(start), tuple(elements))

    def close(self, bracket: str) -> None:
        if not self.take(bracket):
            raise self.unexpected(f"`{bracket}`")

    def atom(self) -> Term:
        kind, text, _ = self.next
        if kind in ("sign", "end") or text in _KEYWORDS:
            raise self.unexpected("a reference, a number or quoted text")
        self.position += 1
        if kind == "number":
            return LiteralTerm(text, int(text) if text.lstrip("+-").isdigit() else float(text))
        if kind == "text":
            return LiteralTerm(text, re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]))
        if text in _CONSTANTS:
            return LiteralTerm(text, _CONSTANTS[text])
        return Reference(text, self.references.setdefault(text, len(self.references)))


def parse_condition(text: str) -> Condition:
    """Parse the text of a `when` or a `keep`. Raises ValueError, naming the column."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the condition has {len(text)} characters, and the most is {MOST_CHARACTERS}")
    parser = _Parser(text)
    root = parser.either(depth=0)
    if parser.next.kind != "end":
        raise parser.unexpected("a comparison, `and` or `or`")
    return Condition(tuple(parser.references), root)
