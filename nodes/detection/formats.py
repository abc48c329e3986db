"""How each family of detectors lays out its outputs: `measure` checks their types, and `decode` reads their values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tightrope.nodes.base import Mismatch, expect
from tightrope.nodes.detection.geometry import from_centres
from tightrope.nodes.tensors import expect_tensor, last_axes, softmax, working_dtype
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, Dim, RecordType, Type
from tightrope.schemas.values import Array, Frame, type_of

T = TypeVar("T")

_STRIDES = (8, 16, 32)
_SCORE_SLACK = 0.05  # A quantised model may pass 0 and 1 a little.
_YUNET_WIDTHS = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}


class Extent(NamedTuple):
    """How many candidates and classes a detector's outputs have, where that is known."""

    candidates: Dim
    classes: Dim


@dataclass(frozen=True, slots=True)
class Candidates:
    """All that a detector proposes, before any is dropped."""

    boxes: Array  # [candidates, 4]
    scores: Array  # [candidates, classes]
    landmarks: Array | None = None  # [candidates, points, 2]
    classes: Array | None = None  # [candidates], where the model has chosen them. `scores` then has one column.
    keypoints: Array | None = None  # [candidates, points, 2], or 3 with a score for each
    angles: Array | None = None  # [candidates], by which the boxes are turned
    mask_weights: Array | None = None  # [candidates, masks]
    prototypes: Array | None = None  # [masks, height, width]


class Format:
    """A layout of detectors' outputs. `scores` is None where the op was given the model's whole output."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        """Check the outputs' types, and count what they hold. Raises Mismatch."""
        raise NotImplementedError

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        """Read the outputs' values. `frame` is that of the model's input, if it is known."""
        raise NotImplementedError


class Yolox(Format):
    """One row for each cell of three grids: offsets, log sizes, objectness and the classes' scores."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        wanted = "YOLOX's output [1, cells, 5 + classes]"
        cells, width = last_axes(expect_tensor(whole_output(boxes, scores)), 2, wanted)
        return Extent(cells, _classes_after(5, width, wanted, boxes))

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        rows = as_table(boxes)
        cells, strides = _grid(len(rows), frame)
        require_scores(rows[:, 4:], boxes, "check `format`")
        return Candidates(_cell_boxes(rows, cells, strides), rows[:, 5:] * rows[:, 4:5])


class Yunet(Format):
    """Four tensors for each of three grids: two scores, boxes and landmarks."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        if whole_output(boxes, scores) == UNKNOWN:
            return Extent(None, 1)
        fields = expect(boxes, RecordType).fields
        total: Dim = 0
        for stride in _STRIDES:
            counts = set()
            for kind, width in _YUNET_WIDTHS.items():
                name = f"{kind}_{stride}"
                if name not in fields:
                    raise Mismatch("needs all of YuNet's outputs", instead=f"but {boxes} has no {name}")
                wanted = f"{name} as [1, cells, {width}]"
                cells, columns = last_axes(expect_tensor(fields[name]), 2, wanted)
                if cells is not None:
                    counts.add(cells)
                if columns not in (width, None) or len(counts) > 1:
                    raise Mismatch(f"needs {wanted}", instead=f"not {fields[name]}")
            total = None if total is None or not counts else total + counts.pop()
        return Extent(total, 1)

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        face, present, offsets, points = (
            np.concatenate([as_table(boxes[f"{kind}_{stride}"]) for stride in _STRIDES]) for kind in _YUNET_WIDTHS
        )
        cells, strides = _grid(len(face), frame)
        landmarks = (points.reshape(-1, 5, 2) + cells[:, None]) * strides[:, None]
        return Candidates(_cell_boxes(offsets, cells, strides), face * present, landmarks)


