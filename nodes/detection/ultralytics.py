"""The two layouts of Ultralytics' exports, and what their metadata says about them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from tightrope.nodes.base import Mismatch
from tightrope.nodes.detection.formats import Candidates, Extent, Format, as_table, require_scores, whole_output
from tightrope.nodes.detection.geometry import LARGEST_FRACTION, from_centres
from tightrope.nodes.tensors import expect_tensor, last_axes
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, Dim, RecordType, TensorType, Type
from tightrope.schemas.values import Array, Frame, type_of

Task = Literal["detect", "segment", "pose", "obb"]

_ROW_WIDTH = 6
_STATE_THE_TASK = "if it has masks, keypoints or angles, set `task`"


def stated_task(metadata: Mapping[str, str]) -> Task | None:
    """Give the task that a model's metadata names, if it is one that gives detections."""
    return next((task for task in get_args(Task) if task == metadata.get("task")), None)


def stated_numbers(metadata: Mapping[str, str], key: str) -> tuple[int, ...]:
    """Read an entry such as "[17, 3]". One that is missing gives ()."""
    return tuple(int(number) for number in re.findall(r"\d{1,9}", metadata.get(key, "")[:100]))


def is_rt_detr(metadata: Mapping[str, str]) -> bool:
    """Tell from a model's metadata whether it is RT-DETR, which takes a stretched photo and gives fractions of it."""
    return metadata.get("head") == "RTDETRDecoder"


def states_rows(metadata: Mapping[str, str]) -> bool:
    """Tell from a model's metadata whether it chooses its own boxes: with NMS inside, or without needing it."""
    return metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "") or is_rt_detr(metadata)


@dataclass(frozen=True, slots=True)
class _WithTask(Format):
    """A table whose last entries for each candidate depend on the task."""

    task: Task = "detect"
    keypoint_shape: tuple[int, int] = (17, 3)
    classes: Dim = None  # How many the model's metadata names.
    has_centres: bool = False  # Its rows have centres and sizes, whatever the task.

    def _table_and_extras(self, output: Type, scores: Type | None) -> tuple[TensorType, Dim]:
        """Give the table's type, and how many entries the task adds for each candidate."""
        whole = whole_output(output, scores)
        tensors = [expect_tensor(part) for part in whole.fields.values()] if isinstance(whole, RecordType) else []
        ranks = [len(tensor.shape or ()) for tensor in tensors]
        if self.task != "segment":
            if sorted(ranks) == [3, 4]:
                raise Mismatch("needs one tensor", advice="for a model that gives masks, set `task: segment`")
            points, numbers = self.keypoint_shape
            return expect_tensor(whole), {"detect": 0, "pose": points * numbers, "obb": 1}[self.task]
        if whole == UNKNOWN:
            return TensorType(), None
        if sorted(ranks) != [3, 4]:
            wanted = "a segmenter's two outputs: its table, and its prototypes [1, masks, height, width]"
            raise Mismatch(f"needs {wanted}", advice="write `in: NODE`, naming no output")
        return tensors[ranks.index(3)], last_axes(tensors[ranks.index(4)], 3, "prototypes [1, masks, height, width]")[0]

    def _split(self, output: Any) -> tuple[Array, Array | None]:
        """Give the table, and the prototypes if there are any."""
        if self.task != "segment":
            return output, None
        table, prototypes = sorted(output.values(), key=np.ndim)
        return table, prototypes[0]

    def _with_extras(self, found: Candidates, extras: Array, prototypes: Array | None) -> Candidates:
        if self.task == "pose":
            return replace(found, keypoints=extras.reshape(-1, *self.keypoint_shape))
        if self.task == "obb":
            return replace(found, angles=extras[:, 0])
        return found if prototypes is None else replace(found, mask_weights=extras, prototypes=prototypes)

    def _named_extras(self, count: Dim) -> str:
        """Give the end of the sum that an error gives for the table's width."""
        names = {"segment": f"{count or 'the'} mask weights", "pose": f"{count} for keypoints", "obb": "an angle"}
        return f" + {names[self.task]}" if self.task in names else ""


