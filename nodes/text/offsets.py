"""Where each token lies in its text.

The tokenizers library gives only ids. So each token is decoded again and matched against the text, ignoring what a
normaliser may have changed: case, accents, spaces and compatibility forms.
"""

from __future__ import annotations

import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

Span = tuple[int, int]

_NOWHERE = (0, 0)
_IGNORED_CATEGORIES = ("Mn", "Cc", "Cf", "Co", "Zs", "Zl", "Zp")


class Aligner:
    """Finds the characters that each of one tokenizer's tokens came from."""

    def __init__(self, tokenizer: CompiledTokenizer) -> None:
        self._tokenizer = tokenizer
        self._template_ids = frozenset(tokenizer.encode(("", ""), padding=None, truncation=None).ids)
        with_template = tokenizer.encode("a", padding=None, truncation=None).ids
        self._leading = next((index for index, id_ in enumerate(with_template) if id_ not in self._template_ids), 0)

    def offsets(self, ids: Sequence[int], texts: Sequence[str]) -> list[Span]:
        """Give each token's start and end in the text, or in the one of a pair that it is from."""
        cursors = [_Cursor(text) for text in texts]
        cursor = cursors[0]
        spans = [_NOWHERE] * len(ids)
        pieces = list(self._pieces(ids))
        for number, (first, last, piece) in enumerate(pieces):
            if last < self._leading:
                continue
            span = cursor.take(piece) or cursor.take(piece.removeprefix("##"))  # A file may have no decoder.
            if span is None and ids[last] in self._template_ids:
                cursor = cursors[-1]
                continue
            following = pieces[number + 1][2] if number + 1 < len(pieces) else ""
            spans[first : last + 1] = [span or cursor.take_unknown(following)] * (last + 1 - first)
        return spans

    def _pieces(self, ids: Sequence[int]) -> Iterator[tuple[int, int, str]]:
        """Give each piece of text with its first and last token. Tokens that each hold part of a letter share one."""
        stream, first = self._tokenizer.decode_stream(), 0
        for index, token in enumerate(ids):
            piece = stream.step(token)
            if piece is not None:
                yield first, index, piece
                first = index + 1


class _Cursor:
    """Reads a text from its start, piece by piece."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._left_over = ""  # What no piece has taken yet of the last character, such as the "i" of a ligature.

    def take(self, piece: str) -> Span | None:
        """Pass over the piece if it comes next, and give its span without the spaces around it."""
        text, start, bare = self._text, self._position, piece.strip()
        while start < len(text) and text[start].isspace():
            start += 1
        if bare and not self._left_over and text[start : start + len(bare)].lower() == bare.lower():
            self._position = start + len(bare)
            return start, self._position
        return self._take_folded("".join(map(_folded, bare)))

    def _take_folded(self, wanted: str) -> Span | None:
        text, read = self._text, self._left_over
        start = self._position - 1 if read else self._next_visible(self._position)
        if not wanted:
            return self._position, self._position
        end = self._position if read else start
        while len(read) < len(wanted) and end < len(text):
            read += _folded(text[end])
            end += 1
        if not read.startswith(wanted):
            return None
        self._left_over = read[len(wanted) :]
        self._position = end
        return start, end

    def take_unknown(self, following: str) -> Span:
        """Pass over what a token such as [UNK] stands for: a word, or the part of one before the piece that follows."""
        text = self._text
        start = self._next_visible(self._position)
        continues_word = following and not following[0].isspace()
        if continues_word and text[self._position : start].strip() and text.startswith(following, start):
            start, end = start - 1, start  # It stands for a control character.
        else:
            end = min(start + 1, len(text))
            while end < len(text) and is_in_one_word(text[end - 1], text[end]):
                end += 1
            if continues_word and (found := text.find(following, start + 1, end + len(following))) >= 0:
                end = found
        self._position, self._left_over = end, ""
        return start, end

    def _next_visible(self, position: int) -> int:
        while position < len(self._text) and not _folded(self._text[position]):
            position += 1
        return position


@lru_cache(maxsize=512)
def _folded(character: str) -> str:
    """Give what is left of a character that every normaliser would keep. It may be nothing, or several letters."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(part for part in parts if unicodedata.category(part) not in _IGNORED_CATEGORIES and part != "\ufffd")


def is_in_one_word(first: str, second: str) -> bool:
    """Say whether two neighbouring characters are of one word. Punctuation marks and ideographs stand alone."""
    return not (_stands_alone(first) or _stands_alone(second))


def _stands_alone(character: str) -> bool:
    if character.isspace() or character in string.punctuation or unicodedata.category(character).startswith("P"):
        return True
    return unicodedata.name(character, "").startswith(("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH"))
