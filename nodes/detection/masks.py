"""An object's mask, from its weights for the prototype masks that a model gives."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.imaging.projection import tiles
from tightrope.schemas.types import MaskType
from tightrope.schemas.values import Array, Frame, Mask


def mask_bytes(box: Array) -> int:
    """Give the size of the mask of an object with this box."""
    left, top, right, bottom = _pixels_in(box)
    return MaskType(bottom - top, right - left).nbytes


def object_mask(weights: Array, prototypes: Array, frame: Frame, box: Array) -> Mask:
    """Make the mask inside `box`, which is in the original's pixels. `frame` is that of the prototypes."""
    logits = np.einsum("p,phw->hw", weights, prototypes)
    left, top, right, bottom = pixels = _pixels_in(box)
    region = np.zeros((bottom - top, right - left), bool)
    for tile in tiles(frame, pixels):
        region[tile.place] = (tile.bilinear(tile.window(logits)) > 0) & tile.inside
    return Mask(region, frame.original_height, frame.original_width, top, left)


def _pixels_in(box: Array) -> tuple[int, int, int, int]:
    left, top, right, bottom = map(int, np.ceil(box))
    return left, top, right, bottom
