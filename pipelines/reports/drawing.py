"""Results drawn on their picture. Fields are known by name, so any pipeline's records will do."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image as pillow
from PIL import ImageDraw, ImageFont

from tightrope.nodes.base import Contract, Op, expect
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import ImageType, TextType, Type
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Frame, Image

_COLOURS = ("#ff6b6b", "#51cf66", "#4dabf7", "#ffd43b", "#da77f2", "#ff922b", "#3bc9db", "#f783ac", "#a9e34b")
_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf")  # Pillow's own has few letters beyond English.
_MOST_MARKS = 1000
_MOST_NOTES = 10
_MOST_CHARACTERS = 80
_MOST_POINTS = 1000
_FURTHEST = 100_000  # Pillow's time grows with a line's length, even outside the picture.
_TEXT_BYTES = 2 * MiB  # One caption's mask, glyphs, and the encoder's rows.

_Point = tuple[float, float]
_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Mark(NamedTuple):
    """In the upright original's pixels. With no outline and no dots, it is a note on the whole picture."""

    caption: str
    colour: str = "white"
    outline: Sequence[_Point] = ()
    dots: Sequence[_Point] = ()


def marks_in(outputs: Mapping[str, Any]) -> list[Mark]:
    return list(islice((mark for name, value in outputs.items() for mark in _marks(name, value)), _MOST_MARKS))


def _marks(name: str, value: Any) -> Iterator[Mark]:
    if isinstance(value, str):
        yield Mark(_line(f"{name}: {value}"))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _marks(name, each)
    elif isinstance(value, Mapping):
        outline, dots = _points(value.get("quad")) or _corners(value.get("box")), _points(value.get("landmarks"))
        words = [each for each in value.values() if isinstance(each, str)]
        if outline or dots or "label" in value or "text" in value:
            kind = "" if "text" in value or not words else words[0]
            colour = _COLOURS[zlib.crc32(kind.encode(errors="replace")) % len(_COLOURS)] if outline or dots else "white"
            score = f" {value['score']:.2f}" if isinstance(value.get("score"), float | np.floating) else ""
            caption = " / ".join(words) or str(value.get("label", ""))
            yield Mark(_line(caption) + ("" if "text" in value else score), colour, outline, dots)
        for field, each in value.items():
            if not isinstance(each, str) or not (outline or dots or "label" in value or "text" in value):
                yield from _marks(field, each)


def _line(text: str) -> str:
    line = "".join(each if each.isprintable() else " " for each in text[: _MOST_CHARACTERS + 1])
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."


def _points(value: Any) -> list[_Point]:
    """Nothing, for a value that only has a shape's name."""
    with suppress(TypeError, ValueError):
        if value is not None and np.size(value) <= 2 * _MOST_POINTS:
            points = np.asarray(value, float).reshape(-1, 2)
            return [(x, y) for x, y in points.tolist()] if np.isfinite(points).all() else []
    return []


def _corners(box: Any) -> list[_Point]:
    if len(ends := _points(box)) != 2:
        return []
    (left, top), (right, bottom) = ends
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def load_font(file: Path | None, size: int) -> _Font:
    if file:
        try:
            return ImageFont.FreeTypeFont(file, size, layout_engine=ImageFont.Layout.BASIC)
        except OSError as error:
            raise InputError(f"{file} is not a TrueType or OpenType font: {error}") from None
    return ImageFont.load_default(size)


def system_font() -> Path | None:
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            return Path(str(ImageFont.truetype(name, layout_engine=ImageFont.Layout.BASIC).path))
    return None


class Draw(Op):
    """Draw `marks` (JSON) on the image, and save that as a JPEG at `target`. As an op, it is priced like any other."""

    font: Path | None = None

    def warm(self) -> None:
        blank = Image(np.zeros((32, 32, 3), np.uint8), Frame.of_original(32, 32))
        self._save(blank, [Mark("a", outline=_corners([1, 1, 9, 9]), dots=[(4, 4)])], io.BytesIO())

    def contract(self, image: Type, marks: Type, target: Type) -> Contract:
        # Pillow keeps four bytes a pixel.
        return Contract(TextType(), expect(image, ImageType).nbytes * 4 // 3 + _TEXT_BYTES)

    def run(self, image: Image, marks: str, target: str) -> str:
        with Path(target).open("wb") as file:
            self._save(image, [Mark(*each) for each in json.loads(marks)], file)
        return target

    def _save(self, image: Image, marks: Sequence[Mark], file: IO[bytes]) -> None:
        picture = pillow.fromarray(image.pixels)
        pen, size = ImageDraw.Draw(picture), max(11, round(max(picture.size) / 60))
        font, width = load_font(self.font, size), max(2, size // 6)

        def placed(points: Sequence[_Point]) -> list[_Point]:
            found = image.frame.find(np.array(points, float).reshape(-1, 2)).clip(-_FURTHEST, _FURTHEST)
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
