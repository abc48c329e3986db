"""A first pipeline for a model. What the model and its files do not say is guessed, and marked so."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tightrope.authoring import answers
from tightrope.authoring.companions import companion
from tightrope.authoring.draft import Draft, DraftEntry
from tightrope.authoring.preprocessing import IMAGENET, ImageRecipe, published_recipe
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import Source
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType

_MODEL = "net"
_NODE_NAMES = ("photo", "text", "rgb", "small", "square", "pixels", "tokens", "raw", "best", "found", "mean", "vector")
_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_DECODED_SIDE = 2048
_CLASSIFIER_SIDE, _DETECTOR_SIDE = 224, 640
_LEAST_GRAY_SIDE = 16
_USUAL_CROP = 0.875
_RAW_BGR = {"scale": 1, "channels": "bgr"}
# What each family of detectors is usually trained with: the geometry, then the levels.
_DETECTOR_RECIPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "yolox": ({"op": "letterbox", "anchor": "top_left"}, _RAW_BGR),
    "yolov8": ({"op": "letterbox"}, {}),
    "yunet": ({"op": "letterbox", "anchor": "top_left", "fill": 0}, _RAW_BGR),
    "detr": ({"op": "resize"}, IMAGENET),
    "boxes": ({"op": "resize"}, {"mean": 0.5, "std": 0.5}),
}
_OTHER_LEVELS = (
    "Pixels become (pixel * scale - mean) / std, where scale is 1/255 unless stated. Other common choices are "
    "0..1 (no parameters), -1..1 (`mean: 0.5, std: 0.5`) and OpenCV's 0..255 (`scale: 1, channels: bgr`)."
)


@dataclass(frozen=True, slots=True)
class _ImagePort:
    """The input of a model that looks like an image. `sides` is its height and width, where they are fixed."""

    name: str
    layout: str
    dtype: str
    batch: int | None
    sides: tuple[int | None, int | None]
    is_gray: bool


def starter(spec: ModelSpec, source: Source, folder: Path | None = None) -> Draft:
    """Write a pipeline for a model whose `spec` names no relative path. Paths below `folder` are written relative."""
    model, signature, draft = spec.path or "", source.signature, Draft()
    if len(signature.entries) > 1 and not source.file.entry:
        raise PipelineError(f"{model} packs several models; choose one with --entry: {', '.join(signature.entries)}")
    settings: dict[str, Any] = spec.model_dump(exclude_defaults=True)
    wiring: dict[str, str] = {}  # What each of the model's inputs reads.
    after_model: list[DraftEntry] = []
    classes = answers.count_classes(signature)
    if image := _image_port(signature.inputs):
        layout = answers.detector_format(signature, image.sides)
        draft.inputs.append(DraftEntry("photo", "image"))
        draft.nodes += _image_nodes(image, published_recipe(model), layout, is_classifier=bool(classes))
        wiring[image.name] = "pixels"
        if image.batch and image.batch > 1:
            settings["batch"] = image.batch
        if layout:
            after_model = [answers.detections(model, source, layout)]
        elif classes:
            after_model = [answers.best_classes(model, source, classes)]
    elif "input_ids" in signature.inputs and (tokenizer := companion(model, "tokenizer.json")):
        draft.inputs.append(DraftEntry("text", "text"))
        draft.nodes.append(_tokens(tokenizer, signature.inputs["input_ids"]))
        wiring = {name: f"tokens.{name}" for name in signature.inputs if name in _TOKEN_INPUTS}
        if "last_hidden_state" in signature.outputs:
            pool = {"op": "mean_pool", "in": {"hidden": "raw.last_hidden_state", "mask": "tokens"}}
            after_model = [_guess("mean", pool, "a sentence embedding."), DraftEntry("vector", {"op": "l2_normalize"})]
        elif classes:
            after_model = [answers.best_classes(model, source, classes)]
    for port, kind in signature.inputs.items():
        if port not in wiring:
            wiring[port] = _free_name(port, {*_NODE_NAMES, *wiring.values()})
            draft.inputs.append(DraftEntry(wiring[port], "tensor", f"A .npy file, or an array from Python: {kind}"))
    if not draft.inputs:
        draft.inputs.append(DraftEntry("text", "text", "The model takes nothing, so it runs once for each of these."))

    gives = "; ".join(f"{name}: {kind}" for name, kind in signature.outputs.items())
    reads = next(iter(wiring.values())) if len(wiring) == 1 else wiring
    infer = DraftEntry("raw", {"op": "infer", "model": _MODEL, "in": reads}, f"It gives {gives}")
    draft.models = [_relative(DraftEntry(_MODEL, settings), folder)]
    draft.nodes = [_relative(node, folder) for node in (*draft.nodes, infer, *after_model)]
    draft.heading = _heading(draft)
    return draft


def _heading(draft: Draft) -> list[str]:
    first, *others = draft.inputs
    argument = {"image": "PHOTO", "text": "TEXT", "tensor": "FILE.npy"}[first.value]
    options = "".join(f" --input {other.name}={other.name}.npy" for other in others)
    heading = [f"To run it: tightrope run THIS_FILE {argument}{options}"]
    if draft.has_guesses:
        heading.append("Check each GUESS against how the model was trained: a wrong one gives wrong answers.")
    return heading


def _guess(name: str, node: Mapping[str, Any], what: str) -> DraftEntry:
    return DraftEntry(name, node, f"GUESS: {what}", is_guess=True)


def _image_port(inputs: Mapping[str, TensorType]) -> _ImagePort | None:
    """Find the input that looks like an image.

    One channel is taken for an image only if it is square, since spectrograms and masks have one too.
    """
    for channels in (3, 1):
        for name, kind in inputs.items():
            if not kind.shape or len(kind.shape) != 4 or kind.dtype == "bool":
                continue
            batch, first, middle, last = kind.shape
            for layout, count, sides in (("nchw", first, (middle, last)), ("nhwc", last, (first, middle))):
                is_square = (sides[0] or 0) >= _LEAST_GRAY_SIDE and sides[0] == sides[1]
                if count == channels and (count == 3 or is_square):
                    return _ImagePort(name, layout, kind.dtype or "float32", batch, sides, count == 1)
    return None


def _image_nodes(
    port: _ImagePort, recipe: ImageRecipe | None, layout: str | None, *, is_classifier: bool
) -> list[DraftEntry]:
    """Write the nodes that turn a photo into the model's input."""
    usual = _DETECTOR_SIDE if layout else _CLASSIFIER_SIDE
    height, width = port.sides[0] or usual, port.sides[1] or usual
    size = _size((height, width))
    if recipe and _suits(recipe, port):
        resize = {key: _size(value) if key == "size" else value for key, value in recipe.resize.items()}
        geometry = [DraftEntry("small", {"op": "resize"} | resize, f"From the model's {recipe.file}.")]
        if recipe.crop:
            geometry.append(DraftEntry("square", {"op": "center_crop", "size": _size(recipe.crop)}))
    else:
        note = "how the photo is brought to the model's size." if all(port.sides) else "the size."
        if is_classifier and height == width:
            resize = {"op": "resize", "short_side": round(height / _USUAL_CROP)}
            geometry = [_guess("small", resize, note), DraftEntry("square", {"op": "center_crop", "size": size})]
        else:
            how = _DETECTOR_RECIPES[layout][0] if layout else {"op": "resize"}
            geometry = [_guess("small", how | {"size": size}, note)]
    # A phone's photo is reduced while it is decoded. Boxes are still mapped back to the original.
    longest = max(_DECODED_SIDE, 2 * height, 2 * width)
    decode = DraftEntry("rgb", {"op": "decode", "in": "photo", "max_side": longest})
    return [decode, *geometry, _levels(port, recipe, layout)]


