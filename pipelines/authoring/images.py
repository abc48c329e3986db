"""The nodes before and after a model that takes a picture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tightrope.authoring import answers, maps
from tightrope.authoring.draft import DraftEntry, guess
from tightrope.authoring.image_port import ImagePort
from tightrope.authoring.preprocessing import IMAGENET, ImageRecipe, published_recipe, ultralytics_recipe
from tightrope.nodes.detection.ultralytics import stated_task
from tightrope.schemas.facts import Source

_DECODED_SIDE = 2048
_USUAL_CROP = 0.875
_RAW_BGR = {"scale": 1, "channels": "bgr"}
_HALVES = {"mean": 0.5, "std": 0.5}
_OTHER_LEVELS = (
    "Pixels become (pixel * scale - mean) / std, where scale is 1/255 unless stated. Other common choices are "
    "0..1 (no parameters), -1..1 (`mean: 0.5, std: 0.5`) and OpenCV's 0..255 (`scale: 1, channels: bgr`)."
)


@dataclass(frozen=True, slots=True)
class _Usual:
    """What a kind of model is usually trained with, for when its files do not say."""

    side: int | None  # None leaves the photo at its own size.
    geometry: Mapping[str, Any]
    levels: Mapping[str, Any] | None = None  # None goes by the input's layout.


_STRETCH, _LETTERBOX = {"op": "resize"}, {"op": "letterbox"}
_USUAL = {
    "yolox": _Usual(640, _LETTERBOX | {"anchor": "top_left"}, _RAW_BGR),
    "yolov8": _Usual(640, _LETTERBOX, {}),
    "rows": _Usual(640, _LETTERBOX, {}),
    "yunet": _Usual(640, {**_LETTERBOX, "anchor": "top_left", "fill": 0}, _RAW_BGR),
    "detr": _Usual(640, _STRETCH, IMAGENET),
    "boxes": _Usual(640, _STRETCH, _HALVES),
    maps.CLASSES: _Usual(512, _STRETCH),
    maps.FOREGROUND: _Usual(512, _STRETCH),
    maps.DEPTH: _Usual(maps.TRIAL_SIDE, _STRETCH),
    maps.PICTURE: _Usual(None, _STRETCH, {}),
}
_OTHERWISE = _Usual(224, _STRETCH)


def around_model(model: str, source: Source, port: ImagePort) -> tuple[list[DraftEntry], list[DraftEntry]]:
    """Write the nodes that turn `photo` into `pixels`, and those that turn `raw` into an answer."""
    signature = source.signature
    layout = answers.detector_format(signature, port.sides)
    classes = None if layout else answers.count_classes(signature)
    output_map = None if layout or classes else maps.find_map(source, port)
    usual = _USUAL.get(layout or (output_map.kind if output_map else ""), _OTHERWISE)
    recipe = ultralytics_recipe(signature.metadata, port) or published_recipe(model)
    geometry = _published_geometry(recipe, port)
    if geometry is None:
        geometry = _guessed_geometry(port, usual, is_classifier=bool(classes))
    decode: dict[str, Any] = {"op": "decode", "in": "photo"}
    if geometry:  # A phone's photo is reduced while it is decoded. Results are still mapped back to the original.
        decode["max_side"] = max(_DECODED_SIDE, *(2 * (side or 0) for side in port.sides))
    levels = _levels(port, recipe, usual)

    after = []
    if layout:
        after = [answers.detections(model, source, layout, is_stated=bool(stated_task(signature.metadata)))]
    elif classes:
        after = [answers.best_classes(model, source, classes)]
    elif output_map:
        after = [maps.answer(output_map, levels.value)]
    return [DraftEntry("rgb", decode), *geometry, levels], after


def _from_recipe(name: str, node: Mapping[str, Any], recipe: ImageRecipe) -> DraftEntry:
    if recipe.doubt:
        return guess(name, node, f"from the model's {recipe.file}, but {recipe.doubt}.")
    return DraftEntry(name, node, f"From the model's {recipe.file}.")


def _published_geometry(recipe: ImageRecipe | None, port: ImagePort) -> list[DraftEntry] | None:
    """Write a recipe's geometry, if it makes the size that the model takes. An export may have fixed another."""
    if recipe is None:
        return None
    made = recipe.crop or recipe.resize.get("size") or (None, None)
    if any(wanted not in (None, side) for wanted, side in zip(port.sides, made, strict=True)):
        return None
    resize = {key: _size(value) if key == "size" else value for key, value in recipe.resize.items()}
    geometry = [_from_recipe("small", {"op": "resize"} | resize, recipe)] if resize else []
    if recipe.crop:
        geometry.append(DraftEntry("square", {"op": "center_crop", "size": _size(recipe.crop)}))
    return geometry


def _guessed_geometry(port: ImagePort, usual: _Usual, *, is_classifier: bool) -> list[DraftEntry]:
    side = usual.side or port.sides[0] or port.sides[1]
    if side is None:
        return []
    height, width = port.sides[0] or side, port.sides[1] or side
    size = _size((height, width))
    note = "how the photo is brought to the model's size." if all(port.sides) else "the size."
    # Grey classifiers read digits, faces or scans, which fill the picture.
    if is_classifier and height == width and not port.is_gray:
        resize = {"op": "resize", "short_side": round(height / _USUAL_CROP)}
        return [guess("small", resize, note), DraftEntry("square", {"op": "center_crop", "size": size})]
    return [guess("small", {**usual.geometry, "size": size}, note)]


def _levels(port: ImagePort, recipe: ImageRecipe | None, usual: _Usual) -> DraftEntry:
    """Write the `normalize` node."""
    stated = {"layout": port.layout, "dtype": port.dtype, "channels": "gray" if port.is_gray else "rgb"}
    unusual = {key: value for key, value in stated.items() if value not in ("nchw", "float32", "rgb")}

    def node(levels: Mapping[str, Any]) -> dict[str, Any]:
        return {"op": "normalize", **levels, **unusual}

    if not port.dtype.startswith("float"):
        levels = {"scale": 1, "mean": 128} if port.dtype == "int8" else {"scale": 1}
        return guess("pixels", node(levels), "plain pixel levels.")
    if recipe and not (port.is_gray and any(isinstance(value, list) for value in recipe.normalize.values())):
        return _from_recipe("pixels", node(recipe.normalize), recipe)
    if port.is_gray:
        return guess("pixels", node({}), f"a grey picture, from 0 to 1. {_OTHER_LEVELS}")
    if usual.levels is not None:
        return guess("pixels", node(usual.levels), f"what such models usually take. {_OTHER_LEVELS}")
    if port.layout == "nhwc":
        return guess("pixels", node(_HALVES), f"-1..1, as is usual with this layout. {_OTHER_LEVELS}")
    return guess("pixels", node(IMAGENET), f"ImageNet's mean and deviation. {_OTHER_LEVELS}")


def _size(sides: tuple[int, int]) -> int | list[int]:
    return sides[0] if sides[0] == sides[1] else list(sides)
