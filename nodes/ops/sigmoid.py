"""The `sigmoid` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Lowered, Op
from tightrope.nodes.lowering import cast, is_lowerable, lines
from tightrope.nodes.tensors import (
    NUMPY_BYTES,
    as_float_result,
    expect_scores,
    float_name,
    working_bytes,
    working_dtype,
)
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Sigmoid(Op):
    """Turn each logit into a probability, `1 / (1 + exp(-x))`. Floats keep their type; integers give float32."""

    def contract(self, logits: Type) -> Contract:
        tensor = expect_scores(logits)
        return Contract(TensorType(float_name(tensor.dtype), tensor.shape), NUMPY_BYTES + working_bytes(tensor))

    def run(self, logits: Array) -> Array:
        values = logits.astype(working_dtype(logits.dtype), order="C")
        np.negative(values, out=values)
        with np.errstate(over="ignore"):  # An infinity here gives 0, which is right.
            np.exp(values, out=values)
        values += 1
        return as_float_result(np.reciprocal(values, out=values), logits)

    def lower(self, logits: Type) -> Lowered | None:
        if not is_lowerable(logits):
            return None
        nodes = lines(cast("wide", "x"), "shares = Sigmoid(wide)", cast("y", "shares", logits.dtype))
        return Lowered({"x": logits}, {"y": logits}, nodes)
