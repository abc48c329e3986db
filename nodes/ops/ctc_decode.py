"""The `ctc_decode` op."""

from __future__ import annotations

import re
from typing import Self

import numpy as np

from tightrope.nodes.base import Context, Contract, Mismatch, Op
from tightrope.nodes.labels.files import characters_on, read_characters
from tightrope.nodes.labels.labelled import FileOrNames
from tightrope.nodes.tensors import NUMPY_BYTES, element_count, expect_tensor, last_axes, softmax
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import Array, Record, type_of

_LINE = RecordType({"text": TextType(), "score": NumberType()})
_SCRATCH_PER_STEP = 128
_STEPS_AT_ONCE = 8  # argmax copies a read-only array, and a long line's scores are tens of MiB.


class CtcDecode(Op):
    """Read a recogniser's scores [1, steps, classes] by greedy CTC, as `{text, score}`. Class 0 is the blank.

    `score` is the mean over the characters read, and 0 where there are none.
    """

    characters: FileOrNames = None
    """Those of classes 1 and up: a list, or a file with one a line. By default the model's own, from its metadata
    `character`. One class more than that is a space."""
    softmax: bool = False
    """Turn logits into probabilities first."""

    def bind(self, context: Context) -> Self:
        if isinstance(self.characters, str):
            characters = read_characters(context.find(self.characters), context.require_room)
        elif self.characters is not None:
            return self
        elif context.upstream and "character" in context.upstream.metadata:
            characters = characters_on(re.split("[\r\n]", context.upstream.metadata["character"]))
        else:
            raise ValueError("the model does not list its characters; give `characters`, a file with one a line")
        return self.model_copy(update={"characters": characters})

    def contract(self, scores: Type) -> Contract:
        tensor = expect_tensor(scores)
        steps, classes = last_axes(tensor, 2, "scores [1, steps, classes]")
        characters = len(self.characters or ())
        if classes is not None and classes not in (characters + 1, characters + 2):
            raise Mismatch(
                f"the model scores {classes} classes",
                instead=f"but there are {characters} characters",
                advice=f"besides the blank it needs {classes - 1}, or {classes - 2} without the space",
            )
        piece = TensorType(tensor.dtype, (min(steps or 1, _STEPS_AT_ONCE), classes))
        return Contract(_LINE, NUMPY_BYTES + 24 * element_count(piece) + _SCRATCH_PER_STEP * (steps or 1))

    def run(self, scores: Array) -> Record:
        self.contract(type_of(scores))
        rows = scores.reshape(scores.shape[-2:])
        best, chosen = np.empty(len(rows), np.intp), np.empty(len(rows))
        for start in range(0, len(rows), _STEPS_AT_ONCE):
            steps = slice(start, start + _STEPS_AT_ONCE)
            piece = softmax(rows[steps]) if self.softmax else rows[steps]
            best[steps] = piece.argmax(axis=1)
            chosen[steps] = piece[np.arange(len(piece)), best[steps]]
        if np.isnan(chosen).any():
            raise InputError("the scores hold NaN, so they cannot be read; check the model's input")
        read = (best != 0) & (np.diff(best, prepend=0) != 0)
        characters = self.characters or ()
        return Record(
            text="".join(characters[index - 1] if index <= len(characters) else " " for index in best[read].tolist()),
            score=float(chosen[read].mean()) if read.any() else 0.0,
        )
