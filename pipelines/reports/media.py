"""The pictures, masks and sounds in a result, as files."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tightrope.nodes.imaging.png import PNG_BYTES, png_pieces
from tightrope.schemas.audio import Audio
from tightrope.schemas.errors import KeyPath
from tightrope.schemas.types import UNKNOWN, ImageType, ListType, RecordType, Type
from tightrope.schemas.values import Frame, Image, Mask

ENCODING_BYTES = PNG_BYTES  # The most that giving the pieces of one file holds.
WAV_HEADER_BYTES = 44
_BLOCK_SAMPLES = 1 << 15
_ENDLESS = 0xFFFF_FFFF  # What players take for a length that is not known yet.


class MediaFile(NamedTuple):
    """A file that is encoded as its pieces are asked for."""

    suffix: str
    pieces: Iterator[bytes]


def with_files(value: Any, kind: Type, replacement: Callable[[KeyPath, MediaFile], Any], path: KeyPath = ()) -> Any:
    """Give the value with each picture, mask and sound in it, at any depth, replaced by what is made of its file."""
    if file := file_of(value, kind):
        return replacement(path, file)
    if isinstance(value, Mapping):
        fields = kind.fields if isinstance(kind, RecordType) else {}
        return {
            name: with_files(field, fields.get(name, UNKNOWN), replacement, (*path, name))
            for name, field in value.items()
        }
    if isinstance(value, list | tuple):
        inner = kind.element if isinstance(kind, ListType) else UNKNOWN
        return [with_files(element, inner, replacement, (*path, index)) for index, element in enumerate(value)]
    return value


def file_of(value: Any, kind: Type) -> MediaFile | None:
    """Give a picture's, mask's or sound's file. A result holds a picture as an array, so only its type tells it."""
    if isinstance(value, Audio):
        return MediaFile(".wav", _wav_pieces(value))
    if isinstance(value, Mask):
        return MediaFile(".png", png_pieces(value))
    is_rgb = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,) and value.size > 0
    if is_rgb and (isinstance(kind, ImageType) or kind == UNKNOWN):
        return MediaFile(".png", png_pieces(Image(value, Frame.of_original(*value.shape[:2]))))
    return None


def wav_header(rate: int, samples: int | None) -> bytes:
    """Give the start of a mono 16-bit WAV file. The number of samples is None for one that is streamed."""
    data_bytes = _ENDLESS if samples is None else 2 * samples
    file_bytes = min(_ENDLESS, data_bytes + WAV_HEADER_BYTES - 8)
    layout = struct.pack("<HHIIHH", 1, 1, rate, 2 * rate, 2, 16)  # PCM, one channel, the rates, and a sample's size.
    return struct.pack("<4sI8sI16s4sI", b"RIFF", file_bytes, b"WAVEfmt ", len(layout), layout, b"data", data_bytes)


def pcm_pieces(sound: Audio) -> Iterator[bytes]:
    for start in range(0, len(sound.samples), _BLOCK_SAMPLES):
        yield Audio(sound.samples[start : start + _BLOCK_SAMPLES], sound.rate).pcm()


def _wav_pieces(sound: Audio) -> Iterator[bytes]:
    yield wav_header(sound.rate, len(sound.samples))
    yield from pcm_pieces(sound)
