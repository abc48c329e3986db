"""The `threshold` op."""

from __future__ import annotations

import numpy as np
from pydantic import FiniteFloat

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.tensors import NUMPY_BYTES, expect_scores, refuse_nan
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Threshold(Op):
    """Tell for each element whether it is above `value`, as a bool tensor. NaN is an error."""

    value: FiniteFloat = 0.5
    """What an element must exceed."""

    def contract(self, tensor: Type) -> Contract:
        return Contract(TensorType("bool", expect_scores(tensor).shape), NUMPY_BYTES)

    def run(self, tensor: Array) -> Array:
        refuse_nan(tensor)
        return np.asarray(tensor > self.value, order="C")
