"""The `softmax` op."""

from __future__ import annotations

from tightrope.nodes.base import Contract, Lowered, Op
from tightrope.nodes.lowering import cast, is_lowerable, lines
from tightrope.nodes.tensors import (
    NUMPY_BYTES,
    as_float_result,
    axis_or_last_long,
    check_axis,
    expect_scores,
    float_name,
    softmax,
    working_bytes,
)
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Softmax(Op):
    """Turn logits into probabilities. Floats keep their type; integers give float32."""

    axis: int | None = None
    """The axis that sums to 1. By default the last that is longer than 1, which suits [1, N] and [1, N, 1, 1]."""

    def contract(self, logits: Type) -> Contract:
        tensor = expect_scores(logits)
        check_axis(tensor, -1 if self.axis is None else self.axis)
        return Contract(TensorType(float_name(tensor.dtype), tensor.shape), NUMPY_BYTES + 3 * working_bytes(tensor))

    def run(self, logits: Array) -> Array:
        return as_float_result(softmax(logits, axis_or_last_long(self.axis, logits)), logits)

    def lower(self, logits: Type) -> Lowered | None:
        if not is_lowerable(logits) or not (shape := logits.shape):
            return None
        axis = self.axis
        if axis is None:
            axis = max((index for index, size in enumerate(shape) if size != 1), default=-1)
            if shape[axis] is None and any(size != 1 for size in shape[:axis]):
                return None  # Which axis it is depends on the item.
        nodes = lines(cast("wide", "x"), f"shares = Softmax<axis = {axis}>(wide)", cast("y", "shares", logits.dtype))
        return Lowered({"x": logits}, {"y": logits}, nodes)
