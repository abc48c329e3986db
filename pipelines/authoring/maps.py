"""Telling what a model gives for each pixel: classes, a foreground, depths or a picture."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tightrope.authoring.answers import gives_probabilities
from tightrope.authoring.draft import DraftEntry, guess
from tightrope.authoring.image_port import ImagePort
from tightrope.nodes.base import Mismatch
from tightrope.nodes.imaging.maps import map_shape
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.schemas.facts import Source
from tightrope.schemas.types import TensorType

CLASSES, FOREGROUND, DEPTH, PICTURE = "classes", "foreground", "depth", "picture"
TRIAL_SIDE = 448  # Both patches of 14 and strides of 64 divide it.

_LEAST_SIDE = 16
_COARSEST_STRIDE = 8  # A coarser map holds features, and not an answer.
_FEATURE_NAMES = re.compile("embed|feat|hidden|heatmap", re.IGNORECASE)
_DEPTH_NAMES = re.compile("depth|disp", re.IGNORECASE)
_MASK_NAMES = re.compile("mask|seg|alpha|matte|logit", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class OutputMap:
    """An output that has values for each pixel. `reference` is how a node reads it, if that needs saying."""

    kind: str
    reference: str | None
    layout: str
    is_probability: bool = False


def find_map(source: Source, port: ImagePort) -> OutputMap | None:
    """Say what the model's first output is, if it has the proportions of the model's input."""
    outputs = source.signature.outputs
    name, declared = next(iter(outputs.items()))
    if _FEATURE_NAMES.search(name) or len(declared.shape or "????") not in (3, 4):
        return None
    sides = port.sides[0] or TRIAL_SIDE, port.sides[1] or TRIAL_SIDE
    is_known = declared.shape is not None and None not in declared.shape[1:] and all(port.sides)
    output = declared if is_known else _output_for(source, port, sides, name)
    if output is None or not output.shape:
        return None
    try:
        channels, height, width = map_shape(TensorType(shape=(1, *output.shape[1:])), port.layout)
    except Mismatch:
        return None
    if not channels or not height or not width or min(height, width) < _LEAST_SIDE:
        return None
    scale = height / sides[0]
    if scale < 1 / _COARSEST_STRIDE or abs(width / sides[1] / scale - 1) > 0.1:
        return None

    is_probability = gives_probabilities(source)
    is_like_input = channels == (1 if port.is_gray else 3) and scale >= 1
    is_float = (output.dtype or "float").startswith("float")
    says_mask = bool(_MASK_NAMES.search(name) or len(source.signature.labels) == channels)
    if _DEPTH_NAMES.search(name) and channels == 1:
        kind = DEPTH
    elif is_like_input and len(output.shape) == 4 and (scale > 1 or not says_mask) and output.dtype == port.dtype:
        kind = PICTURE
    elif channels > 1 or not is_float:
        kind = CLASSES
    else:
        kind = FOREGROUND if is_probability or says_mask else DEPTH
    return OutputMap(kind, f"raw.{name}" if len(outputs) > 1 else None, port.layout, is_probability)


def _output_for(source: Source, port: ImagePort, sides: tuple[int, int], name: str) -> TensorType | None:
    """Work out an output's shape for a picture of this size, without running the model."""
    if source.engine != DEFAULT_ENGINE or len(source.signature.inputs) > 1:
        return None
    from tightrope.runtime.backends.ort.shapes import infer_tensors
    from tightrope.runtime.onnx.skeleton import Skeleton

    channels = 1 if port.is_gray else 3
    shape = (channels, *sides) if port.layout == "nchw" else (*sides, channels)
    skeleton = Skeleton(source.file)
    skeleton.inline_constants()
    known = infer_tensors(skeleton.model, [TensorType(port.dtype, (port.batch or 1, *shape))], {}) or {}
    output = known.get(name)
    return output if isinstance(output, TensorType) else None


def answer(output: OutputMap, normalize: Mapping[str, Any]) -> DraftEntry:
    """Write the node that turns the output into a mask or an image. `normalize` is the node that made the input."""
    shared: dict[str, Any] = {"in": output.reference} if output.reference else {}
    if output.layout != "nchw":
        shared["layout"] = output.layout
    if output.kind == CLASSES:
        return guess("mask", {"op": "to_mask", **shared}, "the output holds each pixel's class, or scores for them.")
    if output.kind == FOREGROUND:
        node = {"op": "to_mask", **shared, "threshold": 0.5 if output.is_probability else 0}
        what = "probability" if output.is_probability else "logit"
        return guess("mask", node, f"the output is each pixel's {what} of being the object.")
    if output.kind == DEPTH:
        node = {"op": "to_image", **shared, "stretch": True, "original": True}
        return guess("depth", node, "the output is depths. If it scores a mask, use `op: to_mask` with no parameters.")
    levels = {key: value for key, value in normalize.items() if key in ("scale", "mean", "std", "channels")}
    note = "the output is a picture, with the levels of the input. If it scores a mask, use `op: to_mask`."
    return guess("picture", {"op": "to_image", **shared, **levels}, note)
