"""Finding the input of a model that takes a picture."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tightrope.nodes.imaging.maps import Layout
from tightrope.schemas.signature import Signature

_LEAST_GRAY_SIDE = 16
_IMAGE_NAMES = re.compile("image|img|pixel|gr[ae]y", re.IGNORECASE)
_SOUND_NAMES = re.compile("mel|spec|audio", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ImagePort:
    """The input of a model that looks like an image. `sides` is its height and width, where they are fixed."""

    name: str
    layout: Layout
    dtype: str
    batch: int | None
    sides: tuple[int | None, int | None]
    is_gray: bool


def find_image_port(signature: Signature) -> ImagePort | None:
    """Find the input that looks like an image. One with three channels is preferred."""
    for channels in (3, 1):
        for name, kind in signature.inputs.items():
            if not kind.shape or len(kind.shape) != 4 or kind.dtype == "bool":
                continue
            batch, first, middle, last = kind.shape
            layouts: dict[Layout, tuple[int | None, tuple[int | None, int | None]]] = {
                "nchw": (first, (middle, last)),
                "nhwc": (last, (first, middle)),
            }
            for layout, (count, sides) in layouts.items():
                if count == channels and (count == 3 or _is_gray_picture(name, sides)):
                    return ImagePort(name, layout, kind.dtype or "float32", batch, sides, count == 1)
    return None


def _is_gray_picture(name: str, sides: tuple[int | None, int | None]) -> bool:
    """Tell a picture from a spectrogram, which has one channel too, but is seldom square or free on both sides."""
    if _SOUND_NAMES.search(name) or any(side is not None and side < _LEAST_GRAY_SIDE for side in sides):
        return False
    return sides[0] == sides[1] or bool(_IMAGE_NAMES.search(name))
