"""The protocol's protobuf messages. They have a pool of their own, so a client's copy can be in the same process."""

from __future__ import annotations

import io
from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from typing import Any, BinaryIO

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from tightrope.schemas.wire import WireError, fields_in
from tightrope.serving.refusal import TOO_LARGE, Refusal
from tightrope.serving.request_memory import Lease

_pool = descriptor_pool.DescriptorPool()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes()).file[0])
SERVICE = _pool.FindServiceByName("inference.GRPCInferenceService")

_MOST_FIELDS = 8192
_FIELD_BYTES = 256
_VARINT_GROWTH = 24  # One byte can become eight, in an array that doubles and keeps its smaller selves.
_VARINTS = {getattr(FieldDescriptor, f"TYPE_{name}") for name in ("BOOL", "INT32", "INT64", "UINT32", "UINT64")}
_FIELD_NUMBERS = 1 << 29


def message(name: str, /, **fields: Any) -> Any:
    """Make one of the protocol's messages, by the name of its type."""
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"inference.{name}"))(**fields)


def parsed(name: str, data: bytes, lease: Lease) -> Any:
    """Parse a message, having first reserved what its parsed form will take."""
    result = message(name)
    try:
        costs = list(islice(_costs(io.BytesIO(data), range(len(data)), result.DESCRIPTOR), _MOST_FIELDS + 1))
        if len(costs) > _MOST_FIELDS:
            raise Refusal(f"a request may have at most {_MOST_FIELDS:,} fields; send tensors raw or packed", TOO_LARGE)
        lease.add(sum(costs))
        result.ParseFromString(data)
    except (WireError, DecodeError):
        raise Refusal(f"the message is not a {name}") from None
    return result


def _costs(stream: BinaryIO, where: range, descriptor: Any) -> Iterator[int]:
    """Give the bytes that each field will take once parsed. Parsing first could take fifty times the message."""
    for field in fields_in(stream, where):
        known = descriptor.fields_by_number.get(field.number) if field.number < _FIELD_NUMBERS else None
        if known and known.message_type and field.is_delimited:
            yield _FIELD_BYTES
            yield from _costs(stream, field.body, known.message_type)
        else:
            yield _FIELD_BYTES + len(field.body) * (_VARINT_GROWTH if known and known.type in _VARINTS else 1)
