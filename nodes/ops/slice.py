"""The `slice` op."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.tensors import NUMPY_BYTES, check_axis, expect_tensor
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Slice(Op):
    """Keep `start:stop:step` of one axis, as numpy does. Negative positions count back from the end."""

    axis: int = 0
    """The axis to cut."""
    start: int | None = None
    """The first position kept. By default, the axis's first."""
    stop: int | None = None
    """The position to stop before. By default, the rest is kept."""
    step: int = 1
    """Keep one in every so many. A negative step goes backwards."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.step == 0:
            raise ValueError("`step` must not be 0; 1 keeps every element")
        return self

    def contract(self, tensor: Type) -> Contract:
        given = expect_tensor(tensor)
        check_axis(given, self.axis)
        if given.shape is None:
            return Contract(TensorType(given.dtype), NUMPY_BYTES)
        shape = list(given.shape)
        if (length := shape[self.axis]) is not None:
            shape[self.axis] = len(range(length)[self.start : self.stop : self.step])
        return Contract(TensorType(given.dtype, tuple(shape)), NUMPY_BYTES)

    def run(self, tensor: Array) -> Array:
        parts = [slice(None)] * tensor.ndim
        parts[self.axis] = slice(self.start, self.stop, self.step)
        # A view would keep the whole tensor alive after the plan has counted it as freed.
        return tensor[tuple(parts)].copy()