class Yolov8(_WithTask):
    """One column for each candidate: its centre, its size, the classes' scores, and what the task adds."""

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        table, extras = self._table_and_extras(boxes, scores)
        named = f"{self.classes} classes" if self.classes else "classes"
        wanted = f"YOLOv8's output [1, 4 + {named}{self._named_extras(extras)}, candidates]"
        width, candidates = last_axes(table, 2, wanted)
        if width is None or extras is None:
            return Extent(candidates, self.classes)
        classes = width - 4 - extras
        if classes < 1 or self.classes not in (None, classes):
            advice = "that looks like `format: rows`" if candidates == _ROW_WIDTH + extras else ""
            raise Mismatch(f"needs {wanted}", instead=f"not {table}", advice=advice)
        return Extent(candidates, classes)

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        classes = self.measure(type_of(boxes), None).classes or 0
        output, prototypes = self._split(boxes)
        table = as_table(output)
        if self.task == "detect" and _looks_like_rows(table):
            raise InputError(f"{type_of(output)} holds rows of corners, score and class; use `format: rows`")
        rows = table.T
        require_scores(rows[:, 4 : 4 + classes], output, f"check `format`, and {_STATE_THE_TASK}")
        found = Candidates(from_centres(rows[:, :2], rows[:, 2:4]), rows[:, 4 : 4 + classes])
        return self._with_extras(found, rows[:, 4 + classes :], prototypes)


class Rows(_WithTask):
    """One row for each object: its corners, its score, its class, and what the task adds.

    A rotated box has its centre and size in place of corners.
    """

    def measure(self, boxes: Type, scores: Type | None) -> Extent:
        table, extras = self._table_and_extras(boxes, scores)
        wanted = f"rows of corners, score and class, as [objects, {_ROW_WIDTH}{self._named_extras(extras)}]"
        objects, width = last_axes(table, 2, wanted)
        if width is not None and extras is not None and width != _ROW_WIDTH + extras:
            raise Mismatch(f"needs {wanted}", instead=f"not {table}", advice=f"check `format`, and {_STATE_THE_TASK}")
        return Extent(objects, None)

    def decode(self, boxes: Any, scores: Any, frame: Frame | None) -> Candidates:
        output, prototypes = self._split(boxes)
        rows = as_table(output)
        # The other rows are padding, and may hold anything. NaN is kept, to be refused.
        rows = rows[~(rows[:, 4] <= 0)]
        advice = "each row must be x1, y1, x2, y2, score, class"
        require_scores(rows[:, 4], output, advice)
        if not _are_classes(rows[:, 5]):
            raise InputError(f"the sixth column of {type_of(output)} does not hold whole numbers from 0; {advice}")
        corners = from_centres(rows[:, :2], rows[:, 2:4]) if self.has_centres or self.task == "obb" else rows[:, :4]
        if (corners <= LARGEST_FRACTION).all() and (corners[:, 2:] < corners[:, :2]).any():
            raise InputError(f"{type_of(output)} seems to hold centres and sizes, as fractions; {advice}")
        found = Candidates(corners, rows[:, 4:5], classes=rows[:, 5].astype(np.intp))
        return self._with_extras(found, rows[:, _ROW_WIDTH:], prototypes)


def _are_classes(column: Array) -> bool:
    return bool(((column >= 0) & (column < 1 << 31) & (column == np.rint(column))).all())


def _looks_like_rows(table: Array) -> bool:
    """Say whether a table holds rows. With few objects, its zeros would pass for scores, and nothing would be found."""
    if table.shape[1] != _ROW_WIDTH or not len(table):
        return False
    return bool(0 < table[0, 4] <= 1 and table[:, 4].max() <= 1 and _are_classes(table[:, 5]))
