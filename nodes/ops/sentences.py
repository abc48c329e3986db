"""The `sentences` op."""

from __future__ import annotations

import bisect
import itertools
import re
import sys
from collections.abc import Iterator

from pydantic import Field

from tightrope.nodes.base import Contract, Op, expect
from tightrope.schemas.types import ListType, TextType, Type

_END = re.compile(
    r"""(?P<stop>[.!?\u2026\u061f\u0964])["'\u2019\u201d\u00bb)\]*]*+\s++(?=\S)"""
    r"""|[\u3002\uff01\uff1f][\u300d\u300f\u201d\uff09]*+(?=[^\u3002\uff01\uff1f])"""  # No space follows these.
    r"""|\n(?=[^\S\n]*+(?:\n|(?:[-*\u2022]|\d{1,3}[.)])\s))"""  # A blank line, or an item of a list.
)
_BEFORE_A_NAME = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Sr|Jr|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d{1,3})$")
_LONGEST_ABBREVIATION = 8
_PAUSES = (re.compile(r"[,;:\u2014]\s|[\u3001\uff0c\uff1b]"), re.compile(r"\s"))
_DIGIT_LENGTH = 7  # Spoken, a digit is a word.
_BYTES_PER_CHARACTER = 48


class Sentences(Op):
    """Divide text into a list of its sentences. Of a growing text, each is given as soon as the next has begun."""

    max_length: int | None = Field(default=None, ge=2 * _DIGIT_LENGTH)
    """Divide a longer sentence further, at a comma if possible, into parts of up to this many characters. A digit
    counts as seven, since it takes as long to say."""

    def contract(self, text: Type) -> Contract:
        expect(text, TextType)
        return Contract(ListType(TextType()))

    def cost(self, text: str) -> int:
        return sys.getsizeof(text) + _BYTES_PER_CHARACTER * len(text)

    def run(self, text: str) -> list[str]:
        return self._divided(list(_sentences(text)))

    def run_partial(self, text: str) -> list[str]:
        return self._divided(list(_sentences(text))[:-1])

    def _divided(self, sentences: list[str]) -> list[str]:
        tidy = (" ".join(sentence.split()) for sentence in sentences)
        parts = (part for sentence in tidy for part in _parts(sentence, self.max_length))
        return list(filter(None, map(str.strip, parts)))


def _sentences(text: str) -> Iterator[str]:
    """Give the sentences as they stand. The last is whatever follows the last end, and may be empty."""
    start = 0
    for end in _END.finditer(text):
        before = text[max(start, end.start() - _LONGEST_ABBREVIATION) : end.start()]
        if end["stop"] and text[end.end()].islower():
            continue
        if end["stop"] == "." and _BEFORE_A_NAME.search(before):
            continue
        yield text[start : end.end()]
        start = end.end()
    yield text[start:]


def _parts(sentence: str, most: int | None) -> Iterator[str]:
    start = 0
    while most:
        window = sentence[start : start + most + 1]
        lengths = list(itertools.accumulate(_DIGIT_LENGTH if character.isdigit() else 1 for character in window))
        fitting = bisect.bisect_right(lengths, most)
        if fitting == len(window):
            break
        places = ([found.end() for found in pause.finditer(window, fitting // 4, fitting)] for pause in _PAUSES)
        length = next((ends[-1] for ends in places if ends), fitting)
        yield window[:length]
        start += length
    yield sentence[start:]
