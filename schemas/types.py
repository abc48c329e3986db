"""What is known about a value before it exists. `None` in place of a size means that it varies by item."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tightrope.schemas.dtypes import DTYPES, STRING

Dim = int | None
Shape = tuple[Dim, ...]

# What a plan assumes for a size that only the data decides. Real values are measured when they arrive.
TYPICAL_SIDE = 256
TYPICAL_LENGTH = 16
_OBJECT_BYTES = 64


@dataclass(frozen=True, slots=True)
class Type:
    """The base of all types. By itself it means "unknown", and agrees with everything."""

    @property
    def nbytes(self) -> int:
        """The memory that a value of this type is planned to take."""
        return _OBJECT_BYTES

    def __str__(self) -> str:
        return "a value of unknown type"


UNKNOWN = Type()


@dataclass(frozen=True, slots=True)
class Quantization:
    """Integers that stand for `(value - zero_point) * scale`. Each is one number, or one for each place on `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...] = (0,)
    axis: int = 0


@dataclass(frozen=True, slots=True)
class TensorType(Type):
    """A numpy array. `shape` is None where even the rank is unknown."""

    dtype: str | None = None
    shape: Shape | None = None
    quantization: Quantization | None = field(default=None, compare=False, repr=False)  # Where a model declares it.

    @property
    def nbytes(self) -> int:
        if self.dtype == STRING:
            return math.prod(plain_shape(self)) * _OBJECT_BYTES
        return math.prod(plain_shape(self)) * (DTYPES[self.dtype].nbytes if self.dtype in DTYPES else 4)

    @property
    def is_concrete(self) -> bool:
        return self.dtype is not None and self.shape is not None and None not in self.shape

    def agrees_with(self, other: TensorType) -> bool:
        """Say whether some array could be of both types."""
        if self.dtype and other.dtype and self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            a is None or b is None or a == b for a, b in zip(self.shape, other.shape, strict=True)
        )

    def __str__(self) -> str:
        if self.shape is None:
            return f"a {self.dtype} tensor" if self.dtype else "a tensor"
        return f"{self.dtype or 'tensor'} [{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"


def plain_shape(tensor: TensorType) -> tuple[int, ...]:
    """Give the tensor's shape, with 1 for an axis that varies."""
    return tuple(1 if dim is None else dim for dim in tensor.shape or ())


@dataclass(frozen=True, slots=True)
class PhotoType(Type):
    """An `image` input, as its header describes it. `height` and `width` are the upright picture's."""

    height: Dim = None
    width: Dim = None
    format: str = "JPEG"  # Pillow's name, or "PIXELS" for an array, a PIL image or a video frame.
    mode: str = "RGB"
    progressive: bool = False  # A JPEG of several scans, whose decoder holds all its coefficients at full size.
    samples: float = 3  # Such a JPEG's coefficients for each pixel: 1.5 with the usual subsampling.
    extra_bytes: int = 0  # What else its decoder holds that the fields above do not tell, such as the file itself.

    def __str__(self) -> str:
        return "an image that is not decoded yet"


@dataclass(frozen=True, slots=True)
class ImageType(Type):
    """Decoded 8-bit RGB pixels."""

    height: Dim = None
    width: Dim = None

    @property
    def nbytes(self) -> int:
        return 3 * (self.height or TYPICAL_SIDE) * (self.width or TYPICAL_SIDE)

    def __str__(self) -> str:
        return f"a {self.height}x{self.width} image" if self.height and self.width else "an image"


@dataclass(frozen=True, slots=True)
class ImageArrayType(Type):
    """A bare array that its op promises is a picture. Checking adds the step that makes an image of it."""

    def __str__(self) -> str:
        return "an image's pixels"


@dataclass(frozen=True, slots=True)
class MaskType(Type):
    """A class, or a yes or no, for each pixel. `height` and `width` are those of the part that is stored."""

    height: Dim = None
    width: Dim = None
    pixel_bytes: int = 1

    @property
    def nbytes(self) -> int:
        height, width = (TYPICAL_SIDE if side is None else side for side in (self.height, self.width))
        return 4 * _OBJECT_BYTES + height * width * self.pixel_bytes

    def __str__(self) -> str:
        return "a mask"


@dataclass(frozen=True, slots=True)
class FrameType(Type):
    """Where an image's pixels lie in the upright original."""

    def __str__(self) -> str:
        return "an image's geometry"


@dataclass(frozen=True, slots=True)
class TextType(Type):
    """A Python string."""

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True, slots=True)
class NumberType(Type):
    """A Python int, float or bool."""

    def __str__(self) -> str:
        return "a number"


@dataclass(frozen=True, slots=True)
class ListType(Type):
    """A list of values of one type. `most` is an upper bound on its length."""

    element: Type = UNKNOWN
    most: Dim = None

    @property
    def nbytes(self) -> int:
        return _OBJECT_BYTES + (TYPICAL_LENGTH if self.most is None else self.most) * self.element.nbytes

    def __str__(self) -> str:
        return "a list"


@dataclass(frozen=True, slots=True)
class RecordType(Type):
    """Named fields, each with a type of its own."""

    fields: Mapping[str, Type] = field(default_factory=dict, hash=False)

    @property
    def nbytes(self) -> int:
        return 4 * _OBJECT_BYTES + sum(kind.nbytes for kind in self.fields.values())

    def __str__(self) -> str:
        return f"a record of {', '.join(self.fields)}"


def _common_size(first: Dim, second: Dim) -> Dim:
    return first if first == second else None


def either(first: Type, second: Type) -> Type:
    """Give what is known of a value that has one of two types."""
    if first == second:
        return first
    if isinstance(first, TensorType) and isinstance(second, TensorType):
        shape = None
        if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
            shape = tuple(map(_common_size, first.shape, second.shape))
        return TensorType(first.dtype if first.dtype == second.dtype else None, shape)
    if isinstance(first, ImageType) and isinstance(second, ImageType):
        return ImageType(_common_size(first.height, second.height), _common_size(first.width, second.width))
    if isinstance(first, ListType) and isinstance(second, ListType):
        most = None if first.most is None or second.most is None else max(first.most, second.most)
        return ListType(either(first.element, second.element), most)
    if isinstance(first, RecordType) and isinstance(second, RecordType) and first.fields.keys() == second.fields.keys():
        return RecordType({name: either(kind, second.fields[name]) for name, kind in first.fields.items()})
    return UNKNOWN
