"""The protocol's protobuf messages. They have a pool of their own, so a client's copy can be in the same process."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from tightrope.serving.allowance import Lease
from tightrope.serving.refusal import TOO_LARGE, Refusal

_pool = descriptor_pool.DescriptorPool()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes()).file[0])
SERVICE = _pool.FindServiceByName("inference.GRPCInferenceService")

_MOST_FIELDS = 8192
_FIELD_BYTES = 256
_VARINT_GROWTH = 24  # One byte can become eight, in an array that doubles and keeps its smaller selves.
_VARINTS = {getattr(FieldDescriptor, f"TYPE_{name}") for name in ("BOOL", "INT32", "INT64", "UINT32", "UINT64")}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def message(name: str, /, **fields: Any) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"inference.{name}"))(**fields)


def parsed(name: str, data: bytes, lease: Lease) -> Any:
    """The lease grows first, by what the parsed form will take."""
    result = message(name)
    try:
        costs = list(islice(_costs(memoryview(data), result.DESCRIPTOR), _MOST_FIELDS + 1))
        if len(costs) > _MOST_FIELDS:
            raise Refusal(f"a request may have at most {_MOST_FIELDS:,} fields; send tensors raw or packed", TOO_LARGE)
        lease.add(sum(costs))
        result.ParseFromString(data)
    except DecodeError:
        raise Refusal(f"the message is not a {name}") from None
    return result


def _costs(data: memoryview, descriptor: Any) -> Iterator[int]:
    """One for each field on the wire. Parsing first could take fifty times the message."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        wire, length = tag & 7, 0
        if wire == _VARINT:
            _, position = _varint(data, position)
        elif wire == _DELIMITED:
            length, position = _varint(data, position)
        elif wire in _FIXED_BYTES:
            length = _FIXED_BYTES[wire]
        else:
            raise DecodeError
        if position + length > len(data):
            raise DecodeError
        field = descriptor.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None
        if field and field.message_type and wire == _DELIMITED:
            yield _FIELD_BYTES
            yield from _costs(data[position : position + length], field.message_type)
        else:
            yield _FIELD_BYTES + length * (_VARINT_GROWTH if field and field.type in _VARINTS else 1)
        position += length


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
