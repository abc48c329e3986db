"""Decoded pixels in any mode and orientation, read as upright RGB a strip at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image as pillow
from PIL.Image import Image as Picture
from PIL.Image import Transpose

from tightrope.nodes.imaging.strips import spans, strip_pixels, strip_rows
from tightrope.schemas.values import Array

if TYPE_CHECKING:
    from tightrope.nodes.imaging.colours import Conversion

WHITE, BLACK = (255, 255, 255), (0, 0, 0)

_TO_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# The EXIF orientations in which the upright picture's x, or y, runs against the stored order.
REVERSED_X, REVERSED_Y = (2, 3, 6, 7), (3, 4, 7, 8)


def reading_bytes(height: int, width: int) -> int:
    """Give the most that the copies of one strip take while an area of this size is read."""
    return 24 * strip_pixels(height, width) + 16 * width


def to_array(picture: Picture) -> Array:
    """Copy an RGB picture into a read-only array."""
    return np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height, picture.width, 3)


@dataclass(frozen=True, slots=True)
class Raster:
    """Stored pixels, with all that it takes to show them. No whole converted copy of them is ever made."""

    stored: Picture | Array
    orientation: int = 1
    background: tuple[int, int, int] = WHITE
    conversion: Conversion | None = None  # To sRGB.
    deep_levels: tuple[int, int] = (0, 65535)  # The values of black and white, in grey of more than 8 bits.

    @property
    def shape(self) -> tuple[int, int]:
        """The upright height and width."""
        height, width = self.stored.shape[:2] if isinstance(self.stored, np.ndarray) else self.stored.size[::-1]
        return (width, height) if self.orientation > 4 else (height, width)

    def read(self, left: int, top: int, right: int, bottom: int) -> Picture:
        """Give the pixels in a box of the upright picture, as RGB."""
        piece = self._piece(left, top, right, bottom)
        if piece.mode == "RGBA":
            ground = pillow.new("RGB", piece.size, self.background)
            ground.paste(piece, mask=piece)
            piece = ground
        return piece if self.orientation == 1 else piece.transpose(_TO_UPRIGHT[self.orientation])

    def pixels(self) -> Array:
        """Give the whole upright picture, as a new RGB array."""
        height, width = self.shape
        is_rgb_array = isinstance(self.stored, np.ndarray) and self.stored.shape[2:] == (3,)
        if is_rgb_array and self.orientation == 1 and self.conversion is None:
            return np.array(self.stored, order="C")
        pixels = np.empty((height, width, 3), np.uint8)
        for top, bottom in spans(0, height, strip_rows(width)):
            pixels[top:bottom] = to_array(self.read(0, top, width, bottom))
        return pixels

    def contrasting(self) -> tuple[int, int, int]:
        """White or black, whichever is further from the visible pixels."""
        height, width = self.shape
        counts = np.zeros(256)
        for top, bottom in spans(0, height, strip_rows(width)):
            piece = self._piece(0, top, width, bottom)
            if piece.mode != "RGBA":
                return WHITE
            counts += piece.convert("L").histogram(piece.getchannel("A"))
        return BLACK if (counts * np.arange(256)).sum() > 128 * counts.sum() else WHITE

    def _piece(self, left: int, top: int, right: int, bottom: int) -> Picture:
        """Give an upright box's pixels as RGB or RGBA, still in the stored orientation."""
        height, width = self.shape
        if self.orientation in REVERSED_X:
            left, right = width - right, width - left
        if self.orientation in REVERSED_Y:
            top, bottom = height - bottom, height - top
        if self.orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        if isinstance(self.stored, np.ndarray):
            piece = pillow.fromarray(np.ascontiguousarray(self.stored[top:bottom, left:right]))
        else:
            piece = self.stored.crop((left, top, right, bottom))
        if piece.mode.startswith("I"):
            piece = _from_16_bits(piece, *self.deep_levels)
        if piece.mode == "La":  # Pillow converts it to nothing else.
            piece = piece.convert("LA")
        mode = "RGBA" if piece.has_transparency_data else "RGB"
        if self.conversion is None:
            return _in_mode(piece, mode)
        if mode == "RGB":
            return self.conversion.convert(_in_mode(piece, self.conversion.mode))
        piece = _in_mode(piece, "RGBA")
        alpha = piece.getchannel("A")
        piece = self.conversion.convert(piece.convert(self.conversion.mode))
        piece.putalpha(alpha)
        return piece


def _in_mode(piece: Picture, mode: str) -> Picture:
    return piece if piece.mode == mode else piece.convert(mode)


def _from_16_bits(piece: Picture, black: int, white: int) -> Picture:
    """Scale deep grey, which Pillow's own conversion would clip."""
    deep = np.asarray(piece)
    span = abs(white - black)
    grey = pillow.fromarray(((abs(deep.astype(np.int32) - black) * 255 + span // 2) // span).astype(np.uint8))
    if "transparency" in piece.info:
        grey.putalpha(pillow.fromarray(deep != piece.info["transparency"]))
    return grey
