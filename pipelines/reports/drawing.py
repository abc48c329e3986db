"""Drawing marks on a picture, as an op."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image as pillow
from PIL import ImageDraw, ImageFont

from tightrope.nodes.base import Contract, Op, expect
from tightrope.reports.marks import Mark, Point
from tightrope.reports.mask_files import StoredMask, tint
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, TextType, Type
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Frame, Image

_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf")  # Pillow's own has few letters beyond English.
_MOST_NOTES = 10
_FURTHEST = 100_000  # Pillow's time grows with a line's length, even outside the picture.
_TEXT_BYTES = 2 * MiB  # The parsed marks, one caption's mask, glyphs, and the encoder's rows.

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def load_font(file: Path | None, size: int) -> _Font:
    """Open a font file at this size, or Pillow's own font if there is no file."""
    if file:
        try:
            return ImageFont.FreeTypeFont(file, size, layout_engine=ImageFont.Layout.BASIC)
        except OSError as error:
            raise InputError(f"{file} is not a TrueType or OpenType font: {error}") from None
    return ImageFont.load_default(size)


def system_font() -> Path | None:
    """Find a common installed font that has more letters than English needs."""
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            return Path(str(ImageFont.truetype(name, layout_engine=ImageFont.Layout.BASIC).path))
    return None


class Draw(Op):
    """Draw marks on the image, and save that as a JPEG. As an op, it is counted in the budget like any other.

    `order` is JSON with the `marks`, the `masks`, the `mask_file` that holds those, and the `target` file. JSON can
    carry a file name that is not UTF-8.
    """

    font: Path | None = None

    def warm(self) -> None:
        blank = Image(np.zeros((32, 32, 3), np.uint8), Frame.of_original(32, 32))
        picture = pillow.fromarray(blank.pixels)
        tint(picture, blank.frame, StoredMask(0, "?", 0, 0, 1, 1, "white"), io.BytesIO(b"\1"))
        self._save(picture, blank.frame, [Mark("a", outline=[(1, 1), (9, 1), (9, 9)], dots=[(4, 4)])], io.BytesIO())

    def contract(self, image: Type, order: Type) -> Contract:
        # Pillow keeps four bytes a pixel.
        return Contract(TextType(), expect(image, ImageType).nbytes * 4 // 3 + _TEXT_BYTES)

    def run(self, image: Image, order: str) -> str:
        fields = json.loads(order)
        picture = pillow.fromarray(image.pixels)
        if fields["masks"]:
            with Path(fields["mask_file"]).open("rb") as masks:
                for mask in reversed(fields["masks"]):
                    tint(picture, image.frame, StoredMask(*mask), masks)
        with Path(fields["target"]).open("wb") as file:
            self._save(picture, image.frame, [Mark(*mark) for mark in fields["marks"]], file)
        return ""

    def _save(self, picture: pillow.Image, frame: Frame, marks: Sequence[Mark], file: IO[bytes]) -> None:
        pen, size = ImageDraw.Draw(picture), max(11, round(max(picture.size) / 60))
        font, width = load_font(self.font, size), max(2, size // 6)

        def placed(points: Sequence[Point]) -> list[Point]:
            found = frame.find(np.array(points, float).reshape(-1, 2)).clip(-_FURTHEST, _FURTHEST)
            return [(x, y) for x, y in found.tolist()]

        def write(mark: Mark, x: float, y: float) -> None:
            length, height = pen.textlength(mark.caption, font) + 4, size * 1.25
            x, y = max(0, min(x, picture.width - length)), max(0, min(y, picture.height - height))
            pen.rectangle((x, y, x + length, y + height), mark.colour)
            pen.text((x + 2, y), mark.caption, "black", font)

        shapes = [mark for mark in reversed(marks) if mark.outline or mark.dots]  # The best comes last, on top.
        for mark in shapes:
            if outline := placed(mark.outline):
                pen.line([*outline, *outline[:2]], mark.colour, width, joint="curve")
            for line in mark.lines:
                pen.line(placed(line), mark.colour, width)
            for dot in placed(mark.dots):
                pen.circle(dot, width + 1, mark.colour, "black")
        for mark in shapes:
            if mark.caption.strip():
                across, down = zip(*placed(mark.outline or mark.dots), strict=True)
                write(mark, min(across) - width // 2, min(down) - size * 1.25)
        notes = (mark for mark in marks if not (mark.outline or mark.dots))
        for row, mark in enumerate(islice(notes, _MOST_NOTES)):
            write(mark, 0, row * size * 1.25)
        picture.save(file, "JPEG", quality=90, subsampling=0)
