"""How a model's authors prepare its images, read from their config files."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from tightrope.authoring.companions import companion_settings
from tightrope.authoring.image_port import ImagePort
from tightrope.authoring.preprocessor_classes import DEFAULTS, class_name
from tightrope.nodes.detection.ultralytics import is_rt_detr, stated_numbers, stated_task
from tightrope.schemas.validation import problems_from
from tightrope.schemas.values import Array

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_WARPS_FROM = 384
_PREPROCESSOR_FILE = "preprocessor_config.json"
_ULTRALYTICS_SIDE, _ULTRALYTICS_STRIDE = 640, 32
_log = logging.getLogger("tightrope")

Sides = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ImageRecipe:
    """The parameters of `resize`, `center_crop` and `normalize`, and the file that they came from."""

    file: str
    resize: dict[str, Any]  # Empty if there is no resizing. It may name another `op`.
    crop: Sides | None
    normalize: dict[str, Any]
    doubt: str = ""  # Why it may not be what the model's authors do.


class _Size(BaseModel):
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None

    @property
    def sides(self) -> Sides | None:
        return (self.height, self.width) if self.height and self.width else None


class _Transformers(BaseModel):
    """The keys that matter in the preprocessor_config.json of a transformers model, over its class's defaults."""

    do_resize: bool = True
    size: PositiveInt | _Size | None = None
    is_square: bool | None = None
    enlargement: float = 1
    max_size: PositiveInt | None = None
    keep_aspect_ratio: bool = False
    ensure_multiple_of: PositiveInt = 1
    resample: int = 2
    crop_pct: PositiveFloat | None = None
    do_center_crop: bool | None = None
    crop_size: PositiveInt | _Size | None = None
    size_divisor: PositiveInt | None = None
    do_pad: bool = False
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    include_top: bool = False
    image_mean: list[float] | float | None = None
    image_std: list[float] | float | None = None
    do_flip_channel_order: bool = False

    def recipe(self, file: str) -> ImageRecipe | None:
        crop = None
        if self.do_center_crop is not False and self.crop_size:
            crop = (self.crop_size, self.crop_size) if isinstance(self.crop_size, int) else self.crop_size.sides
        doubt = "its padding is left out" if self.do_pad and self.size_divisor else ""
        if not self.do_resize or self.size is None:
            return ImageRecipe(file, {}, crop, self._levels(), doubt)
        size = self.size
        if isinstance(size, int):  # Older files give one number. Its meaning depends on the class, if that is known.
            is_square = not (crop or self.crop_pct or self.max_size) if self.is_square is None else self.is_square
            size = (
                _Size(height=size, width=size) if is_square else _Size(shortest_edge=size, longest_edge=self.max_size)
            )
        resize: dict[str, Any]
        if size.sides and self.keep_aspect_ratio:
            resize = {"short_side": min(size.sides), "multiple": self.ensure_multiple_of}
        elif size.sides:
            step = self.ensure_multiple_of
            resize = {"size": tuple(max(1, round(side / step)) * step for side in size.sides)}
        elif not (short := size.shortest_edge):
            return None
        elif self.crop_pct and short >= _CONVNEXT_WARPS_FROM:
            resize = {"size": (short, short)}
        elif self.crop_pct:
            resize, crop = {"short_side": int(short / self.crop_pct)}, (short, short)
        else:
            resize = {"short_side": int(short * self.enlargement)}
            if size.longest_edge:
                resize["max_side"] = size.longest_edge
        if crop and max(crop) > resize.get("short_side", math.inf):
            resize["short_side"], doubt = max(crop), "its crop is larger than its size, and is not padded here"
        resize["filter"] = _PILLOW_FILTERS.get(self.resample, "bilinear")
        return ImageRecipe(file, resize, crop, self._levels(), doubt)

    def _levels(self) -> dict[str, Any]:
        scale = self.rescale_factor if self.do_rescale else 1
        levels: dict[str, Any] = {} if math.isclose(scale, 1 / 255) else {"scale": scale}
        mean, std = np.zeros(1), np.ones(1)
        if self.do_normalize and self.image_mean is not None and self.image_std is not None:
            mean, std = np.atleast_1d(self.image_mean), np.atleast_1d(self.image_std)
        if self.do_rescale and self.rescale_offset:
            mean = mean + 1
        if self.include_top and self.image_std is not None:  # EfficientNet divides by the deviation a second time.
            std = std * self.image_std
        if mean.any() or (std != 1).any():
            order = -1 if self.do_flip_channel_order else 1
            levels |= {"mean": _per_channel(mean[::order]), "std": _per_channel(std[::order])}
        if self.do_flip_channel_order:
            levels["channels"] = "bgr"
        return levels


