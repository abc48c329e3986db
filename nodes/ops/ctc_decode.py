from __future__ import annotations

from typing import Self

import numpy as np

from tightrope.nodes.base import Context, Contract, Mismatch, Op
from tightrope.nodes.labels import FileOrNames, read_labels, read_text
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

    _alphabet: tuple[str, ...] = ()

    def bind(self, context: Context) -> Self:
        characters = self.characters
        if characters is None:
            if not (context.upstream and "character" in context.upstream.metadata):
                raise ValueError("the model does not list its characters; give `characters`, a file with one a line")
            characters = _one_a_line(context.upstream.metadata["character"])
        elif isinstance(characters, str):
            path = context.find(characters)
            characters = read_labels(path) if path.suffix.lower() == ".json" else _one_a_line(read_text(path))
        bound = self.model_copy()
        bound._alphabet = ("", *characters, " ")
        return bound

    def contract(self, scores: Type) -> Contract:
        tensor = expect_tensor(scores)
        steps, classes = last_axes(tensor, 2, "scores [1, steps, classes]")
        characters = len(self._alphabet) - 2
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
        alphabet = self._alphabet
        return Record(
            text="".join([alphabet[index] for index in best[read].tolist()]),
            score=float(chosen[read].mean()) if read.any() else 0.0,
        )


def _one_a_line(text: str) -> tuple[str, ...]:
    # Unlike a label, a character may be a space, or one that `str.splitlines` and `str.strip` would take for one.
    return tuple(line.strip(" \t") or line for line in text.replace("\r", "\n").split("\n") if line)
