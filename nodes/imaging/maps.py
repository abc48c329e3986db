"""A tensor that has a value, or several, for each pixel."""

from __future__ import annotations

from typing import Literal

from tightrope.nodes.base import Mismatch
from tightrope.schemas.types import Dim, TensorType
from tightrope.schemas.values import Array

Layout = Literal["nchw", "nhwc"]


def map_shape(tensor: TensorType, layout: Layout) -> tuple[Dim, Dim, Dim]:
    """Give the channels, height and width of such a tensor, or raise Mismatch.

    The leading axis of 1 may be left out, and so may the axis of a single channel.
    """
    shape = tensor.shape
    if shape is None:
        return None, None, None
    if len(shape) not in (2, 3, 4) or 0 in shape or (len(shape) == 4 and shape[0] not in (1, None)):
        wanted = "[1, channels, height, width]" if layout == "nchw" else "[1, height, width, channels]"
        raise Mismatch(f"needs {wanted} or [1, height, width]", instead=f"not {tensor}")
    if len(shape) == 2 or (len(shape) == 3 and shape[0] == 1):
        return 1, shape[-2], shape[-1]
    first, middle, last = shape[-3:]
    if layout == "nchw":
        return first, middle, last
    return (None, None, None) if len(shape) == 3 and first is None else (last, first, middle)


def as_maps(tensor: Array, layout: Layout) -> Array:
    """View such a tensor as [channels, height, width]."""
    if tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) == 1):
        return tensor.reshape(1, *tensor.shape[-2:])
    item = tensor[0] if tensor.ndim == 4 else tensor
    return item if layout == "nchw" else item.transpose(2, 0, 1)
