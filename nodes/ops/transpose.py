"""The `transpose` op."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.tensors import NUMPY_BYTES, expect_tensor
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Transpose(Op):
    """Put a tensor's axes in another order, as numpy does."""

    axes: tuple[int, ...] | None = None
    """The old axes in their new order: `[0, 2, 3, 1]` moves the channels last. By default they are reversed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rank = len(self.axes or ())
        if sorted(axis + rank if axis < 0 else axis for axis in self.axes or ()) != list(range(rank)):
            raise ValueError(f"`axes` must name each axis from 0 to {rank - 1} once")
        return self

    def contract(self, tensor: Type) -> Contract:
        given = expect_tensor(tensor)
        if self.axes is None:
            return Contract(TensorType(given.dtype, None if given.shape is None else given.shape[::-1]), NUMPY_BYTES)
        shape = (None,) * len(self.axes) if given.shape is None else given.shape
        if len(shape) != len(self.axes):
            raise Mismatch(f"`axes` is for a tensor with {len(self.axes)} axes", instead=f"not {given}")
        return Contract(TensorType(given.dtype, tuple(shape[axis] for axis in self.axes)), NUMPY_BYTES)

    def run(self, tensor: Array) -> Array:
        return tensor.transpose(self.axes).copy()
