"""Ops that checking adds. Users never name them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import FrameType, ImageType, NumberType, RecordType, Type
from tightrope.schemas.values import Frame, Image, Record, size_of, type_of


class Pack(Op):
    """Makes a record of its inputs."""

    names: tuple[str, ...]

    def contract(self, *fields: Type) -> Contract:
        return Contract(RecordType(dict(zip(self.names, fields, strict=True))))

    def run(self, *fields: Any) -> Record:
        return Record(dict(zip(self.names, fields, strict=True)))


class Choose(Op):
    """Gives `first` where `condition` is true, or else `second`."""

    def contract(self, condition: Type, first: Type, second: Type) -> Contract:
        return Contract(max(first, second, key=lambda kind: kind.nbytes))

    def cost(self, condition: Any, first: Any, second: Any) -> int:
        return size_of(self.run(condition, first, second))

    def run(self, condition: Any, first: Any, second: Any) -> Any:
        return first if condition else second


class IsNull(Op):
    """Tells whether a value is null, as a state is for a stream's first item."""

    def contract(self, value: Type) -> Contract:
        return Contract(NumberType())

    def run(self, value: Any) -> bool:
        return value is None


class Holds(Op):
    """Tells whether a parsed condition holds."""

    condition: Any

    def contract(self, *types: Type) -> Contract:
        return Contract(NumberType())

    def cost(self, *values: Any) -> int:
        return NumberType().nbytes

    def run(self, *values: Any) -> bool:
        return bool(self.condition.holds(values))


class FrameOf(Op):
    """Gives an image's geometry, so that its pixels need not outlive the model that they feed."""

    def contract(self, image: Type) -> Contract:
        return Contract(FrameType())

    def run(self, image: Image) -> Frame:
        return image.frame


class AsImage(Op):
    """Makes an image of an array, which is taken to show the same view as the image that it was made from."""

    def contract(self, value: Type, frame: Type | None = None) -> Contract:
        return Contract(value if isinstance(value, ImageType) else ImageType())

    def cost(self, value: Any, frame: Frame | None = None) -> int:
        return size_of(value)

    def run(self, value: Any, frame: Frame | None = None) -> Image:
        if isinstance(value, Image):
            return value
        if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,) and value.size):
            raise InputError(f"needs an image, as uint8 [height, width, 3], but got {type_of(value)}")
        height, width, _ = value.shape
        frame = frame or Frame.of_original(height, width)
        stretch = np.diag([frame.width / width, frame.height / height, 1])
        return Image(np.ascontiguousarray(value), frame.then(height, width, stretch))