def _suits(recipe: ImageRecipe, port: _ImagePort) -> bool:
    """Say whether a recipe makes the size that the model takes. An export may fix one that its config does not give."""
    made = recipe.crop or recipe.resize.get("size") or (None, None)
    return all(wanted in (None, side) for wanted, side in zip(port.sides, made, strict=True))


def _levels(port: _ImagePort, recipe: ImageRecipe | None, layout: str | None) -> DraftEntry:
    """Write the `normalize` node."""
    stated = {"layout": port.layout, "dtype": port.dtype, "channels": "gray" if port.is_gray else "rgb"}
    unusual = {key: value for key, value in stated.items() if value not in ("nchw", "float32", "rgb")}

    def node(levels: Mapping[str, Any]) -> dict[str, Any]:
        return {"op": "normalize", **levels, **unusual}

    if not port.dtype.startswith("float"):
        levels = {"scale": 1, "mean": 128} if port.dtype == "int8" else {"scale": 1}
        return _guess("pixels", node(levels), "plain pixel levels.")
    if port.is_gray:
        return _guess("pixels", node({}), f"a grey picture, from 0 to 1. {_OTHER_LEVELS}")
    if recipe:
        return DraftEntry("pixels", node(recipe.normalize), f"From the model's {recipe.file}.")
    if layout:
        _, usual = _DETECTOR_RECIPES[layout]
        return _guess("pixels", node(usual), f"what such detectors usually take. {_OTHER_LEVELS}")
    if port.layout == "nhwc":
        return _guess(
            "pixels", node({"mean": 0.5, "std": 0.5}), f"-1..1, as is usual with this layout. {_OTHER_LEVELS}"
        )
    return _guess("pixels", node(IMAGENET), f"ImageNet's mean and deviation. {_OTHER_LEVELS}")


def _tokens(tokenizer: str, ids: TensorType) -> DraftEntry:
    length = ids.shape[-1] if ids.shape else None
    fixed = {"max_length": length, "multiple": length} if length else {}
    return DraftEntry("tokens", {"op": "tokenize", "in": "text", "file": tokenizer, **fixed})


def _size(sides: tuple[int, int]) -> int | list[int]:
    return sides[0] if sides[0] == sides[1] else list(sides)


def _free_name(tensor: str, taken: set[str]) -> str:
    """Turn a tensor's name into a valid input name that is not taken."""
    name = re.sub(r"\W+", "_", tensor, flags=re.ASCII).strip("_")
    if not name[:1].isalpha() or name.lower() in ("true", "false", "null"):
        name = f"input_{name}"
    while name in taken:
        name += "_in"
    return name


def _relative(entry: DraftEntry, folder: Path | None) -> DraftEntry:
    """Write the paths in an entry relative to `folder`, where they lie below it."""
    value = dict(entry.value)
    for key in value.keys() & {"path", "labels", "file"}:
        if folder and isinstance(value[key], str) and Path(value[key]).is_relative_to(folder):
            relative = Path(value[key]).relative_to(folder).as_posix()
            value[key] = f"./{relative}" if relative.startswith("~") else relative
    return replace(entry, value=value["path"] if value.keys() == {"path"} else value)
