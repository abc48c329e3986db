"""Cutting, turning and warping an image together with its frame."""

from __future__ import annotations

import numpy as np

from tightrope.schemas.values import Array, Frame, Image

# numpy's code for copying, which becomes resident when it is first run.
COPY_BYTES = 1 << 19
# OpenCV's tiles of coordinates, for each of its threads.
WARP_BYTES = 1 << 20


def shift(x: float, y: float) -> Array:
    """Give the 3x3 matrix that moves points by x and y."""
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def corners(left: float, top: float, right: float, bottom: float) -> Array:
    """Give a box's corners, clockwise from the top left."""
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)


def cut(image: Image, left: int, top: int, right: int, bottom: int, quarters: int = 0) -> Image:
    """Give a box of the image, turned anticlockwise by that many quarters."""
    height, width = bottom - top, right - left
    frame = image.frame.then(height, width, shift(left, top))
    for _ in range(quarters % 4):
        frame = frame.then(frame.width, frame.height, np.array([[0.0, -1, frame.width], [1, 0, 0], [0, 0, 1]]))
    view = image.pixels[top:bottom, left:right]
    # A view would keep the whole image alive after the plan has counted it as freed.
    return Image((np.rot90(view, quarters) if quarters else view).copy(), frame)


def warp(
    image: Image, height: int, width: int, to_source: Array, *, fill: tuple[int, int, int] | None, cubic: bool = False
) -> Image:
    """Give a new image whose points `to_source` maps into the old. Outside it is `fill`, or else the nearest edge."""
    import cv2

    # OpenCV puts whole coordinates at pixels' centres, and frames put them at their corners.
    matrix = shift(-0.5, -0.5) @ to_source @ shift(0.5, 0.5)
    pixels = cv2.warpPerspective(
        image.pixels,
        matrix,
        (width, height),
        flags=(cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT,
        borderValue=fill or (0, 0, 0),
    )
    return Image(pixels, image.frame.then(height, width, to_source))


def warm_warp(*, cubic: bool = False) -> None:
    """Load OpenCV, with a warp that is large enough to start its threads."""
    blank = Image(np.zeros((8, 8, 3), np.uint8), Frame.of_original(8, 8))
    warp(blank, 384, 384, np.diag([0.03, 0.03, 1]), fill=None, cubic=cubic)
