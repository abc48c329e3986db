"""The `to_mask` op."""

from __future__ import annotations

import numpy as np
from pydantic import FiniteFloat

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.imaging.maps import Layout, as_maps, map_shape
from tightrope.nodes.imaging.projection import TILE_BYTES, Tile, covered_box, frame_of_map, tiles
from tightrope.nodes.tensors import expect_scores
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import MaskType, Type
from tightrope.schemas.values import Array, Frame, Mask, type_of

_MOST_CLASSES = 1 << 16
_BYTES_PER_CLASS = 32


class ToMask(Op):
    """Make a mask in the upright original's pixels from a segmenter's output. What the model did not see is 0.

    Scores [1, classes, height, width] are enlarged smoothly, and each pixel gets the class that scores highest. One
    channel of scores gives true where it is above `threshold`. One channel of integers or bools, as `argmax` and
    `threshold` give, is enlarged as it is. [`--save`](command-line.md) writes a mask as a PNG.
    """

    threshold: FiniteFloat = 0.5
    """For one channel of scores: 0.5 suits probabilities, and 0 suits logits."""
    layout: Layout = "nchw"
    """Whether the classes come before the height and width, or after."""

    def contract(self, scores: Type, frame: Type | None = None) -> Contract:
        tensor = expect_scores(scores)
        classes, height, width = map_shape(tensor, self.layout)
        if (classes or 0) > _MOST_CLASSES:
            raise Mismatch(f"needs at most {_MOST_CLASSES} classes", instead=f"not {tensor}")
        # The original's size is not known from types. `cost` has it.
        return Contract(MaskType(height, width), TILE_BYTES + _BYTES_PER_CLASS * (classes or 1))

    def cost(self, scores: Array, frame: Frame | None = None) -> int:
        scratch_bytes = self.contract(type_of(scores)).scratch_bytes
        maps = as_maps(scores, self.layout)
        left, top, right, bottom = covered_box(frame_of_map(maps.shape[1], maps.shape[2], frame))
        return MaskType(bottom - top, right - left, _mask_dtype(maps).itemsize).nbytes + scratch_bytes

    def run(self, scores: Array, frame: Frame | None = None) -> Mask:
        self.contract(type_of(scores))
        maps = as_maps(scores, self.layout)
        if not np.isfinite([maps.min(), maps.max()]).all():
            raise InputError("the scores hold NaN or infinity, so they make no mask; check the model's input")
        frame = frame_of_map(maps.shape[1], maps.shape[2], frame)
        box = left, top, right, bottom = covered_box(frame)
        region = np.zeros((bottom - top, right - left), _mask_dtype(maps))
        for tile in tiles(frame, box):
            values = self._values(tile, tile.window(maps))
            np.copyto(region[tile.place], values, casting="unsafe", where=tile.inside)
        return Mask(region, frame.original_height, frame.original_width, top, left)

    def _values(self, tile: Tile, window: Array) -> Array:
        if len(window) > 1:
            return _best_classes(tile, window)
        return tile.bilinear(window[0]) > self.threshold if window.dtype.kind == "f" else tile.nearest(window[0])


def _mask_dtype(maps: Array) -> np.dtype[np.generic]:
    """Give the smallest type that holds the mask's values."""
    if len(maps) > 1:
        return np.min_scalar_type(len(maps) - 1)
    if maps.dtype.kind in "fb":
        return np.dtype(bool)
    least, most = int(maps.min()), int(maps.max())
    if least < 0 or most >= _MOST_CLASSES:
        raise InputError(f"a mask's classes are 0 to {_MOST_CLASSES - 1}, but the tensor holds {least} to {most}")
    return np.min_scalar_type(most)


def _best_classes(tile: Tile, window: Array) -> Array:
    """Give each pixel its best class. Most classes are never enlarged, since another beats them all over the tile."""
    first, *others = np.flatnonzero(window.max(axis=(1, 2)) >= window.min(axis=(1, 2)).max())
    best = tile.bilinear(window[first])
    classes = np.full(best.shape, first, np.uint16)
    for index in others:
        scores = tile.bilinear(window[index])
        classes[scores > best] = index
        np.maximum(best, scores, out=best)
    return classes
