"""The image processors of transformers that are understood here, with what each supplies where its file is silent."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_BILINEAR, _BICUBIC = 2, 3
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# `is_square` says whether one number for `size` means both sides, or the shorter one.
_STRETCHED = {"is_square": True, "do_center_crop": False}
_CROPPED = {"is_square": False, "do_center_crop": True, "crop_size": 224}
_CLIP = {**_CROPPED, **_OPENAI, "size": 224, "resample": _BICUBIC}
_MOBILENET = {**_CROPPED, **_HALVES, "size": 256, "resample": _BILINEAR}

DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {**_STRETCHED, **_HALVES, "size": 224, "crop_size": 224, "resample": _BICUBIC},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {**_HALVES, "is_square": False, "size": 384, "crop_pct": 0.875, "resample": _BICUBIC},
    "DPT": {**_STRETCHED, **_HALVES, "size": 384, "resample": _BICUBIC},
    "DeiT": {**_CROPPED, **_HALVES, "is_square": True, "size": 256, "resample": _BICUBIC},
    "Detr": {**_IMAGENET, "is_square": False, "size": 800, "max_size": 1333, "resample": _BILINEAR},
    "EfficientNet": {**_STRETCHED, **_HALVES, "size": 346, "crop_size": 289, "resample": _BICUBIC, "include_top": True},
    "Levit": {**_CROPPED, **_IMAGENET, "size": 224, "enlargement": 256 / 224, "resample": _BICUBIC},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {**_CROPPED, "size": 224, "crop_size": 256, "resample": _BICUBIC, "do_flip_channel_order": True},
    "Segformer": {**_STRETCHED, **_IMAGENET, "size": 512, "resample": _BILINEAR},
    "ViT": {**_STRETCHED, **_HALVES, "size": 224, "resample": _BILINEAR},
}
# The class that transformers takes for a file which names none, by the `model_type` in config.json.
_BY_MODEL_TYPE = {name.lower(): name for name in DEFAULTS} | {
    "convnextv2": "ConvNext",
    "depth_anything": "DPT",
    "dinov2": "Bit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "regnet": "ConvNext",
    "resnet": "ConvNext",
    "swin": "ViT",
}


def class_name(preprocessor: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Give the name of a model's image processor, without its ending, or None if its files do not say."""
    if named := preprocessor.get("image_processor_type") or preprocessor.get("feature_extractor_type"):
        return re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
    return _BY_MODEL_TYPE.get(str(config.get("model_type")))
