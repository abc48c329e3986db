"""The values that flow between nodes, besides numpy arrays, text, numbers and lists."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightrope.schemas.dtypes import STRING
from tightrope.schemas.types import (
    UNKNOWN,
    FrameType,
    ImageType,
    ListType,
    MaskType,
    NumberType,
    RecordType,
    TensorType,
    TextType,
    Type,
)

Array = NDArray[Any]


class Typed:
    """A value that knows its own type."""

    __slots__ = ()

    @property
    def type(self) -> Type:
        raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Frame(Typed):
    """An image's size, and where it lies in the upright original.

    `to_original` is a 3x3 matrix over (x, y, 1). Coordinates measure from the corner of the first pixel, not its
    centre, so a whole image is the box (0, 0, width, height).
    """

    height: int
    width: int
    original_height: int
    original_width: int
    to_original: Array

    @classmethod
    def of_original(cls, height: int, width: int) -> Frame:
        """Give the frame of an upright photo that has not been changed."""
        return cls(height, width, height, width, np.eye(3))

    def then(self, height: int, width: int, to_previous: Array) -> Frame:
        """Give the frame of a new image, given the matrix from its coordinates to this one's."""
        return Frame(height, width, self.original_height, self.original_width, self.to_original @ to_previous)

    def locate(self, points: Array) -> Array:
        """Map this image's points [..., 2] to the original's pixels."""
        return _project(self.to_original, points)

    def find(self, points: Array) -> Array:
        """Map the original's points [..., 2] to this image's pixels."""
        return _project(np.linalg.inv(self.to_original), points)

    @property
    def type(self) -> Type:
        return FrameType()


def _project(matrix: Array, points: Array) -> Array:
    moved: Array = points @ matrix[:, :2].T + matrix[:, 2]
    return moved[..., :2] / moved[..., 2:]


@dataclass(frozen=True, slots=True, eq=False)
class Image(Typed):
    """Contiguous 8-bit RGB `pixels` [height, width, 3], and their place in the original."""

    pixels: Array
    frame: Frame

    @property
    def type(self) -> ImageType:
        return ImageType(self.pixels.shape[0], self.pixels.shape[1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.pixels, dtype=dtype, copy=copy)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Mask(Typed):
    """A value for each pixel of the upright original: bool for one object, or else its class as uint8 or uint16.

    `numpy.asarray(mask)` gives it whole, as [height, width]. Only `region` is stored, with its corner at `left` and
    `top`, and the rest is 0. So the masks of many small objects in a large photo take little memory.
    """

    region: Array
    height: int
    width: int
    top: int = 0
    left: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def type(self) -> MaskType:
        return MaskType(self.region.shape[0], self.region.shape[1], self.region.itemsize)

    def rows(self, start: int, stop: int) -> Array:
        """Give the rows from `start` up to `stop` at their full width, as a new array."""
        rows = np.zeros((min(stop, self.height) - start, self.width), self.region.dtype)
        stored = self.region[max(start - self.top, 0) : max(stop - self.top, 0)]
        first = max(self.top - start, 0)
        rows[first : first + len(stored), self.left : self.left + stored.shape[1]] = stored
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.region.shape == self.shape:
            return np.asarray(self.region, dtype=dtype, copy=copy)
        return np.asarray(self.rows(0, self.height), dtype=dtype)

    # As for an array. Otherwise `mask == 3` would quietly be False.
    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __repr__(self) -> str:
        return f"Mask({self.height}x{self.width}, {self.region.dtype})"


class Record(Mapping[str, Any]):
    """Named fields, read as `record.label` or `record["label"]`."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Any] = {}, /, **more: Any) -> None:
        self._fields = {**fields, **more}

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __getattr__(self, name: str) -> Any:
        if name != "_fields" and name in self._fields:
            return self._fields[name]
        raise AttributeError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"

    def to_dict(self) -> dict[str, Any]:
        """Give the fields as only dicts, lists, text, numbers and None, ready for JSON."""
        return {name: to_plain(value) for name, value in self._fields.items()}


def to_plain(value: Any) -> Any:
    """Turn a value into dicts, lists, text, numbers and None."""
    if isinstance(value, Mapping):
        return {str(name): to_plain(field) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(element) for element in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


# numpy builds `dtype.name` anew on every read, which takes longer than a small model's run.
_DTYPE_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIlLqQefd"}


def is_string_tensor(array: Array) -> bool:
    """Say whether an array holds text. Of an array of objects, only the first is looked at."""
    if array.dtype.kind == "O":
        return array.size == 0 or isinstance(array.flat[0], str)
    return array.dtype.kind == "U"


def dtype_name(array: Array) -> str:
    """Give the name that types use for an array's elements."""
    return _DTYPE_NAMES.get(array.dtype) or (STRING if is_string_tensor(array) else array.dtype.name)


def type_of(value: Any) -> Type:
    """Give the exact type of a value. A list's elements are taken to be like its first."""
    if isinstance(value, np.ndarray):
        return TensorType(dtype_name(value), value.shape)
    if isinstance(value, Typed):
        return value.type
    if isinstance(value, str):
        return TextType()
    if isinstance(value, int | float | np.number | np.bool_):
        return NumberType()
    if isinstance(value, Mapping):
        return RecordType({name: type_of(field) for name, field in value.items()})
    if isinstance(value, list | tuple):
        return ListType(type_of(value[0]) if value else UNKNOWN, len(value))
    return UNKNOWN


def size_of(value: Any) -> int:
    """Give the bytes that a value keeps alive."""
    if isinstance(value, np.ndarray):
        return value.nbytes + sum(map(sys.getsizeof, value.flat)) if value.dtype.hasobject else value.nbytes
    if isinstance(value, Typed):
        return value.type.nbytes
    if isinstance(value, Mapping):
        return RecordType().nbytes + sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return sys.getsizeof(value) + sum(map(size_of, value))
    return 0 if value is None else sys.getsizeof(value)