class Boxes(Format):
    """One tensor of corners, and one of scores."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        if scores is None:
            if boxes == UNKNOWN:
                return Extent(None, None)
            boxes, scores = _pick_pair(boxes.fields if isinstance(boxes, RecordType) else {})
        corners, table = expect_tensor(boxes, "boxes"), expect_tensor(scores, "scores")
        wanted = "boxes [1, candidates, 4]"
        candidates, width = last_axes(corners, 2, wanted, "boxes")
        if width not in (4, None):
            raise Mismatch(f"needs {wanted}", "boxes", instead=f"not {corners}")
        if corners.shape is None or table.shape is None:
            return Extent(candidates, None)
        wanted = f"a score, or a row of scores, for each box of {corners}"
        if len(table.shape) < len(corners.shape):
            rows, classes = Extent(last_axes(table, 1, wanted, "scores")[0], 1)
        else:
            rows, classes = last_axes(table, 2, wanted, "scores")
        if classes == 0 or (None not in (rows, candidates) and rows != candidates):
            raise Mismatch(f"needs {wanted}", "scores", instead=f"not {table}")
        return Extent(rows if candidates is None else candidates, classes)

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        if scores is None:
            boxes, scores = _pick_pair(boxes)
        return Candidates(as_table(boxes), as_table(scores[..., None] if scores.ndim < boxes.ndim else scores))


class Detr(Boxes):
    """Centres and sizes as fractions, and logits whose last column stands for "no object"."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        queries, width = super().measure(boxes, scores)
        return Extent(queries, _classes_after(1, width, "DETR's logits [1, queries, classes + 1]", scores or boxes))

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        raw = super().decode(boxes, scores, frame)
        return Candidates(from_centres(raw.boxes[:, :2], raw.boxes[:, 2:]), softmax(raw.scores)[:, :-1])


# The layouts that take no parameters. ultralytics.py has the others.
FORMATS: dict[str, Format] = {"yolox": Yolox(), "detr": Detr(), "yunet": Yunet(), "boxes": Boxes()}


def whole_output(output: Type, scores: Type | None) -> Type:
    """Give the output's type, or raise Mismatch if the `scores` port is wired too."""
    if scores is not None:
        raise Mismatch("this format takes the model's whole output", "scores", advice="write `in: NODE`, with no ports")
    return output


def require_scores(scores: Array, output: Array, advice: str) -> None:
    """Raise InputError if what was read as scores from a model's output is not from 0 to 1."""
    least, most = scores.min(initial=0), scores.max(initial=0)
    if least < -_SCORE_SLACK or most > 1 + _SCORE_SLACK:
        worst = most if most > 1 + _SCORE_SLACK else least
        raise InputError(f"read in this format, {type_of(output)} has a score of {worst:.4g}, not 0 to 1; {advice}")


def _classes_after(others: int, width: Dim, wanted: str, given: Type) -> Dim:
    if width is not None and width <= others:
        raise Mismatch(f"needs {wanted}", instead=f"not {given}")
    return None if width is None else width - others


def _pick_pair(outputs: Mapping[str, T]) -> tuple[T, T]:
    """Find the boxes and the scores among a model's outputs, by their names."""

    def named(words: Sequence[str]) -> list[T]:
        return [output for name, output in outputs.items() if any(word in name.lower() for word in words)]

    boxes, scores = named(["box"]), named(["score", "logit", "conf"])
    if len(boxes) != 1 or len(scores) != 1:
        among = f" among {', '.join(outputs)}" if outputs else ""
        raise Mismatch(
            f"finds no boxes and scores{among}", advice="name them, as `in: {boxes: NODE.A, scores: NODE.B}`"
        )
    return boxes[0], scores[0]


def as_table(tensor: Array) -> Array:
    """Give a tensor's last two axes, as floats."""
    return np.asarray(tensor.reshape(tensor.shape[-2:]), working_dtype(tensor.dtype))


def _grid(count: int, frame: Frame | None) -> tuple[Array, Array]:
    """Give each row's cell [x, y] and its stride. With no frame, the model's input is taken to be square."""
    side = 32 * math.isqrt(count // 21)  # A cell of stride 32 holds 4 of stride 16 and 16 of stride 8.
    height, width = (frame.height, frame.width) if frame else (side, side)
    shapes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in _STRIDES]
    counts = [rows * columns for rows, columns in shapes]
    if sum(counts) != count:
        raise InputError(
            f"the model gave {count} rows, but a {height}x{width} input has {sum(counts)} cells at strides "
            "8, 16 and 32; check `format`"
        )
    cells = np.concatenate([np.indices(shape, np.float32)[::-1].reshape(2, -1).T for shape in shapes])
    return cells, np.repeat(np.array(_STRIDES, np.float32), counts)[:, None]


def _cell_boxes(rows: Array, cells: Array, strides: Array) -> Array:
    return from_centres((cells + rows[:, :2]) * strides, np.exp(rows[:, 2:4]) * strides)
