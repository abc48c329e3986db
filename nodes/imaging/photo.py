"""An image input, of which only the header has been read."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from tightrope.schemas.errors import InputError
from tightrope.schemas.types import PhotoType
from tightrope.schemas.values import Array, Image, Typed

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 300_000_000
IS_RAW = "is a camera's RAW file, which must be developed first; export it as JPEG or TIFF"
UNKNOWN_RANGE = "has signed or 32-bit samples, whose range is unknown; convert it to 8 or 16 bits"
_ARRAY_MODES = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}


@dataclass(frozen=True, slots=True, eq=False)
class Photo(Typed):
    """An image input that is not decoded yet. It holds no open file and no pixels: the caller owns `source`."""

    source: Path | bytes | Picture | Array = field(repr=False)
    name: str  # For messages.
    header: PhotoType
    orientation: int = 1  # The EXIF orientation that is still to be applied after decoding.

    @property
    def type(self) -> PhotoType:
        return self.header


def open_photo(source: object, max_pixels: int | None = None) -> Photo:
    """Read the header of a path, bytes, a PIL image or an array. Raises InputError, naming the file and the cause."""
    photo = _of_array(np.asarray(source)) if isinstance(source, np.ndarray | Image) else _of_picture(source)
    height, width = photo.type.height or 0, photo.type.width or 0
    if not height or not width:
        raise InputError(f"{photo.name} has no pixels")
    for limit, whose in ((MAX_PIXELS, "the limit"), (max_pixels, "this input's `max_pixels`")):
        if limit is not None and height * width > limit:
            raise InputError(f"{photo.name} has {height * width:,} pixels ({width}x{height}); {whose} is {limit:,}")
    return photo


def _of_array(array: Array) -> Photo:
    mode = _ARRAY_MODES.get(array.shape[2:]) if array.ndim >= 2 else None
    if array.dtype != np.uint8 or mode is None:
        raise InputError(
            f"an image array must be uint8 [height, width, 3] in RGB order (or grey, or RGBA), "
            f"but this is {array.dtype} {list(array.shape)}"
        )
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    return Photo(pixels, "the image array", PhotoType(array.shape[0], array.shape[1], "PIXELS", mode))


def _of_picture(source: object) -> Photo:
    # Imported here, so that a pipeline without images does not pay for Pillow.
    from PIL.Image import Image as Picture

    from tightrope.nodes.imaging import headers

    if isinstance(source, Picture):
        name = "the PIL image"
        with blaming(name):
            return Photo(source, name, *headers.describe_picture(source))
    stored: Path | bytes
    if isinstance(source, str | os.PathLike):
        stored, name = Path(os.fsdecode(source)), os.fsdecode(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        stored, name = bytes(source), "the image data"
    else:
        raise InputError(f"an image must be a path, bytes, a PIL image or an RGB array, not {type(source).__name__}")
    with blaming(name), open_file(stored) as file:
        return Photo(stored, name, *headers.describe_file(file))


class Unusable(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


def open_file(source: Path | bytes) -> BinaryIO:
    """Open a regular file, or wrap a file's bytes."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    kind = source.stat().st_mode
    if not stat.S_ISREG(kind):  # A pipe would block, and could not be read a second time.
        raise Unusable("is a folder, not a file" if stat.S_ISDIR(kind) else "is not a regular file")
    return source.open("rb")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn whatever reading a file raises into an InputError. Decoders raise nearly every kind of exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Unusable as error:
        raise InputError(f"{name} {error}") from None
    except FileNotFoundError:
        raise InputError(f"{name} does not exist") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name} cannot be read: {error.strerror}") from error
        raise InputError(f"{name} is damaged or cut off: {str(error).strip() or type(error).__name__}") from error
