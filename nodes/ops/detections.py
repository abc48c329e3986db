"""The `detections` op."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from tightrope.nodes.base import Context, Contract, Mismatch
from tightrope.nodes.detection.formats import FORMATS, Candidates, Format
from tightrope.nodes.detection.geometry import (
    BOX,
    LARGEST_FRACTION,
    POINT,
    boxes_of,
    has_area,
    on_original,
    quads_of,
    suppress,
)
from tightrope.nodes.detection.masks import mask_bytes, object_mask
from tightrope.nodes.detection.rotated import suppress_rotated, turned_quads
from tightrope.nodes.detection.ultralytics import (
    Rows,
    Task,
    Yolov8,
    is_rt_detr,
    stated_numbers,
    stated_task,
    states_rows,
)
from tightrope.nodes.imaging.projection import TILE_BYTES, frame_of_map
from tightrope.nodes.labels.files import names_in_metadata
from tightrope.nodes.labels.labelled import Labelled, label_of
from tightrope.nodes.tensors import NUMPY_BYTES, working_bytes
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import ListType, MaskType, NumberType, RecordType, TensorType, TextType, Type
from tightrope.schemas.values import Array, Frame, Record, type_of

_FIELDS = {"box": BOX, "score": NumberType(), "index": NumberType(), "label": TextType()}
_FORMATS_WITH_TASKS = ("yolov8", "rows")
_COCO_KEYPOINTS = (17, 3)
_DEFAULT_IOU = 0.45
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


class _Chosen(NamedTuple):
    """The candidates that are kept, best first."""

    rows: Array
    classes: Array
    boxes: Array  # In the original's pixels.
    quads: Array  # In the pixels of the model's input.


class Detections(Labelled):
    """A detector's finds, as `[{box, score, index, label}]`, best first; `yunet` adds five `landmarks`, each [x, y].

    `box` is [x1, y1, x2, y2] in the upright original's pixels, clipped to it; a box wholly outside is dropped.
    It reads an `infer` node. For `boxes` and `detr` it finds the two tensors by their names, or takes them as
    `in: {boxes: ..., scores: ...}`.

    With `yolov8` and `rows`, the `task` adds a field. `pose` adds `keypoints`, each [x, y, score] or [x, y] and
    clipped like the box. `segment` adds a `mask`, and drops an object whose mask is empty. `obb` adds a `quad` of four
    [x, y] corners, clockwise and not clipped; `box` is then the upright one around it.

    With `yunet`, `score` is the product of the model's two scores. OpenCV's FaceDetectorYN gives the square root of
    that, so square a threshold that comes from there: its 0.9 is `min_score: 0.81`.
    """

    format: Literal["yolox", "yolov8", "rows", "detr", "yunet", "boxes"]
    """The layout of the model's outputs. `yolov8` is any Ultralytics export. `rows` is [N, 6] of corners, score and
    class, as NMS inside a model gives. `boxes` is corners [1, N, 4] with scores [1, N] or [1, N, classes]."""
    min_score: FiniteFloat = 0.3
    """Drop what scores lower."""
    iou: Annotated[float, Field(ge=0, le=1)] | None = None
    """Of two boxes of one class that overlap by more than this, keep the better. By default 0.45; `detr` and
    `rows` keep all."""
    classes: _Classes | None = None
    """Keep only these, by name or by index."""
    max: PositiveInt = 100
    """How many to give, at most."""
    normalized: bool | None = None
    """For `boxes` and `rows`: whether corners are fractions of the model's input, and not pixels. By default they are
    if none that passes `min_score` is above 2."""
    background: bool | None = None
    """For `boxes`: whether class 0 means "nothing here". By default it does if `labels` is one name short or starts
    with "background", or, with no `labels`, if every row of scores sums to 1. `index` is always the scores' column."""
    task: Task | None = None
    """For `yolov8` and `rows`: `detect`, `segment`, `pose` or `obb`. By default, what the model's metadata says."""
    keypoint_shape: tuple[PositiveInt, Literal[2, 3]] | None = None
    """For `pose`: how many keypoints there are, and 3 if each has a score or else 2. By default, what the model's
    metadata says, or else [17, 3]."""

    _stated_classes: int | None = None
    _is_rt_detr: bool = False

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        is_misplaced = self.normalized is not None and self.format != "rows"
        if self.format != "boxes" and (is_misplaced or self.background is not None):
            raise ValueError("`normalized` and `background` are for `format: boxes`")
        if self.format not in _FORMATS_WITH_TASKS and (self.task or self.keypoint_shape):
            raise ValueError("`task` and `keypoint_shape` are for `format: yolov8` and `format: rows`")
        return self

    def bind(self, context: Context) -> Self:
        bound = super().bind(context)
        self._chosen_classes(bound.known_names or self._own_names, count=None)
        model = context.upstream
        if self.format not in _FORMATS_WITH_TASKS or not model or not _is_output_of(model, context.given):
            return bound
        if model.metadata.get("task") == "classify":
            raise ValueError("the model's metadata says that it is a classifier; use `top_k`")
        if (task := stated_task(model.metadata)) is None:
            return bound
        stated_shape = stated_numbers(model.metadata, "kpt_shape")
        update = {
            "format": "rows" if states_rows(model.metadata) else self.format,
            "task": self.task or task,
            "keypoint_shape": self.keypoint_shape or (stated_shape if stated_shape[1:] in ((2,), (3,)) else None),
        }
        bound = bound.model_copy(update=update)
        if self.labels is None:
            bound._stated_classes = len(names_in_metadata(model.metadata, context.require_room)) or None
        bound._is_rt_detr = is_rt_detr(model.metadata)
        return bound

    def contract(self, boxes: Type, scores: Type | None = None, frame: Type | None = None) -> Contract:
        candidates, classes = self._layout.measure(boxes, scores)
        if classes is not None:
            self._chosen_classes(self._class_names(classes), classes)
        most = self.max if candidates is None else min(self.max, candidates)
        row_bytes = _SCRATCH_PER_CANDIDATE + _COPIES_OF_SCORES * _float_bytes(boxes, scores) * ((classes or 1) + 5)
        scratch_bytes = NUMPY_BYTES + (candidates or most) * row_bytes
        if self.task in ("segment", "pose"):  # The outputs may be copied, to be read as float32.
            scratch_bytes += TILE_BYTES + 2 * sum(map(working_bytes, _tensors_in(boxes)))
        return Contract(ListType(RecordType(_FIELDS | self._added_fields), most), scratch_bytes)

    def cost(self, boxes: Any, scores: Array | None = None, frame: Frame | None = None) -> int:
        planned = super().cost(boxes, scores) if scores is not None else super().cost(boxes)
        if self.task != "segment":
            return planned
        # A mask is as large as its box, which no type tells.
        return planned + sum(map(mask_bytes, self._find(boxes, scores, frame)[1].boxes))

    def run(self, boxes: Any, scores: Array | None = None, frame: Frame | None = None) -> list[Record]:
        found, chosen = self._find(boxes, scores, frame)
        names = self._names_for(found)
        columns = {
            "box": chosen.boxes.tolist(),
            "score": found.scores[chosen.rows, chosen.classes if found.classes is None else 0].tolist(),
            "index": chosen.classes.tolist(),
            "label": [label_of(index, names) for index in chosen.classes.tolist()],
            **_added_columns(found, chosen, frame),
        }
        records = (Record(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        return [record for record in records if "mask" not in record or record.mask.region.any()]

    @property
    def _layout(self) -> Format:
        if self.format not in _FORMATS_WITH_TASKS:
            return FORMATS[self.format]
        layout = Rows if self.format == "rows" else Yolov8
        return layout(
            self.task or "detect", self.keypoint_shape or _COCO_KEYPOINTS, self._stated_classes, self._is_rt_detr
        )

    @property
    def _added_fields(self) -> dict[str, Type]:
        if self.format == "yunet":
            return {"landmarks": ListType(POINT, 5)}
        if self.task == "pose":
            points, numbers = self.keypoint_shape or _COCO_KEYPOINTS
            return {"keypoints": ListType(ListType(NumberType(), numbers), points)}
        if self.task == "segment":
            return {"mask": MaskType(0, 0)}  # `cost` counts the pixels.
        return {"quad": ListType(POINT, 4)} if self.task == "obb" else {}

    def _find(self, boxes: Any, scores: Array | None, frame: Frame | None) -> tuple[Candidates, _Chosen]:
        """Read all the candidates, and choose among them."""
        layout = self._layout
        layout.measure(type_of(boxes), None if scores is None else type_of(scores))
        if self.task == "segment" and frame is None:
            raise InputError("masks need the geometry of the model's input, but that was not made from an image")
        # A cell with nothing in it may hold any size, even one that overflows. Such boxes are dropped.
        with np.errstate(over="ignore", invalid="ignore"):
            found = layout.decode(boxes, scores, frame)
            rows, classes = self._passing(found, self._names_for(found))
            corners = self._in_pixels(found.boxes[rows], frame)
            quads = quads_of(corners) if found.angles is None else turned_quads(corners, found.angles[rows])
            placed = boxes_of(on_original(quads, frame))
        kept = np.flatnonzero(np.isfinite(corners).all(axis=1) & has_area(corners) & has_area(placed))
        if self.iou is not None or self.format not in ("detr", "rows"):
            iou = _DEFAULT_IOU if self.iou is None else self.iou
            if found.angles is None:
                kept = kept[suppress(corners[kept], classes[kept], iou, self.max)]
            else:
                kept = kept[suppress_rotated(corners[kept], found.angles[rows[kept]], classes[kept], iou, self.max)]
        kept = kept[: self.max]
        return found, _Chosen(rows[kept], classes[kept], placed[kept], quads[kept])

    def _names_for(self, found: Candidates) -> Sequence[str]:
        if found.classes is None:
            return self._class_names(found.scores.shape[1])
        names = self.known_names
        if names and (highest := found.classes.max(initial=0)) >= len(names):
            raise InputError(f"the model gave class {highest}, but there are only {len(names)} names; check `labels`")
        return names

    def _passing(self, found: Candidates, names: Sequence[str]) -> tuple[Array, Array]:
        """Give the rows that score high enough in a wanted class, best first, and the class of each."""
        scores = found.scores
        first = int(self._has_background(scores, names))
        best = scores[:, first:].max(axis=1, initial=-np.inf)
        if np.isnan(best).any():
            raise InputError("the scores hold NaN, so they cannot be ranked; check the model's input")
        rows = np.flatnonzero(best >= self.min_score)
        rows = rows[np.argsort(-best[rows], kind="stable")]
        classes = scores[rows, first:].argmax(axis=1) + first if found.classes is None else found.classes[rows]
        if self.classes is None:
            return rows, classes
        chosen = self._chosen_classes(names, scores.shape[1] if found.classes is None else None)
        if first and chosen == [0]:
            raise Mismatch("class 0 is the background, so `classes` keeps nothing", advice="count from 1")
        wanted = np.isin(classes, chosen)
        return rows[wanted], classes[wanted]

    def _in_pixels(self, corners: Array, frame: Frame | None) -> Array:
        fractions = self.format == "detr" or self._is_rt_detr or self.normalized
        if self.format in ("boxes", "rows") and self.normalized is None and self.task is None:
            fractions = not (corners > LARGEST_FRACTION).any()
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
        """Give the indexes of `classes`. Raises Mismatch for one that the model does not have."""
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


def _added_columns(found: Candidates, chosen: _Chosen, frame: Frame | None) -> dict[str, list[Any]]:
    """Give the chosen candidates' fields that only some detectors have."""
    if found.landmarks is not None:
        # Not clipped: aligning a face at the picture's edge needs their true places.
        landmarks = found.landmarks[chosen.rows]
        return {"landmarks": (frame.locate(landmarks) if frame else landmarks).tolist()}
    if found.angles is not None:
        return {"quad": (frame.locate(chosen.quads) if frame else chosen.quads).tolist()}
    if found.keypoints is not None:
        keypoints = found.keypoints[chosen.rows].astype(np.float64)
        keypoints[..., :2] = on_original(keypoints[..., :2], frame)
        return {"keypoints": keypoints.tolist()}
    if found.mask_weights is not None and found.prototypes is not None:
        prototypes = found.prototypes.astype(found.mask_weights.dtype, copy=False)
        their_frame = frame_of_map(prototypes.shape[1], prototypes.shape[2], frame)
        objects = zip(found.mask_weights[chosen.rows], chosen.boxes, strict=True)
        return {"mask": [object_mask(weights, prototypes, their_frame, box) for weights, box in objects]}
    return {}


def _is_output_of(model: Signature, given: Sequence[Type]) -> bool:
    """Say whether a node is given what the model gave. The metadata does not describe what other nodes make of it."""
    if not given or isinstance(given[0], RecordType):
        return True
    if not isinstance(given[0], TensorType):
        return False
    # An item has one row of the batch that the model declares.
    per_item = TensorType(shape=given[0].shape and (None, *given[0].shape[1:]))
    return any(per_item.agrees_with(output) for output in model.outputs.values())


def _tensors_in(*given: Type | None) -> list[TensorType]:
    parts: list[Type | None] = []
    for port_type in given:
        parts += port_type.fields.values() if isinstance(port_type, RecordType) else [port_type]
    return [part for part in parts if isinstance(part, TensorType)]


def _float_bytes(*given: Type | None) -> int:
    """Give the size of one number in the type that scores are worked on in."""
    return 8 if any(tensor.dtype == "float64" for tensor in _tensors_in(*given)) else 4
