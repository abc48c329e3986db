"""The protocol's HTTP bodies: JSON, with binary tensors after it or without."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Record
from tightrope.serving.messages import InferenceRequest, validated
from tightrope.serving.refusal import Refusal
from tightrope.serving.request_memory import Lease
from tightrope.serving.served import VERSION, Served

JSON_LENGTH = "inference-header-content-length"
# The most that each of these characters stands for, once parsed: an element, a list, a dict, an entry, half a string.
_PARSED_BYTES = {b",": 56, b"[": 112, b"{": 256, b":": 96, b'"': 48}


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer's body, in pieces that may be made only as they are sent, and its headers."""

    pieces: Iterable[str | bytes | memoryview]
    headers: Mapping[str, str] = field(default_factory=lambda: {"content-type": "application/json"})


def read_request(
    served: Served, body: bytearray, json_length: int | None, lease: Lease
) -> tuple[InferenceRequest, dict[str, Any]]:
    """Parse a body, and give the request and the item in it. `json_length` says where binary tensors start."""
    if json_length == 0:
        return _read_raw_request(served, body, lease)
    start = len(body) if json_length is None else json_length
    if start > len(body):
        raise Refusal(f"the header {JSON_LENGTH} says {start:,}, but the body has only {len(body):,} bytes")
    view = memoryview(body)
    request = validated(InferenceRequest, parsed_json(body, start, lease))
    raws: list[memoryview | None] = []
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        raws.append(None if size is None else view[start : start + size])
        start += size or 0
    if start != len(body):
        raise Refusal(f"the JSON and its `binary_data_size`s come to {start:,} bytes, but the body has {len(body):,}")
    return request, served.item_of(request, raws, lease)


def parsed_json(body: bytearray, length: int, lease: Lease) -> object:
    """Parse the JSON at the start of a body, having first reserved what its parsed form will take."""
    if not body[:64].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and body[:64].strip():
        raise Refusal("the body must be a JSON object; a file by itself goes to /run/PIPELINE")
    # The text and the strings in it, at 4 bytes a character if any is wide.
    text_bytes = length * (1 if body.isascii() and b"\\u" not in body else 8)
    lease.add(text_bytes + sum(body.count(mark, 0, length) * nbytes for mark, nbytes in _PARSED_BYTES.items()))
    try:
        return json.loads(str(memoryview(body)[:length], encoding="utf-8-sig"))
    except RecursionError:
        raise Refusal("the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise Refusal(f"the request is not JSON (binary tensors need {JSON_LENGTH}): {error}") from None


def _read_raw_request(served: Served, body: bytearray, lease: Lease) -> tuple[InferenceRequest, dict[str, Any]]:
    """Take a body with no JSON for the content of the pipeline's one input. All outputs then go back in binary."""
    if len(served.inputs) != 1:
        raise Refusal(f"a request with no JSON holds one input, and {served.name} has {len(served.inputs)}")
    (kind,), (tensor,) = served.inputs.values(), served.metadata()["inputs"]
    raw = None
    if tensor["datatype"] == "BYTES":
        tensor |= {"shape": list(map(abs, tensor["shape"])), "data": [bytes(body)]}
    else:
        wire_type = kind.wire_type()
        assert isinstance(wire_type, TensorType)
        tensor["shape"], raw = _shape_for(len(body), wire_type, tensor["name"]), memoryview(body)
    request = validated(InferenceRequest, {"inputs": [tensor], "parameters": {"binary_data_output": True}})
    return request, served.item_of(request, [raw], lease)


def _shape_for(nbytes: int, kind: TensorType, name: str) -> list[int]:
    """Give the shape in which a tensor of this type has that many bytes, if there is one."""
    if kind.dtype is None or kind.shape is None or kind.shape.count(None) > 1:
        raise Refusal(
            f"a request with no JSON cannot tell the type and shape of the input {name!r}, which is {kind}; "
            "send JSON before the data, or give the input a dtype and a shape with at most one free axis"
        )
    slice_bytes = DTYPES[kind.dtype].nbytes * math.prod(size for size in kind.shape if size is not None)
    return [nbytes // max(1, slice_bytes) if size is None else size for size in kind.shape]


def reply_to(served: Served, request: InferenceRequest, lease: Lease, result: Record) -> Reply:
    """Encode a result, with each output in JSON or in binary as the request asks."""
    stated = {wanted.name: wanted.parameters.binary_data for wanted in request.outputs or () if wanted.parameters}
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    outputs: list[Iterable[str]] = []
    binary: list[memoryview] = []
    for name in served.outputs_for(request):
        output = served.output(request, name, result[name], lease)
        is_binary = by_default if stated.get(name) is None else stated[name]
        if is_binary:
            raw = output.raw(lease)
            outputs.append([json.dumps({**output.header(), "parameters": {"binary_data_size": sum(map(len, raw))}})])
            binary += raw
        else:
            outputs.append(chain([json.dumps(output.header())[:-1], ', "data": '], output.json(lease), "}"))
    pieces = _answer({"model_name": served.name, "model_version": VERSION, "id": request.id or ""}, outputs)
    if not binary:
        return Reply(pieces)
    head = memoryview(lease.collect(pieces))
    length = len(head) + sum(map(len, binary))
    headers = {"content-type": "application/octet-stream", "content-length": str(length), JSON_LENGTH: str(len(head))}
    return Reply([head, *binary], headers)


def _answer(fields: Mapping[str, str], outputs: Iterable[Iterable[str]]) -> Iterator[str]:
    yield json.dumps(fields)[:-1] + ', "outputs": ['
    for index, pieces in enumerate(outputs):
        yield ", " if index else ""
        yield from pieces
    yield "]}"
