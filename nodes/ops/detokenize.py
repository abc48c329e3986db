"""The `detokenize` op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import PrivateAttr

from tightrope.nodes.base import Context, Contract, Mismatch, Op
from tightrope.nodes.text.model_files import file_of_model
from tightrope.nodes.text.vocabulary import Vocabulary
from tightrope.schemas.errors import InputError
from tightrope.schemas.spec import Location
from tightrope.schemas.types import UNKNOWN, ListType, TensorType, TextType, Type
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array, type_of

_HALF_A_CHARACTER = "\ufffd"


class Detokenize(Op):
    """Turn tokens into text, without the special tokens or the space around it. Needs `tightrope[text]`."""

    file: Location | None = None
    """A tokenizer.json. By default the one beside the model that generated the tokens."""
    model: str | None = None
    """In place of `file`: the name of a model that `generate` runs, whose own tokenizer.json is used."""

    _vocabulary: Vocabulary = PrivateAttr()

    def bind(self, context: Context) -> Self:
        path = context.find(self.file or file_of_model(context, self.model, "tokenizer.json"))
        bound = self.model_copy()
        bound._vocabulary = Vocabulary(path, context.require_room)
        return bound

    def contract(self, tokens: Type) -> Contract:
        is_integers = isinstance(tokens, TensorType) and "int" in (tokens.dtype or "int")
        if not (is_integers or isinstance(tokens, ListType) or tokens == UNKNOWN):
            raise Mismatch("needs tokens, as a list or a tensor of integers")
        return Contract(TextType(), MiB)

    def cost(self, tokens: Sequence[int] | Array) -> int:
        return MiB + KiB * int(np.size(tokens))

    def run(self, tokens: Sequence[int] | Array) -> str:
        ids = np.asarray(tokens)
        if ids.size and (ids.dtype.kind not in "iu" or ids.squeeze().ndim > 1):
            raise InputError(f"needs one sequence of integers, not {type_of(ids)}")
        return self._vocabulary.text_of(ids.ravel().tolist()).strip()

    def run_partial(self, tokens: Sequence[int] | Array) -> str:
        return self.run(tokens).rstrip(_HALF_A_CHARACTER).rstrip()
