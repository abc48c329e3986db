from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Op, expect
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


class Tokenize(Op):
    """Turn text into int64 `input_ids`, `attention_mask` and `token_type_ids`, each [1, tokens].

    An `infer` node that reads this one takes the fields that its model names. Needs `tightrope[text]`.
    """

    file: Location
    """A tokenizer.json, or hf://name/tokenizer.json."""
    max_length: PositiveInt = 512
    """Keep the first tokens, up to this many with the special ones. They must lie within 32 characters for each
    token (8192 at least): the rest of a long text is never read."""
    multiple: PositiveInt | None = None
    """Pad to a multiple of this many tokens. For a model of fixed length, give the same as `max_length`."""

    _encode: Any = None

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
        path = context.find(self.file)
        try:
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
        bound = self.model_copy()
        bound._encode = partial(compiled.encode, truncation=Truncation(self.max_length), padding=padding)
        return bound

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
        encoding = self._encode(start)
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
