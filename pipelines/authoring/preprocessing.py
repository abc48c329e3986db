"""How a model's authors prepare its images, read from their config files."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from tightrope.authoring.companions import companion
from tightrope.runtime.models.builders.checkpoint import read_json
from tightrope.runtime.models.sources import find_file
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.validation import problems_from

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_WARPS_FROM = 384
_log = logging.getLogger("tightrope")

Sides = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ImageRecipe:
    """The parameters of `resize`, `center_crop` and `normalize`, and the file that they came from."""

    file: str
    resize: dict[str, Any]
    crop: Sides | None
    normalize: dict[str, Any]


class _Size(BaseModel):
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None

    @property
    def sides(self) -> Sides | None:
        return (self.height, self.width) if self.height and self.width else None


class _Transformers(BaseModel):
    """The keys that matter in the preprocessor_config.json of a transformers model."""

    size: PositiveInt | _Size
    max_size: PositiveInt | None = None
    resample: int = 2
    crop_pct: PositiveFloat | None = None
    do_center_crop: bool | None = None
    crop_size: PositiveInt | _Size | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool | None = None
    image_mean: list[float] | float | None = None
    image_std: list[float] | float | None = None
    do_flip_channel_order: bool = False

    def recipe(self, file: str) -> ImageRecipe | None:
        crop = None
        if self.do_center_crop is not False and self.crop_size:
            crop = (self.crop_size, self.crop_size) if isinstance(self.crop_size, int) else self.crop_size.sides
        size = self.size
        if isinstance(size, int):  # Older files give one number, whose meaning depends on what else they give.
            keeps_shape = crop or self.crop_pct or self.max_size
            size = _Size(shortest_edge=size) if keeps_shape else _Size(height=size, width=size)
        resize: dict[str, Any]
        if size.sides:
            resize = {"size": size.sides}
        elif not (short := size.shortest_edge):
            return None
        elif self.crop_pct and short >= _CONVNEXT_WARPS_FROM:
            resize = {"size": (short, short)}
        elif self.crop_pct:
            resize, crop = {"short_side": int(short / self.crop_pct)}, (short, short)
        else:
            longest = size.longest_edge or self.max_size
            resize = {"short_side": short}
            if longest:
                resize["max_side"] = longest
        return ImageRecipe(
            file, resize | {"filter": _PILLOW_FILTERS.get(self.resample, "bilinear")}, crop, self._levels()
        )

    def _levels(self) -> dict[str, Any]:
        scale = self.rescale_factor if self.do_rescale else 1
        levels: dict[str, Any] = {} if math.isclose(scale, 1 / 255) else {"scale": scale}
        if self.do_normalize is not False and self.image_mean is not None and self.image_std is not None:
            levels |= {"mean": self.image_mean, "std": self.image_std}
        if self.do_flip_channel_order:
            levels["channels"] = "bgr"
        return levels


class _Timm(BaseModel):
    """The keys that matter in `pretrained_cfg`, in the config.json of a timm model."""

    input_size: tuple[int, PositiveInt, PositiveInt]
    interpolation: str = "bicubic"
    crop_pct: float = Field(default=0.875, gt=0)
    crop_mode: str = "center"
    mean: list[float] = IMAGENET["mean"]
    std: list[float] = IMAGENET["std"]

    def recipe(self, file: str) -> ImageRecipe:
        crop = self.input_size[1:]
        larger = tuple(int(side / self.crop_pct) for side in crop)
        resize: dict[str, Any] = {"size": larger} if self.crop_mode == "squash" else {"short_side": max(larger)}
        known = self.interpolation if self.interpolation in _PILLOW_FILTERS.values() else "bicubic"
        return ImageRecipe(file, resize | {"filter": known}, crop, {"mean": self.mean, "std": self.std})


def published_recipe(model: str) -> ImageRecipe | None:
    """Read how a model's images are prepared from its config files, if it has any that say."""
    layouts: tuple[tuple[str, str | None, type[_Timm | _Transformers]], ...] = (
        ("config.json", "pretrained_cfg", _Timm),
        ("preprocessor_config.json", None, _Transformers),
    )
    for name, key, layout in layouts:
        if (file := companion(model, name)) is None:
            continue
        try:
            config = read_json(find_file(file, Path.cwd()))
            if key is None or key in config:
                return layout.model_validate(config[key] if key else config).recipe(name)
        except ValidationError as error:
            _log.warning("%s is not used: %s", file, problems_from(error, layout)[0])
        except PipelineError as error:
            _log.warning("%s is not used: %s", file, error)
    return None
