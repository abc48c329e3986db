"""The `argmax` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.tensors import NUMPY_BYTES, check_axis, expect_tensor, refuse_nan
from tightrope.schemas.types import Shape, TensorType, Type
from tightrope.schemas.values import Array


class Argmax(Op):
    """The position of the largest value along an axis, as int64. Ties go to the first, and NaN is an error."""

    axis: int | None = None
    """The axis to search. By default the whole tensor is searched as one row, as in numpy."""
    keepdims: bool = False
    """Keep the axis, with a length of 1."""

    def contract(self, tensor: Type) -> Contract:
        given = expect_tensor(tensor)
        if self.axis is not None:
            check_axis(given, self.axis)
        # numpy copies the tensor, to bring the axis last.
        return Contract(TensorType("int64", self._shape(given.shape)), NUMPY_BYTES + given.nbytes)

    def run(self, tensor: Array) -> Array:
        refuse_nan(tensor)
        return np.asarray(np.argmax(tensor, self.axis, keepdims=self.keepdims), np.int64)

    def _shape(self, shape: Shape | None) -> Shape | None:
        if self.axis is None and not self.keepdims:
            return ()
        if shape is None:
            return None
        if self.axis is None:
            return (1,) * len(shape)
        axis = self.axis % len(shape)
        kept = (1,) if self.keepdims else ()
        return shape[:axis] + kept + shape[axis + 1 :]
