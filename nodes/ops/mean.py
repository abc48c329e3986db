"""The `mean` op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from tightrope.nodes.base import Contract, Lowered, Mismatch, Op
from tightrope.nodes.lowering import cast, constant, is_lowerable, lines
from tightrope.nodes.tensors import (
    NUMPY_BYTES,
    as_float_result,
    check_axis,
    element_count,
    expect_tensor,
    float_name,
    working_dtype,
)
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array, type_of


class Mean(Op):
    """Average several tensors of one shape (`in: [a, b]`), or one tensor along `axis`. Integers give float32."""

    weights: tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...] | None = None
    """One for each tensor. They need not sum to 1."""
    axis: int | None = None
    """For a single tensor: the axis to average away."""

    @model_validator(mode="after")
    def _weights_are_usable(self) -> Self:
        if self.weights is not None and self.axis is not None:
            raise ValueError("`weights` is for several tensors and `axis` for one; give only one of them")
        if self.weights is not None and not any(self.weights):
            raise ValueError("at least one of `weights` must be above 0")
        return self

    def contract(self, *values: Type) -> Contract:
        tensors = [expect_tensor(given) for given in values]
        output = self._across(tensors) if self.axis is None else _along(tensors, self.axis)
        return Contract(output, NUMPY_BYTES + 2 * element_count(output) * working_dtype(output.dtype).itemsize)

    def run(self, *values: Array) -> Array:
        output = expect_tensor(self.contract(*map(type_of, values)).output)
        working = working_dtype(output.dtype)
        if self.axis is not None:
            if not values[0].shape[self.axis]:
                raise InputError(f"axis {self.axis} is empty, so it has no mean")
            return as_float_result(values[0].mean(self.axis, dtype=working), values[0])
        weights = self.weights or (1.0,) * len(values)
        total, whole = np.zeros(values[0].shape, working), sum(weights)
        for value, weight in zip(values, weights, strict=True):
            if weight:
                total += np.multiply(value, weight / whole, dtype=working)
        return total.astype(output.dtype, copy=False)

    def lower(self, *values: Type) -> Lowered | None:
        inputs = {f"x{index}": given for index, given in enumerate(values) if is_lowerable(given)}
        # A device would broadcast unequal shapes, where `run` refuses them.
        if len(inputs) < len(values) or (self.axis is None and not all(given.is_concrete for given in inputs.values())):
            return None
        output = expect_tensor(self.contract(*values).output)
        if self.axis is not None:
            nodes, total = [cast("wide", "x0"), f"mean = ReduceMean<axes = [{self.axis}], keepdims = 0>(wide)"], "mean"
        else:
            weights = self.weights or (1.0,) * len(values)
            nodes, total = [], ""
            for x, weight in zip(inputs, weights, strict=True):
                if not weight:
                    continue
                nodes += [cast(f"wide_{x}", x), constant(f"share_{x}", weight / sum(weights))]
                nodes.append(f"part_{x} = Mul(wide_{x}, share_{x})")
                nodes.append(f"sum_{x} = Add({total}, part_{x})" if total else f"sum_{x} = Identity(part_{x})")
                total = f"sum_{x}"
        return Lowered(inputs, {"y": output}, lines(*nodes, cast("y", total, output.dtype)))

    def _across(self, tensors: Sequence[TensorType]) -> TensorType:
        if len(tensors) < 2:
            raise Mismatch("needs several tensors, as `in: [a, b]`, or an `axis` to average one tensor along")
        if self.weights and len(self.weights) != len(tensors):
            raise Mismatch(f"has {len(self.weights)} weights for {len(tensors)} tensors", advice="give one for each")
        shape = None
        for tensor in tensors:
            if not TensorType(shape=shape).agrees_with(tensor):
                raise Mismatch("needs tensors of one shape", instead=f"not {TensorType(shape=shape)} and {tensor}")
            if tensor.shape is not None:
                shape = tuple(b if a is None else a for a, b in zip(shape or tensor.shape, tensor.shape, strict=True))
        dtypes = {float_name(tensor.dtype) for tensor in tensors}
        # "float16" < "float32" < "float64", so the greatest name is the widest type.
        return TensorType(None if None in dtypes else max(map(str, dtypes)), shape)


def _along(tensors: Sequence[TensorType], axis: int) -> TensorType:
    if len(tensors) != 1:
        raise Mismatch(
            "`axis` is for one tensor",
            instead=f"not {len(tensors)}",
            advice="leave it out to average them with each other",
        )
    check_axis(tensors[0], axis)
    shape = tensors[0].shape
    if shape is not None:
        shape = tuple(dim for index, dim in enumerate(shape) if index != axis % len(shape))
    return TensorType(float_name(tensors[0].dtype), shape)
