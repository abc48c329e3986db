"""The `mean_pool` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.tensors import (
    NUMPY_BYTES,
    as_float_result,
    element_count,
    expect_tensor,
    float_name,
    working_dtype,
)
from tightrope.schemas.types import UNKNOWN, RecordType, TensorType, Type
from tightrope.schemas.values import Array, Record, type_of

_MASK_FIELD = "attention_mask"


class MeanPool(Op):
    """Average `hidden` states [1, tokens, width] over the tokens, giving [1, width].

    The optional `mask` is [1, tokens], or a `tokenize` node. Tokens where it is 0 are left out.
    """

    def contract(self, hidden: Type, mask: Type | None = None) -> Contract:
        states = expect_tensor(hidden, "hidden")
        shape = (None, None, None) if states.shape is None else states.shape
        if len(shape) != 3:
            raise Mismatch("needs hidden states [1, tokens, width]", "hidden", instead=f"not {states}")
        if isinstance(mask, RecordType):
            mask = mask.fields.get(_MASK_FIELD, mask)
        tokens = TensorType(shape=shape[:2])
        if not expect_tensor(mask or UNKNOWN, "mask").agrees_with(tokens):
            raise Mismatch(f"needs a mask with one number for each token of {states}", "mask", instead=f"not {mask}")
        output = TensorType(float_name(states.dtype), (shape[0], shape[2]))
        return Contract(output, NUMPY_BYTES + 24 * element_count(output) + element_count(tokens))

    def run(self, hidden: Array, mask: Array | Record | None = None) -> Array:
        self.contract(type_of(hidden), type_of(mask))
        if isinstance(mask, Record):
            mask = mask[_MASK_FIELD]
        counted = np.ones(hidden.shape[:2], bool) if mask is None else np.not_equal(mask, 0)
        total = hidden.sum(axis=1, dtype=working_dtype(hidden.dtype), where=counted[..., None])
        total /= np.maximum(counted.sum(axis=1, keepdims=True), 1)
        return as_float_result(total, hidden)
