"""The `top_k` op."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from tightrope.nodes.base import Contract, Lowered, Mismatch, Op
from tightrope.nodes.labels.labelled import Labelled, label_of
from tightrope.nodes.lowering import cast, constant, is_lowerable, lines
from tightrope.nodes.tensors import NUMPY_BYTES, best_first, expect_scores, softmax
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
        classes = _count_classes(expect_scores(scores))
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
        _refuse_nan(row)
        best = best_first(row, self.k)
        shown = (softmax(row) if self.softmax else row)[best]
        return _choices(best, shown, names)

    def lower(self, scores: Type) -> Lowered | None:
        # A leading axis of unknown size is a batch of one. If it is not, the reshaping fails that item.
        if not is_lowerable(scores) or not (classes := _count_classes(scores)):
            return None
        most = min(self.k, classes)
        nodes = lines(
            cast("wide", "x"),
            constant("flat", [classes], "int64"),
            constant("k", [most], "int64"),
            constant("lowest", -3e38),
            constant("zero", 0),
            "row = Reshape(wide, flat)",
            "finite = Max(row, lowest)",  # WebGPU ranks its own padding above minus infinity.
            "ranked, best = TopK(finite, k)",
            "all = Softmax(row)" if self.softmax else "all = Identity(row)",
            "picked = GatherElements(all, best)",
            # A NaN anywhere reaches the host in the scores themselves.
            "is_number = Equal(row, row)",
            "faults = Where(is_number, zero, row)",
            "fault = ReduceSum(faults)",
            "shown = Add(picked, fault)",
        )
        outputs = {"shown": TensorType("float32", (most,)), "best": TensorType("int64", (most,))}
        return Lowered({"x": scores}, outputs, nodes, after=_RankedRecords(top_k=self, classes=classes))


class _RankedRecords(Op):
    """The records for scores that a device has ranked."""

    top_k: TopK
    classes: int

    def contract(self, shown: Type, best: Type) -> Contract:
        most = min(self.top_k.k, self.classes)
        return Contract(ListType(_CHOICE, most), _SCRATCH_PER_CHOICE * most)

    def run(self, shown: Array, best: Array) -> list[Record]:
        _refuse_nan(shown)
        return _choices(best, shown, self.top_k.names_of(self.classes))


def _refuse_nan(scores: Array) -> None:
    if np.isnan(scores).any():
        raise InputError("the scores hold NaN, so they cannot be ranked; check the model's input")


def _choices(best: Array, shown: Array, names: Sequence[str]) -> list[Record]:
    return [
        Record(index=index, label=label_of(index, names), score=score)
        for index, score in zip(best.tolist(), shown.tolist(), strict=True)
    ]


def _count_classes(scores: TensorType) -> int | None:
    if scores.shape is None:
        return None
    long_axes = [dim for dim in scores.shape if dim not in (1, None)]
    if len(long_axes) > 1:
        raise Mismatch(
            "needs one row of scores, such as [1, 1000]",
            instead=f"not {scores}",
            advice="a `mean` node can join the rows",
        )
    if long_axes:
        return long_axes[0]
    return None if None in scores.shape else 1
