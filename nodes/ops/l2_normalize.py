"""The `l2_normalize` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.tensors import (
    NUMPY_BYTES,
    as_float_result,
    axis_or_last_long,
    check_axis,
    expect_tensor,
    float_name,
    working_bytes,
    working_dtype,
)
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class L2Normalize(Op):
    """Scale vectors to length 1. A zero vector stays zero. Floats keep their type; integers give float32."""

    axis: int | None = None
    """The axis that vectors lie along. By default the last that is longer than 1."""

    def contract(self, vectors: Type) -> Contract:
        tensor = expect_tensor(vectors)
        check_axis(tensor, -1 if self.axis is None else self.axis)
        return Contract(TensorType(float_name(tensor.dtype), tensor.shape), NUMPY_BYTES + 5 * working_bytes(tensor))

    def run(self, vectors: Array) -> Array:
        axis = axis_or_last_long(self.axis, vectors)
        unit = vectors.astype(working_dtype(vectors.dtype), order="C")
        largest = np.abs(unit).max(axis, keepdims=True, initial=0)
        if not np.isfinite(largest).all():
            raise InputError("the vector holds NaN or infinity, so it has no length; check the model's input")
        # With its largest element at 1, a vector's squares neither overflow nor vanish, and its length is 1 or more.
        np.divide(unit, largest, out=unit, where=largest > 0)
        unit /= np.maximum(np.sqrt(np.square(unit).sum(axis, keepdims=True)), 1)
        return as_float_result(unit, vectors)
