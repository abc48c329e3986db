"""The `dequantize` op."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from tightrope.nodes.base import Context, Contract, Mismatch, Op
from tightrope.nodes.tensors import NUMPY_BYTES, check_axis, expect_tensor
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array, type_of

_Scale = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Dequantize(Op):
    """Turn quantised integers into float32: `(value - zero_point) * scale`. Without `scale`, floats pass through."""

    scale: _Scale | Annotated[tuple[_Scale, ...], Field(min_length=1)] | None = None
    """One number, or one for each channel. Without it, all three parameters come from the model."""
    zero_point: int | Annotated[tuple[int, ...], Field(min_length=1)] = 0
    """One number, or one for each channel."""
    axis: int = 1
    """The channels' axis, where `scale` or `zero_point` is a list."""

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        scales, zeros = np.size(self.scale or 1), np.size(self.zero_point)
        if scales != zeros and 1 not in (scales, zeros):
            raise ValueError(
                f"`scale` has {scales} numbers and `zero_point` {zeros}; give one, or one for each channel"
            )
        return self

    def bind(self, context: Context) -> Self:
        if self.scale is not None:
            return self
        given = expect_tensor(context.given[0]) if context.given else TensorType()
        if self._passes_through(given) and not self.model_fields_set & {"zero_point", "axis"}:
            return self
        declared = given.quantization
        if declared is None:
            raise ValueError("needs `scale`, since its input is not an output that a model declares as quantised")
        if stated := self.model_fields_set & {"zero_point", "axis"}:
            raise ValueError(f"give `scale` with `{min(stated)}`, or leave both to the model")
        return self.model_copy(update=asdict(declared))

    def _passes_through(self, given: TensorType) -> bool:
        """A compiler may put this step inside the model, and one pipeline should serve both kinds of file."""
        return self.scale is None and "float" in (given.dtype or "")

    def contract(self, tensor: Type) -> Contract:
        given = expect_tensor(tensor)
        if given.dtype and "int" not in given.dtype and not self._passes_through(given):
            raise Mismatch(
                "needs quantised integers", instead=f"not {given}", advice="`cast` changes the type of other tensors"
            )
        channels = max(np.size(self.scale or 1), np.size(self.zero_point))
        if channels > 1:
            check_axis(given, self.axis)
            if given.shape and given.shape[self.axis] not in (channels, None):
                raise Mismatch(
                    f"has numbers for {channels} channels",
                    instead=f"but axis {self.axis} of {given} has {given.shape[self.axis]}",
                    advice="set `axis` to the channels' axis",
                )
        return Contract(TensorType("float32", given.shape), NUMPY_BYTES + 16 * channels)

    def run(self, tensor: Array) -> Array:
        self.contract(type_of(tensor))
        result = tensor.astype(np.float32, order="C")
        result -= self._by_channel(self.zero_point, tensor.ndim)
        result *= self._by_channel(self.scale or 1, tensor.ndim)
        return result

    def _by_channel(self, numbers: float | tuple[float, ...], rank: int) -> Array:
        values = np.array(numbers, np.float32)
        if values.size == 1:
            return values.reshape(())
        shape = [1] * rank
        shape[self.axis] = values.size
        return values.reshape(shape)
