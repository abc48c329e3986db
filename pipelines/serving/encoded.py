"""Pictures, masks and sounds as PNG and WAV files, for a client that asks for them so."""

from __future__ import annotations

import base64
from typing import Any

from tightrope.reports.media import ENCODING_BYTES, MediaFile, with_files
from tightrope.schemas.errors import KeyPath
from tightrope.schemas.types import Type
from tightrope.serving.request_memory import Lease

MEDIA_TYPES = {".png": "image/png", ".wav": "audio/wav"}


def content_of(file: MediaFile, lease: Lease) -> bytearray:
    lease.add(ENCODING_BYTES)
    content = lease.collect(file.pieces)
    lease.resize(lease.nbytes - ENCODING_BYTES, was_used=False)
    return content


def in_base64(content: bytes | bytearray, lease: Lease) -> str:
    lease.add(len(content) * 8 // 3)  # As bytes, and then as text.
    return base64.b64encode(content).decode("ascii")


def with_base64_files(value: Any, kind: Type, lease: Lease) -> Any:
    """Give the value with each picture, mask and sound in it replaced by its file, in base64."""

    def text_of(_: KeyPath, file: MediaFile) -> str:
        before = lease.nbytes
        text = in_base64(content_of(file, lease), lease)
        lease.resize(before + len(text))
        return text

    return with_files(value, kind, text_of)
