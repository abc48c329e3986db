"""What there is to draw in a result. Fields are known by name, so any pipeline's records will do."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from tightrope.reports.text import shortened
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Mask

_COLOURS = ("#ff6b6b", "#51cf66", "#4dabf7", "#ffd43b", "#da77f2", "#ff922b", "#3bc9db", "#f783ac", "#a9e34b")
_MOST_MARKS = 1000
_MOST_CHARACTERS = 80
_MOST_POINTS_IN_A_SHAPE = 1000
_MOST_POINTS = 10_000
_FURTHEST = 1e9
_LEAST_KEYPOINT_SCORE = 0.5
# COCO's 17 keypoints are the nose, and then left and right: eyes, ears, shoulders, elbows, wrists, hips, knees, ankles.
_BODY_POINTS = 17
_BODY_PATHS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
MARKS_BYTES = 2 * MiB  # The most that one picture's marks take within those limits, with their JSON.

Point = tuple[float, float]


class Mark(NamedTuple):
    """A shape in the upright original's pixels. With no outline and no dots, it is a note on the whole picture."""

    caption: str
    colour: str = "white"
    outline: Sequence[Point] = ()
    dots: Sequence[Point] = ()
    lines: Sequence[Sequence[Point]] = ()


def marks_in(outputs: Mapping[str, Any]) -> list[Mark]:
    """Give the first marks in a result, as many as one picture may have."""
    found = (mark for name, value in outputs.items() for mark in _marks(name, value))
    marks, points = [], 0
    for mark in islice(found, _MOST_MARKS):
        points += len(mark.outline) + len(mark.dots) + 2 * len(mark.lines)
        if points > _MOST_POINTS:
            break
        marks.append(mark)
    return marks


def masks_in(outputs: Mapping[str, Any]) -> Iterator[tuple[Mask, str]]:
    """Give the first masks in a result, each with the colour of the record that it is in."""
    return islice(_masks(list(outputs.values()), _COLOURS[0]), _MOST_MARKS)


def _masks(value: Any, colour: str) -> Iterator[tuple[Mask, str]]:
    if isinstance(value, Mask):
        yield value, colour
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _masks(element, colour)
    elif isinstance(value, Mapping):
        yield from _masks(list(value.values()), _colour_of(value))


def _marks(name: str, value: Any) -> Iterator[Mark]:
    if isinstance(value, str):
        yield Mark(_caption(f"{name}: {value[:_MOST_CHARACTERS]}"))
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _marks(name, element)
    elif isinstance(value, Mapping):
        mark = _mark_of(value)
        if mark:
            yield mark
        for field_name, field in value.items():
            is_in_the_caption = mark and isinstance(field, str)
            if not is_in_the_caption:
                yield from _marks(field_name, field)


def _mark_of(record: Mapping[str, Any]) -> Mark | None:
    """Give a record's own mark, if it has a shape, a label or a text."""
    outline = _points(record.get("quad")) or _corners(record.get("box"))
    keypoints = _seen_keypoints(record.get("keypoints"))
    dots = _points(record.get("landmarks")) + [point for point in keypoints if point]
    is_text = "text" in record
    if not (outline or dots or is_text or "label" in record):
        return None
    words = [field[: _MOST_CHARACTERS + 1] for field in record.values() if isinstance(field, str)]
    caption = _caption(" / ".join(words) or str(record.get("label", "")))
    if not is_text and isinstance(record.get("score"), float | np.floating):
        caption += f" {record['score']:.2f}"
    if isinstance(record.get("id"), int):
        caption = f"#{record['id']} {caption}"
    if not (outline or dots):
        return Mark(caption)
    return Mark(caption, _colour_of(record), outline, dots, _limbs(keypoints))


def _colour_of(record: Mapping[str, Any]) -> str:
    """Give a tracked object a colour of its own, and any other the colour of its class."""
    if isinstance(number := record.get("id"), int):
        return _COLOURS[number % len(_COLOURS)]
    words = (field[: _MOST_CHARACTERS + 1] for field in record.values() if isinstance(field, str))
    category = "" if "text" in record else next(words, "")
    return _COLOURS[zlib.crc32(category.encode(errors="replace")) % len(_COLOURS)]


def _seen_keypoints(value: Any) -> list[Point | None]:
    """Read keypoints, each [x, y] or [x, y, score]. One with a low score is None."""
    try:
        table = np.asarray(value[:_MOST_POINTS_IN_A_SHAPE], float)
    except (TypeError, ValueError, OverflowError, KeyError, IndexError):
        return []
    if table.shape[1:] not in ((2,), (3,)):
        return []
    is_seen = table[:, 2:].min(axis=1, initial=1) >= _LEAST_KEYPOINT_SCORE
    return [point if seen else None for point, seen in zip(_points(table[:, :2]), is_seen, strict=False)]


def _limbs(keypoints: Sequence[Point | None]) -> list[tuple[Point, Point]]:
    if len(keypoints) != _BODY_POINTS:
        return []
    ends = ((keypoints[first], keypoints[second]) for path in _BODY_PATHS for first, second in pairwise(path))
    return [(start, end) for start, end in ends if start and end]


def _caption(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in shortened(text, _MOST_CHARACTERS))


def _points(value: Any) -> list[Point]:
    """Read a value as points, or give none for one that only has a shape's name."""
    try:
        if len(value) > 2 * _MOST_POINTS_IN_A_SHAPE or np.size(value) > 2 * _MOST_POINTS_IN_A_SHAPE:
            return []
        points = np.asarray(value, float).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        return []
    if not (abs(points) < _FURTHEST).all():  # This is false for NaN too.
        return []
    return [(x, y) for x, y in points.round(2).tolist()]


def _corners(box: Any) -> list[Point]:
    ends = _points(box)
    if len(ends) != 2:
        return []
    (left, top), (right, bottom) = ends
    return [(left, top), (right, top), (right, bottom), (left, bottom)]
