"""The `detections` op."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Mismatch
from tightrope.nodes.detection.formats import FORMATS
from tightrope.nodes.detection.geometry import BOX, POINT, boxes_of, has_area, on_original, quads_of, suppress
from tightrope.nodes.labels.labelled import Labelled, label_of
from tightrope.nodes.tensors import NUMPY_BYTES
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.types import ListType, NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import Array, Frame, Record, type_of

_FIELDS = {"box": BOX, "score": NumberType(), "index": NumberType(), "label": TextType()}
_DEFAULT_IOU = 0.45
_LARGEST_FRACTION = 2  # Fractions pass 1 a little, where an object runs off the picture.
_BACKGROUND_NAMES = {"", "background", "bg"}
_SCRATCH_PER_CANDIDATE = 640
_COPIES_OF_SCORES = 3
_NAMES_SEARCHED = 25_000  # For a misspelt name.

_Class = NonNegativeInt | str
_Classes = Annotated[
    tuple[_Class, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given),
    Field(min_length=1),
]


class Detections(Labelled):
    """A detector's finds, as `[{box, score, index, label}]`, best first; `yunet` adds five `landmarks`, each [x, y].

    `box` is [x1, y1, x2, y2] in the upright original's pixels, clipped to it; a box wholly outside is dropped.
    It reads an `infer` node. For `boxes` and `detr` it finds the two tensors by their names, or takes them as
    `in: {boxes: ..., scores: ...}`.

    With `yunet`, `score` is the product of the model's two scores. OpenCV's FaceDetectorYN gives the square root of
    that, so square a threshold that comes from there: its 0.9 is `min_score: 0.81`.
    """

    format: Literal["yolox", "yolov8", "detr", "yunet", "boxes"]
    """The layout of the model's outputs. `boxes` is corners [1, N, 4] with scores [1, N] or [1, N, classes]."""
    min_score: FiniteFloat = 0.3
    """Drop what scores lower."""
    iou: Annotated[float, Field(ge=0, le=1)] | None = None
    """Of two boxes of one class that overlap by more than this, keep the better. By default 0.45; `detr` keeps all."""
    classes: _Classes | None = None
    """Keep only these, by name or by index."""
    max: PositiveInt = 100
    """How many to give, at most."""
    normalized: bool | None = None
    """For `boxes`: whether corners are fractions of the model's input, and not pixels. By default they are if none
    that passes `min_score` is above 2."""
    background: bool | None = None
    """For `boxes`: whether class 0 means "nothing here". By default it does if `labels` is one name short or starts
    with "background", or, with no `labels`, if every row of scores sums to 1. `index` is always the scores' column."""

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        if self.format != "boxes" and (self.normalized is not None or self.background is not None):
            raise ValueError("`normalized` and `background` are for `format: boxes`")
        return self

    def bind(self, context: Context) -> Self:
        bound = super().bind(context)
        self._chosen_classes(bound.known_names or self._own_names, count=None)
        return bound

    def contract(self, boxes: Type, scores: Type | None = None, frame: Type | None = None) -> Contract:
        candidates, classes = FORMATS[self.format].measure(boxes, scores)
        if classes is not None:
            self._chosen_classes(self._class_names(classes), classes)
        fields = {**_FIELDS, "landmarks": ListType(POINT, 5)} if self.format == "yunet" else _FIELDS
        most = self.max if candidates is None else min(self.max, candidates)
        row_bytes = _SCRATCH_PER_CANDIDATE + _COPIES_OF_SCORES * _float_bytes(boxes, scores) * ((classes or 1) + 5)
        return Contract(ListType(RecordType(fields), most), NUMPY_BYTES + (candidates or most) * row_bytes)

    def run(self, boxes: Any, scores: Array | None = None, frame: Frame | None = None) -> list[Record]:
        layout = FORMATS[self.format]
        layout.measure(type_of(boxes), None if scores is None else type_of(scores))
        # A cell with nothing in it may hold any size, even one that overflows. Such boxes are dropped.
        with np.errstate(over="ignore", invalid="ignore"):
            found = layout.decode(boxes, scores, frame)
            names = self._class_names(found.scores.shape[1])
            rows, classes = self._passing(found.scores, names)
            corners = self._in_pixels(found.boxes[rows], frame)
            placed = boxes_of(on_original(quads_of(corners), frame))
        kept = np.flatnonzero(np.isfinite(corners).all(axis=1) & has_area(corners) & has_area(placed))
        if self.iou is not None or self.format != "detr":
            kept = kept[
                suppress(corners[kept], classes[kept], _DEFAULT_IOU if self.iou is None else self.iou, self.max)
            ]
        kept = kept[: self.max]
        rows, classes = rows[kept], classes[kept]
        columns = {
            "box": placed[kept].tolist(),
            "score": found.scores[rows, classes].tolist(),
            "index": classes.tolist(),
            "label": [label_of(index, names) for index in classes.tolist()],
        }
        if found.landmarks is not None:
            # Not clipped: aligning a face at the picture's edge needs their true places.
            columns["landmarks"] = (frame.locate(found.landmarks[rows]) if frame else found.landmarks[rows]).tolist()
        return [Record(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]

    def _passing(self, scores: Array, names: Sequence[str]) -> tuple[Array, Array]:
        """The rows that score high enough in a wanted class, best first, and the class of each."""
        first = int(self._has_background(scores, names))
        best = scores[:, first:].max(axis=1, initial=-np.inf)
        if np.isnan(best).any():
            raise InputError("the scores hold NaN, so they cannot be ranked; check the model's input")
        rows = np.flatnonzero(best >= self.min_score)
        rows = rows[np.argsort(-best[rows], kind="stable")]
        classes = scores[rows, first:].argmax(axis=1) + first
        if self.classes is None:
            return rows, classes
        chosen = self._chosen_classes(names, scores.shape[1])
        if first and chosen == [0]:
            raise Mismatch("class 0 is the background, so `classes` keeps nothing", advice="count from 1")
        wanted = np.isin(classes, chosen)
        return rows[wanted], classes[wanted]

    def _in_pixels(self, corners: Array, frame: Frame | None) -> Array:
        fractions = self.format == "detr" or self.normalized
        if self.format == "boxes" and self.normalized is None:
            fractions = not (corners > _LARGEST_FRACTION).any()
        return corners * ((frame.width, frame.height) * 2) if fractions and frame else corners

    def _has_background(self, scores: Array, names: Sequence[str]) -> bool:
        if self.format != "boxes" or scores.shape[1] < 2:
            return False
        if self.background is not None:
            return self.background
        if names:
            return names[0].strip("_").lower() in _BACKGROUND_NAMES
        # A softmax must give some class to a box with nothing in it.
        return bool(np.allclose(scores.sum(axis=1), 1, atol=1e-2))

    @property
    def _own_names(self) -> tuple[str, ...]:
        return ("face",) if self.format == "yunet" else ()

    def _class_names(self, classes: int) -> Sequence[str]:
        names = self.known_names
        may_have_background = self.format == "boxes" and self.background is not False
        # Where the first is blank, the file has left room for the background already.
        if may_have_background and names and names[0] and len(names) == classes - 1:
            return names.after_background()
        if self.format == "detr" and len(names) == classes + 1 and names[0]:
            return names[:-1]
        return self.names_of(classes) or self._own_names

    def _chosen_classes(self, names: Sequence[str], count: int | None) -> list[int]:
        """The indexes of `classes`. Raises Mismatch for one that the model does not have."""
        for chosen in self.classes or ():
            if isinstance(chosen, str) and chosen not in names:
                advice = (
                    did_you_mean(chosen, set(islice(names, _NAMES_SEARCHED)) - {""})
                    or "; give `labels`, or use indexes"
                )
                raise Mismatch(f"`classes` has {chosen!r}, which is no class's name{advice}")
            if isinstance(chosen, int) and count is not None and chosen >= count:
                raise Mismatch(f"`classes` has {chosen}", instead=f"but the model's classes are 0 to {count - 1}")
        wanted = set(self.classes or ())
        by_index = [chosen for chosen in wanted if isinstance(chosen, int)]
        if len(by_index) == len(wanted):
            return by_index
        return [index for index, name in enumerate(names) if name in wanted] + by_index


def _float_bytes(*given: Type | None) -> int:
    """The size of one number in the type that scores are worked on in."""
    tensors: list[Type | None] = []
    for port_type in given:
        tensors += port_type.fields.values() if isinstance(port_type, RecordType) else [port_type]
    return 8 if any(isinstance(tensor, TensorType) and tensor.dtype == "float64" for tensor in tensors) else 4
