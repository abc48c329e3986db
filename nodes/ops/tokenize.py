"""The `tokenize` op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import GetPydanticSchema, PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Mismatch, Op, expect
from tightrope.nodes.text.chat import ChatTemplate
from tightrope.nodes.text.model_files import file_of_model
from tightrope.nodes.text.offsets import Aligner, Span
from tightrope.nodes.text.tokenizer import load_tokenizer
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
_BYTES_PER_ASCII_CHARACTER = 128  # For a chat, which is read whole. No normaliser lengthens such a character.
_BYTES_PER_TOKEN = 512


@dataclass(frozen=True, slots=True)
class _Encoder:
    """A loaded tokenizer, with the op's padding and truncation."""

    encode: Callable[[str | tuple[str, ...]], Any]
    aligner: Aligner
    template: ChatTemplate | None = None


# A pipeline names a file. Binding the op replaces that with what encodes text.
_FileOrEncoder = Annotated[str | _Encoder, GetPydanticSchema(lambda _, schema_of: schema_of(Location))]


class Tokenize(Op):
    """Turn text into int64 `input_ids`, `attention_mask` and `token_type_ids`, each [1, tokens].

    With `pair`, the two texts are joined as the model expects, such as a query and a passage. `offsets` is
    [1, tokens, 2]: each token's start and end in its own text, in characters, or [0, 0] for a special token.

    An `infer` node that reads this one takes the fields that its model names. Needs `tightrope[text]`.
    """

    file: _FileOrEncoder | None = None
    """A tokenizer.json, or hf://name/tokenizer.json. Or BERT's vocab.txt, with a tokenizer_config.json beside it."""
    model: str | None = None
    """In place of `file`: the name of a model that `generate` runs, whose own tokenizer.json is used."""
    chat: bool = False
    """Lay the text out as a user's message, by the model's own chat template. It is never cut, whatever `max_length`:
    `generate` refuses what is too long. `offsets` are then all 0."""
    system: str | None = None
    """With `chat`: the system message, in place of the template's own."""
    max_length: PositiveInt = 512
    """Keep the first tokens, up to this many with the special ones. They must lie within 32 characters for each
    token (8192 at least): the rest of a long text is never read. Of a pair, the longer text is cut first."""
    multiple: PositiveInt | None = None
    """Pad to a multiple of this many tokens. For a model of fixed length, give the same as `max_length`."""
    truncate: bool = True
    """`false` refuses a text of more than `max_length` tokens, in place of cutting it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.file is None) == (self.model is None):
            raise ValueError("needs `file`, a tokenizer.json, or else `model`; give one of them")
        if self.system is not None and not self.chat:
            raise ValueError("`system` is for `chat: true`")
        if self.chat and self.multiple:
            raise ValueError("a chat is not padded; leave out `multiple`")
        if self.multiple and self.max_length % self.multiple:
            raise ValueError(f"`max_length` ({self.max_length}) must be a multiple of `multiple` ({self.multiple})")
        return self

    def bind(self, context: Context) -> Self:
        if isinstance(self.file, _Encoder):
            return self
        file = self.file or file_of_model(context, self.model, "tokenizer.json")
        tokenizer = load_tokenizer(file, context)
        from tokenizers import Padding, Truncation

        try:
            compiled = tokenizer.compile()
        except ValueError as error:
            raise ValueError(f"{file} is not a tokenizer.json that can be used: {error}") from error
        if self.chat:
            folder = file.rpartition("/")[0] or "."
            special_tokens = [token.content for token in compiled.added_tokens.values() if token.special]
            template = ChatTemplate(lambda name: context.find(f"{folder}/{name}"), special_tokens, self.system)
            encode = partial(compiled.encode, add_special_tokens=False, truncation=None, padding=None)
            return self.model_copy(update={"file": _Encoder(encode, Aligner(compiled), template)})
        nothing = ("", "") if len(context.given) > 1 else ""
        if self.max_length <= (special := len(compiled.encode(nothing, padding=None, truncation=None))):
            raise ValueError(f"`max_length` leaves no room for text; {file} adds {special} special tokens")
        own_padding = tokenizer.padding
        pad_id = (
            own_padding.pad_id if own_padding else compiled.token_to_id("[PAD]") or compiled.token_to_id("<pad>") or 0
        )
        padding = Padding(pad_id=pad_id, pad_to_multiple_of=self.multiple) if self.multiple else None
        # One token too many is enough to tell that a text is too long.
        truncation = Truncation(self.max_length if self.truncate else self.max_length + 1)
        encode = partial(compiled.encode, truncation=truncation, padding=padding)
        return self.model_copy(update={"file": _Encoder(encode, Aligner(compiled))})

    def warm(self) -> None:
        assert isinstance(self.file, _Encoder), "the op is not bound"
        text = "Warm up, caf\u00e9 \u4e16\u754c."
        self.file.aligner.offsets(self.file.encode(text).ids, [text])

    def contract(self, text: Type, pair: Type | None = None) -> Contract:
        expect(text, TextType, "text")
        if pair is not None:
            expect(pair, TextType, "pair")
            if self.chat:
                raise Mismatch("a chat takes one text", "pair")
        count = self.max_length if self.multiple == self.max_length else None
        fields = dict.fromkeys(_FIELDS, TensorType("int64", (1, count))) | {
            "offsets": TensorType("int64", (1, count, 2))
        }
        return Contract(RecordType(fields), self._bytes_for(self._most_characters * (1 if pair is None else 2)))

    def cost(self, text: str, pair: str | None = None) -> int:
        if self.chat and text.isascii():
            return self._bytes_for(len(self.system or "")) + _BYTES_PER_ASCII_CHARACTER * len(text)
        if self.chat:
            return self._bytes_for(len(self.system or "") + len(text))
        return self._bytes_for(sum(min(len(part), self._most_characters) for part in (text, pair or "")))

    def run(self, text: str, pair: str | None = None) -> Record:
        assert isinstance(self.file, _Encoder), "the op is not bound"
        if self.file.template:
            return _record_of(self.file.encode(self.file.template.render(text)), [])
        whole = (text,) if pair is None else (text, pair)
        starts = tuple(map(self._start_of, whole))
        encoding = self.file.encode(starts[0] if pair is None else starts)
        found, characters = sum(encoding.attention_mask), sum(map(len, starts))
        is_cut = characters < sum(map(len, whole))
        if found > self.max_length:
            raise InputError(f"the text has more than {self.max_length} tokens (`max_length`); give it in parts")
        if is_cut and (found < self.max_length or not self.truncate):
            raise InputError(
                f"the text's first {characters} characters hold only {found} tokens, and no more are read; "
                "remove its long runs of spaces or symbols"
            )
        return _record_of(encoding, self.file.aligner.offsets(encoding.ids[:found], starts))

    def _start_of(self, text: str) -> str:
        """Give as much of a text as is read."""
        start = text[: self._most_characters]
        if len(start) < len(text) and (space := start.rfind(" ", -_LONGEST_WORD)) > 0:
            start = start[:space]  # Half a word has other tokens than the whole.
        try:
            start.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start + 1}") from error
        return start

    @property
    def _most_characters(self) -> int:
        return max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * self.max_length)

    def _bytes_for(self, characters: int) -> int:
        return _BYTES_PER_CALL + _BYTES_PER_CHARACTER * characters + _BYTES_PER_TOKEN * self.max_length


def _record_of(encoding: Any, spans: list[Span]) -> Record:
    """Make the op's value. The tokens that come after those of `spans` get no offsets."""
    fields = {name: np.array([getattr(encoding, field)], np.int64) for name, field in _FIELDS.items()}
    offsets = np.zeros((*fields["input_ids"].shape, 2), np.int64)
    offsets[0, : len(spans)] = np.reshape(spans, (-1, 2))
    return Record(fields, offsets=offsets)
