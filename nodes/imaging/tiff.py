"""What a TIFF's directories say that Pillow does not act on: camera RAW, previews, further pages and deep greys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from tightrope.nodes.imaging.photo import IS_RAW, UNKNOWN_RANGE, Unusable

_SENSOR_DATA = (32803, 34892)  # The photometric interpretations "colour filter array" and "linear raw".
_REDUCED, _MASK = 1, 4  # Bits of NewSubfileType.
_WHITE_IS_ZERO = 0
_UNSIGNED = 1
_MOST_DIRECTORIES = 64

Directory = Mapping[int, Any]


def _directories(file: BinaryIO, offset: int | None = None) -> Iterator[Directory]:
    """Give the chain of directories that starts at `offset`, or else the file's main one."""
    file.seek(0)
    header = file.read(16)
    header = header if header[2] == 43 else header[:8]  # BigTIFF's is longer.
    length = file.seek(0, 2)
    offset = ImageFileDirectory_v2(header).next if offset is None else offset
    seen = set()
    while offset and offset < length and offset not in seen:
        seen.add(offset)
        directory = ImageFileDirectory_v2(header)
        file.seek(offset)
        directory.load(file)
        yield directory
        offset = directory.next


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_page(directory: Directory) -> bool:
    return Tag.ImageWidth in directory and not directory.get(Tag.NewSubfileType, 0) & (_REDUCED | _MASK)


def require_picture(file: BinaryIO) -> None:
    """Refuse a file whose first directory, which is what Pillow would read, is not the picture that a person sees."""
    first = next(_directories(file), None)
    if first is None:
        raise Unusable("is cut off: the file ends before the picture does")
    offsets = _as_tuple(first.get(Tag.SubIFDs, ()))[:_MOST_DIRECTORIES]
    nested = [directory for offset in offsets for directory in islice(_directories(file, offset), 1)]
    has_sensor_data = any(part.get(Tag.PhotometricInterpretation) in _SENSOR_DATA for part in (first, *nested))
    if has_sensor_data or Tag.DNGVersion in first:
        raise Unusable(IS_RAW)
    if not _is_page(first) and any(map(_is_page, (*nested, *islice(_directories(file), _MOST_DIRECTORIES)))):
        raise Unusable("starts with a preview and not with its picture; save it again as a plain TIFF or PNG")
    if set(_as_tuple(first.get(Tag.SampleFormat, _UNSIGNED))) != {_UNSIGNED}:
        raise Unusable(UNKNOWN_RANGE)


def has_more_pages(file: BinaryIO) -> bool:
    """Say whether a second page follows. Thumbnails, masks and the levels of a pyramid are not pages."""
    return any(map(_is_page, islice(_directories(file), 1, _MOST_DIRECTORIES)))


def deep_grey_levels(tags: Directory) -> tuple[int, int]:
    """Give the stored values of black and of white, in a grey picture that Pillow gives as 16 bits."""
    brightest = (1 << max(_as_tuple(tags.get(Tag.BitsPerSample, 16)))) - 1
    return (brightest, 0) if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else (0, brightest)
