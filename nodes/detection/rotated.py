"""Rotated boxes: upright ones [x1, y1, x2, y2], each turned clockwise about its centre by an angle in radians."""

from __future__ import annotations

import numpy as np

from tightrope.nodes.detection.geometry import quads_of
from tightrope.schemas.values import Array

_TINY = 1e-12


def turned_quads(boxes: Array, angles: Array) -> Array:
    """Give the four corners of each box, clockwise from the one that was its top left."""
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    across, down = np.moveaxis(quads_of(boxes) - centres, -1, 0)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    turned: Array = centres + np.stack((across * cos - down * sin, across * sin + down * cos), axis=-1)
    return turned


def suppress_rotated(boxes: Array, angles: Array, classes: Array, iou: float, most: int) -> Array:
    """Keep the first `most` boxes, best first, that overlap no better one of their class by more than `iou`.

    A box that is dropped still drops others, as in the "Fast NMS" that these detectors are scored with.
    """
    gaussians = _as_gaussians(boxes.astype(np.float64), angles.astype(np.float64))
    kept: list[int] = []
    for index in range(len(boxes)):
        rivals = np.flatnonzero(classes[:index] == classes[index])
        if not len(rivals) or _probiou(gaussians[:, index, None], gaussians[:, rivals]).max() <= iou:
            kept.append(index)
        if len(kept) == most:
            break
    return np.array(kept, np.intp)


def _as_gaussians(boxes: Array, angles: Array) -> Array:
    """Give the mean x and y, and the covariances xx, yy and xy, of the points in each box, as five rows."""
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    along, athwart = ((boxes[:, 2:] - boxes[:, :2]) ** 2 / 12).T
    cos, sin = np.cos(angles), np.sin(angles)
    xx, yy = along * cos**2 + athwart * sin**2, along * sin**2 + athwart * cos**2
    return np.stack((x, y, xx, yy, (along - athwart) * cos * sin))


def _probiou(first: Array, second: Array) -> Array:
    """Give one minus the Hellinger distance between Gaussians: ProbIoU, from Llerena et al. (arXiv:2106.06072)."""

    def determinant(gaussians: Array) -> Array:
        xx, yy, xy = gaussians[2:]
        result: Array = np.maximum(xx * yy - xy**2, _TINY)
        return result

    mean = (first + second) / 2
    (dx, dy), (xx, yy, xy) = first[:2] - second[:2], mean[2:]
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant(mean)
    unlike = np.log(determinant(mean) / np.sqrt(determinant(first) * determinant(second)))
    bhattacharyya = np.maximum(apart / 8 + unlike / 2, 0)
    overlaps: Array = 1 - np.sqrt(1 - np.exp(-bhattacharyya))
    return overlaps