def _per_channel(numbers: Array) -> float | list[float]:
    """Write one number if that is enough, since a grey model takes no more."""
    listed: list[float] = numbers.round(10).tolist()
    return listed[0] if len(set(listed)) == 1 else listed


class _Timm(BaseModel):
    """The keys that matter in `pretrained_cfg`, in the config.json of a timm model."""

    input_size: tuple[int, PositiveInt, PositiveInt]
    interpolation: str = "bicubic"
    crop_pct: float = Field(default=0.875, gt=0)
    crop_mode: str = "center"
    mean: list[float] = Field(default=IMAGENET["mean"], min_length=1)
    std: list[float] = Field(default=IMAGENET["std"], min_length=1)

    def recipe(self, file: str) -> ImageRecipe:
        crop = self.input_size[1:]
        larger = tuple(int(side / self.crop_pct) for side in crop)
        resize: dict[str, Any] = {"size": larger} if self.crop_mode == "squash" else {"short_side": max(larger)}
        if self.crop_mode == "border":
            fill = [round(255 * level) for level in self.mean]
            resize = {"op": "letterbox", "size": larger, "fill": fill if len(fill) == 3 else fill[0]}
        is_known = self.interpolation in _PILLOW_FILTERS.values()
        resize["filter"] = self.interpolation if is_known else "bicubic"
        doubt = "" if self.crop_mode in ("center", "squash", "border") else "its `crop_mode` is not known here"
        levels = {"mean": _per_channel(np.array(self.mean)), "std": _per_channel(np.array(self.std))}
        return ImageRecipe(file, resize, crop, levels, doubt)


def published_recipe(model: str) -> ImageRecipe | None:
    """Read how a model's images are prepared from its config files, if it has any that say."""
    config = companion_settings(model, "config.json")
    if "pretrained_cfg" in config and (recipe := _read(_Timm, config["pretrained_cfg"], "config.json")):
        return recipe
    stated = companion_settings(model, _PREPROCESSOR_FILE)
    if not stated:
        return None
    name = class_name(stated, config)
    settings = DEFAULTS.get(name or "", {}) | {key: value for key, value in stated.items() if value is not None}
    recipe = _read(_Transformers, settings, _PREPROCESSOR_FILE)
    if recipe is None or name in DEFAULTS:
        return recipe
    named = f"its class, {name}, is not known here" if name else "it names no class"
    return replace(recipe, doubt=f"{named}, and a class may add steps or defaults of its own")


def _read(layout: type[_Timm | _Transformers], settings: object, file: str) -> ImageRecipe | None:
    try:
        return layout.model_validate(settings).recipe(file)
    except ValidationError as error:
        _log.warning("%s is not used: %s", file, problems_from(error, layout)[0])
        return None


def ultralytics_recipe(metadata: Mapping[str, str], port: ImagePort) -> ImageRecipe | None:
    """Give what Ultralytics does to a photo, for a model whose metadata names one of its tasks."""
    is_classifier = metadata.get("task") == "classify"
    if not is_classifier and not stated_task(metadata):
        return None
    stated = (*filter(None, stated_numbers(metadata, "imgsz")), _ULTRALYTICS_SIDE, _ULTRALYTICS_SIDE)
    size = port.sides[0] or stated[0], port.sides[1] or stated[1]
    if is_classifier and size[0] == size[1]:
        return ImageRecipe("metadata", {"short_side": size[0]}, size, {})
    if is_classifier:
        return ImageRecipe("metadata", {"size": size}, None, {})
    if is_rt_detr(metadata):
        return ImageRecipe("metadata", {"size": size, "antialias": False}, None, {})
    resize = {"op": "letterbox", "size": size, "antialias": False}
    if not any(port.sides):
        resize["multiple"] = next(iter(stated_numbers(metadata, "stride")), _ULTRALYTICS_STRIDE)
    return ImageRecipe("metadata", resize, None, {})
