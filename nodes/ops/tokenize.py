"""The `tokenize` op."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import GetPydanticSchema, PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Op, RequireRoom, expect
from tightrope.schemas.errors import InputError
from tightrope.schemas.spec import Location
from tightrope.schemas.types import RecordType, TensorType, TextType, Type
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Record

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_CHARACTERS_PER_TOKEN = 32  # Several times what any language needs.
_FEWEST_CHARACTERS = 8192
_LONGEST_WORD = 128
_BYTES_PER_CALL = 512 * KiB
_BYTES_PER_CHARACTER = 512  # Measured: 170 for emoji, and 410 for a ligature that normalises to 18 letters.
_BYTES_PER_TOKEN = 128
# Measured on six published tokenizers: what loading holds for each comma in the file. A unigram model builds a trie.
_BYTES_PER_ENTRY, _BYTES_PER_UNIGRAM_ENTRY = 400, 700

# A pipeline names a file. Binding the op replaces that with the function that encodes text.
_FileOrEncoder = Annotated[str | Callable[[str], Any], GetPydanticSchema(lambda _, schema_of: schema_of(Location))]


class Tokenize(Op):
    """Turn text into int64 `input_ids`, `attention_mask` and `token_type_ids`, each [1, tokens].

    An `infer` node that reads this one takes the fields that its model names. Needs `tightrope[text]`.
    """

    file: _FileOrEncoder
    """A tokenizer.json, or hf://name/tokenizer.json."""
    max_length: PositiveInt = 512
    """Keep the first tokens, up to this many with the special ones. They must lie within 32 characters for each
    token (8192 at least): the rest of a long text is never read."""
    multiple: PositiveInt | None = None
    """Pad to a multiple of this many tokens. For a model of fixed length, give the same as `max_length`."""

    @model_validator(mode="after")
    def _padding_fits(self) -> Self:
        if self.multiple and self.max_length % self.multiple:
            raise ValueError(f"`max_length` ({self.max_length}) must be a multiple of `multiple` ({self.multiple})")
        return self

    def bind(self, context: Context) -> Self:
        try:
            from tokenizers import Padding, Tokenizer, Truncation
        except ImportError as error:
            raise ValueError("needs tokenizers 1.0 or later; run `pip install 'tightrope[text]'`") from error
        if not isinstance(self.file, str):
            return self
        path = context.find(self.file)
        try:
            _require_room_for(path, context.require_room)
            tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            own_padding = tokenizer.padding
            compiled = tokenizer.compile()
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise ValueError(f"{path} is not a tokenizer.json in UTF-8: {error}") from error
        if self.max_length <= (special := len(compiled.encode("", padding=None, truncation=None))):
            raise ValueError(f"`max_length` leaves no room for text; {path.name} adds {special} special tokens")
        pad_id = (
            own_padding.pad_id if own_padding else compiled.token_to_id("[PAD]") or compiled.token_to_id("<pad>") or 0
        )
        padding = Padding(pad_id=pad_id, pad_to_multiple_of=self.multiple) if self.multiple else None
        encode = partial(compiled.encode, truncation=Truncation(self.max_length), padding=padding)
        return self.model_copy(update={"file": encode})

    def warm(self) -> None:
        self.run("Warm up, caf\u00e9 \u4e16\u754c.")

    def contract(self, text: Type) -> Contract:
        expect(text, TextType)
        tokens = TensorType("int64", (1, self.max_length if self.multiple == self.max_length else None))
        return Contract(RecordType(dict.fromkeys(_FIELDS, tokens)), self._bytes_for(self._most_characters))

    def cost(self, text: str) -> int:
        return self._bytes_for(min(len(text), self._most_characters))

    def run(self, text: str) -> Record:
        start = text[: self._most_characters]
        is_cut = len(start) < len(text)
        if is_cut and (space := start.rfind(" ", -_LONGEST_WORD)) > 0:
            start = start[:space]  # Half a word has other tokens than the whole.
        try:
            start.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start + 1}") from error
        assert callable(self.file), "the op is not bound"
        encoding = self.file(start)
        if is_cut and (found := sum(encoding.attention_mask)) < self.max_length:
            raise InputError(
                f"the text's first {len(start)} characters hold only {found} tokens, and no more are read; "
                "remove its long runs of spaces or symbols"
            )
        return Record({name: np.array([getattr(encoding, field)], np.int64) for name, field in _FIELDS.items()})

    @property
    def _most_characters(self) -> int:
        return max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * self.max_length)

    def _bytes_for(self, characters: int) -> int:
        return _BYTES_PER_CALL + _BYTES_PER_CHARACTER * characters + _BYTES_PER_TOKEN * self.max_length


def _require_room_for(path: Path, require_room: RequireRoom) -> None:
    """A loaded tokenizer takes 20 to 40 times the size of its file."""
    size = commas = 0
    is_unigram = False
    with path.open("rb") as file:
        previous = b""
        while piece := file.read(64 * KiB):
            size += len(piece)
            commas += piece.count(b",")
            is_unigram |= re.search(rb'"vocab"\s*:\s*\[', previous[-64:] + piece) is not None
            previous = piece
    require_room(3 * size + commas * (_BYTES_PER_UNIGRAM_ENTRY if is_unigram else _BYTES_PER_ENTRY), str(path))
