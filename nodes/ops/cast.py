"""The `cast` op."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.base import Contract, Lowered, Op
from tightrope.nodes.lowering import FLOATS, cast, is_lowerable
from tightrope.nodes.tensors import NUMPY_BYTES, element_count, expect_tensor, working_bytes, working_dtype
from tightrope.schemas.dtypes import DType
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array


class Cast(Op):
    """Change a tensor's element type. To an integer type, values are rounded (halves to even) and saturate."""

    dtype: DType
    """The new type."""

    def contract(self, tensor: Type) -> Contract:
        given = expect_tensor(tensor)
        scratch = max(given.nbytes, working_bytes(given)) + element_count(given) if "int" in self.dtype else 0
        return Contract(TensorType(self.dtype, given.shape), NUMPY_BYTES + scratch)

    def run(self, tensor: Array) -> Array:
        if "int" not in self.dtype or tensor.dtype.kind == "b":
            with np.errstate(over="ignore"):
                return tensor.astype(self.dtype, order="C")
        limits = np.iinfo(self.dtype)
        if tensor.dtype.kind != "f":
            own = np.iinfo(tensor.dtype)
            return np.asarray(tensor.clip(max(limits.min, own.min), min(limits.max, own.max)), self.dtype, order="C")
        if np.isnan(tensor).any():
            raise InputError(f"the tensor holds NaN, which has no {self.dtype} value")
        rounded = tensor.astype(working_dtype(tensor.dtype), order="C")
        np.rint(rounded, out=rounded)
        # A float cannot hold the largest int32 or int64, but it holds the power of two just above.
        too_large = rounded >= float(limits.max + 1)
        np.copyto(rounded, 0, where=too_large)
        result: Array = np.maximum(rounded, float(limits.min), out=rounded).astype(self.dtype)
        np.copyto(result, limits.max, where=too_large)
        return result

    def lower(self, tensor: Type) -> Lowered | None:
        if self.dtype not in FLOATS or not is_lowerable(tensor, (*FLOATS, "uint8", "int32")):
            return None
        return Lowered({"x": tensor}, {"y": TensorType(self.dtype, tensor.shape)}, cast("y", "x", self.dtype))
