"""The `reshape` op."""

from __future__ import annotations

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.tensors import NUMPY_BYTES, element_count, expect_tensor
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Reshape(Op):
    """Give a tensor's elements another shape, in the same order, as numpy does."""

    shape: tuple[Annotated[int, Field(ge=-1)], ...]
    """The new shape. One size may be -1, which takes what is left."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shape.count(-1) > 1 or 0 in self.shape:
            raise ValueError("the sizes in `shape` must be above 0, except that one may be -1")
        return self

    def contract(self, tensor: Type) -> Contract:
        given, rest = expect_tensor(tensor), None
        if given.shape is not None and None not in given.shape:
            count = element_count(given)
            rest, remainder = divmod(count, math.prod(size for size in self.shape if size != -1))
            if remainder or (rest != 1 and -1 not in self.shape):
                raise Mismatch(f"the {count} elements of {given} do not make the shape {list(self.shape)}")
        shape = tuple(rest if size == -1 else size for size in self.shape)
        return Contract(TensorType(given.dtype, shape), NUMPY_BYTES)

    def run(self, tensor: Array) -> Array:
        # A view would share memory that the plan counts as freed.
        return tensor.copy().reshape(self.shape)
