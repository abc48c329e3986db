"""Walks a protobuf message without parsing it. A parser would copy it whole, before its size could be judged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

LONGEST_VARINT = 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class WireError(ValueError):
    """The bytes are not a protobuf message. The text is a clause that says why."""


class Field(NamedTuple):
    """One field of a protobuf message, by where it lies in the stream."""

    number: int
    is_delimited: bool
    start: int  # Of its tag.
    body: range


def fields_in(stream: BinaryIO, message: range) -> Iterator[Field]:
    """Walk the fields of the message that lies at `message`. The caller may move the stream between them."""
    position = message.start
    while position < message.stop:
        stream.seek(position)
        number, kind = divmod(_read_varint(stream), 8)
        start = stream.tell()
        if kind == _VARINT:
            _read_varint(stream)
            length = stream.tell() - start
        elif kind == _DELIMITED:
            length, start = _read_varint(stream), stream.tell()
        elif kind in _FIXED_BYTES:
            length = _FIXED_BYTES[kind]
        else:
            raise WireError("it is not a protobuf file")
        if start + length > message.stop:
            raise WireError("it is cut off")
        yield Field(number, kind == _DELIMITED, position, range(start, start + length))
        position = start + length


def delimited(number: int, body: bytes) -> bytes:
    """Encode a field that holds bytes or a message."""
    return _varint(number * 8 + _DELIMITED) + _varint(len(body)) + body


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for place in range(LONGEST_VARINT):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            return value
    raise WireError("it ends in the middle of a number")
