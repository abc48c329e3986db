from __future__ import annotations

import numpy as np
from pydantic import PositiveInt

from tightrope.nodes.base import Contract, Mismatch
from tightrope.nodes.labels import Labelled, label_of
from tightrope.nodes.tensors import NUMPY_BYTES, best_first, expect_tensor, softmax
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ListType, NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import Array, Record

_CHOICE = RecordType({"index": NumberType(), "label": TextType(), "score": NumberType()})
_SCRATCH_PER_CLASS = 48  # The scores in float64, and what sorting them takes when all are equal.
_SCRATCH_PER_CHOICE = 64


class TopK(Labelled):
    """The classes that score highest, as `[{index, label, score}]`, best first. Ties go to the lower index."""

    k: PositiveInt = 5
    """How many to give, at most."""
    softmax: bool = False
    """Turn logits into probabilities first."""

    def contract(self, scores: Type) -> Contract:
        classes = _count_classes(expect_tensor(scores))
        if classes is None:
            return Contract(ListType(_CHOICE, self.k), NUMPY_BYTES)
        self.names_of(classes)
        most = min(self.k, classes)
        return Contract(
            ListType(_CHOICE, most), NUMPY_BYTES + _SCRATCH_PER_CLASS * classes + _SCRATCH_PER_CHOICE * most
        )

    def run(self, scores: Array) -> list[Record]:
        _count_classes(TensorType(shape=scores.shape))
        names = self.names_of(scores.size)
        row = scores.astype(np.float64).ravel()
        if np.isnan(row).any():
            raise InputError("the scores hold NaN, so they cannot be ranked; check the model's input")
        best = best_first(row, self.k)
        shown = (softmax(row) if self.softmax else row)[best]
        return [
            Record(index=index, label=label_of(index, names), score=score)
            for index, score in zip(best.tolist(), shown.tolist(), strict=True)
        ]


def _count_classes(scores: TensorType) -> int | None:
    if scores.shape is None:
        return None
    long_axes = [dim for dim in scores.shape if dim not in (1, None)]
    if len(long_axes) > 1:
        raise Mismatch(f"needs one row of scores, such as [1, 1000], not {scores}; a `mean` node can join the rows")
    if long_axes:
        return long_axes[0]
    return None if None in scores.shape else 1
