"""What a model's outputs look like, and the node that turns them into an answer."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tightrope.authoring.companions import companion
from tightrope.authoring.draft import DraftEntry
from tightrope.nodes.base import Mismatch
from tightrope.nodes.detection.formats import FORMATS
from tightrope.nodes.detection.ultralytics import Rows, Yolov8, stated_task, states_rows
from tightrope.nodes.labels.files import names_in_metadata, read_labels
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.models import remote
from tightrope.schemas.facts import Source
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import RecordType, TensorType

_LABEL_FILES = ("labels.txt", "classes.txt", "synset.txt", "labels.json", "config.json")
_NOT_SCORES = re.compile("embed|feat|pool|hidden", re.IGNORECASE)
_ROW_WIDTH = 6
_ULTRALYTICS_DEFAULTS = {"min_score": 0.25, "iou": 0.7, "max": 300}
_KEEP_VALUES = {"Reshape", "Flatten", "Squeeze", "Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}
_GIVE_PROBABILITIES = {"Softmax", "QLinearSoftmax", "Sigmoid", "QLinearSigmoid"}


class Labels(NamedTuple):
    """Where the names of a model's classes come from: a node's parameters, and its comment."""

    parameters: dict[str, Any]
    note: str
    is_guess: bool = False
    is_found: bool = True


def detector_format(signature: Signature, sides: tuple[int | None, int | None]) -> str | None:
    """Guess the `format` of `detections` from a model's outputs and the sides of its image; None if none fits."""
    outputs = signature.outputs
    height, width = sides
    if stated_task(signature.metadata):
        first = next(iter(outputs.values())).shape or ()
        # Older exports of models that need no NMS do not say so.
        return "rows" if states_rows(signature.metadata) or first[2:] == (_ROW_WIDTH,) else "yolov8"
    if len(outputs) > 1:
        for name in ("yunet", "detr" if "pred_boxes" in outputs else "boxes"):
            with suppress(Mismatch):
                FORMATS[name].measure(RecordType(outputs), None)
                return name
        return None
    shape = next((output.shape for output in outputs.values()), None) or ()
    if len(shape) == 3 and shape[2] == _ROW_WIDTH and shape[1] not in (1, _count_cells(height or 1, width or 1)):
        return "rows"
    if len(shape) != 3 or not height or not width:
        return None
    cells = _count_cells(height, width)
    if shape[1] == cells and (shape[2] or 0) > 5:
        return "yolox"
    return "yolov8" if shape[2] == cells and (shape[1] or 0) > 4 else None


def _count_cells(height: int, width: int) -> int:
    return sum(math.ceil(height / stride) * math.ceil(width / stride) for stride in (8, 16, 32))


def detections(model: str, source: Source, layout: str, *, is_stated: bool) -> DraftEntry:
    """Write the node that turns a detector's outputs into boxes. `is_stated` says that its metadata names its task."""
    node: dict[str, Any] = {"op": "detections", "format": layout}
    if is_stated:
        node |= {key: value for key, value in _ULTRALYTICS_DEFAULTS.items() if key != "iou" or layout != "rows"}
        task = source.signature.metadata["task"]
        return DraftEntry("found", node, f"The task ({task}) and the labels are read from the model's metadata.")
    outputs = source.signature.outputs
    given = RecordType(outputs) if len(outputs) > 1 else next(iter(outputs.values()))
    labels = Labels({}, "")
    if layout != "yunet":  # It finds only faces.
        layouts = {**FORMATS, "yolov8": Yolov8(), "rows": Rows()}
        labels = labels_for(model, source, layouts[layout].measure(given, None).classes)
    node["min_score"] = 0.7 if layout in ("detr", "boxes") else 0.3
    note = f"GUESS: the format, from the outputs' names and shapes. {labels.note}"
    return DraftEntry("found", node | labels.parameters, note.strip(), is_guess=True)


def count_classes(signature: Signature) -> int | None:
    """Give the number of classes if the one output is a row of scores, and otherwise None."""
    if len(signature.outputs) != 1:
        return None
    ((name, output),) = signature.outputs.items()
    long_axes = [size for size in _per_item(output) if size != 1]
    is_scores = len(long_axes) == 1 and (bool(signature.labels) or not _NOT_SCORES.search(name))
    return long_axes[0] if is_scores else None


def best_classes(model: str, source: Source, classes: int) -> DraftEntry:
    """Write the node that turns a classifier's scores into its best classes."""
    labels = labels_for(model, source, classes)
    needs_softmax = not gives_probabilities(source)
    guesses_logits = needs_softmax and not source.signature.labels
    note = labels.note
    if guesses_logits:
        note = f"GUESS: the output is one logit for each class. {note}"
    elif not needs_softmax:
        note = f"The model gives probabilities already. {note}"
    node = {"op": "top_k", "k": 5, "softmax": needs_softmax} | labels.parameters
    return DraftEntry("best", node, note, is_guess=guesses_logits or labels.is_guess)


def _per_item(output: TensorType) -> tuple[int | None, ...]:
    shape = output.shape or ()
    return shape[1:] if len(shape) > 1 else shape


def gives_probabilities(source: Source) -> bool:
    """Say whether the model's first output comes from a softmax or a sigmoid."""
    if source.engine != DEFAULT_ENGINE:
        return False
    from tightrope.runtime.onnx.skeleton import Skeleton

    graph = Skeleton(source.file).model.graph
    wanted = graph.output[0].name
    for node in reversed(graph.node):
        if wanted in node.output:
            if node.op_type not in _KEEP_VALUES or not node.input:
                return node.op_type in _GIVE_PROBABILITIES
            wanted = node.input[0]
    return False


def labels_for(model: str, source: Source, classes: int | None) -> Labels:
    """Find the names of a model's classes, for a node's `labels`."""
    if source.signature.labels:
        return Labels({}, "The labels come with the model.")
    names = list(names_in_metadata(source.signature.metadata))
    if len(names) == classes and source.signature.metadata.get("task") == "classify":
        return Labels({}, "The labels are read from the model's metadata.")
    if len(names) == classes:
        return Labels({"labels": names}, "The labels are from the model's metadata.")
    label_files = () if model.startswith(remote.HUB) else _LABEL_FILES
    for name in label_files:
        with suppress(ValueError):
            if (file := companion(model, name)) and len(read_labels(Path(file))) == classes:
                return Labels({"labels": file}, f"GUESS: {name}, beside the model, has its labels.", is_guess=True)
    return Labels(
        {}, "For names in place of numbers, add `labels: labels.txt`, a file with one a line.", is_found=False
    )
