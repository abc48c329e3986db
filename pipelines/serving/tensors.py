"""The protocol's tensors, to and from a pipeline's values.

A pipeline takes a `str` given to any input but text for a path. So these get only bytes and arrays from here.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tightrope.json_text import json_pieces
from tightrope.nodes.input_kind import InputKind, WireForm
from tightrope.nodes.inputs.text import MOST_TEXT_BYTES
from tightrope.schemas.dtypes import DTYPES, STRING
from tightrope.schemas.types import ImageType, TensorType, Type
from tightrope.schemas.units import format_size
from tightrope.schemas.values import Array
from tightrope.serving.encoded import in_base64
from tightrope.serving.messages import RequestInput
from tightrope.serving.refusal import TOO_LARGE, Refusal
from tightrope.serving.request_memory import Lease

_DATATYPES = {name: name.replace("float", "fp").upper() for name in DTYPES}
_DTYPES = {datatype: np.dtype(name).newbyteorder("<") for name, datatype in _DATATYPES.items()}
_ELEMENTS: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true and false"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "f": ({int, float, type(None)}, "numbers"),  # NaN goes out as null, so null comes in as NaN.
}
_LENGTH_BYTES = 4  # Before each element of a BYTES tensor.


def described(name: str, kind: Type) -> dict[str, Any]:
    """Give a tensor's metadata. The protocol has no unknown type or rank, so those are given as FP32 and [-1]."""
    if isinstance(kind, ImageType):
        kind = TensorType("uint8", (kind.height, kind.width, 3))
    if not isinstance(kind, TensorType):
        return {"name": name, "datatype": "BYTES", "shape": [1]}
    shape = [-1] if kind.shape is None else [-1 if size is None else size for size in kind.shape]
    datatype = "BYTES" if kind.dtype == STRING else _DATATYPES.get(kind.dtype or "", "FP32")
    return {"name": name, "datatype": datatype, "shape": shape}


def configuration_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Restate a pipeline's metadata as Triton's ModelConfig. A request is one item, so it has no batch axis."""

    def tensor(about: dict[str, Any]) -> dict[str, Any]:
        datatype = "STRING" if about["datatype"] == "BYTES" else about["datatype"]
        return {"name": about["name"], "data_type": f"TYPE_{datatype}", "dims": about["shape"]}

    return {
        "name": metadata["name"],
        "platform": metadata["platform"],
        "max_batch_size": 0,
        "input": list(map(tensor, metadata["inputs"])),
        "output": list(map(tensor, metadata["outputs"])),
    }


def value_of(tensor: RequestInput, raw: memoryview | None, kind: InputKind, lease: Lease) -> bytes | str | Array:
    """Read an input from `raw` if there is any, and else from its `data`. The lease must cover a copy of either."""
    where = f"the input {tensor.name!r}"
    if tensor.parameters and tensor.parameters.shared_memory_region is not None:
        raise Refusal(f"{where} names shared memory, which this server does not use; send the data itself")
    if (raw is None) == (tensor.data is None):
        raise Refusal(f"{where} needs its elements once: as `data`, or in binary")
    if isinstance(wire_type := kind.wire_type(), TensorType):
        if wire_type.dtype == STRING:
            return _strings(tensor, raw, where, lease)
        if tensor.datatype == "BYTES" or wire_type.dtype not in (None, _DTYPES[tensor.datatype].name):
            wanted = _DATATYPES.get(wire_type.dtype or "", "a tensor of numbers")
            raise Refusal(f"{where} must be {wanted}, not {tensor.datatype}")
        dtype = _DTYPES[tensor.datatype]
        if raw is not None:
            return array_of(raw, dtype, tensor.shape, where)
        return _shaped(_numbers(tensor, dtype, where), tensor.shape, where)

    is_file = kind.wire_form is WireForm.FILE
    if tensor.datatype != "BYTES" or math.prod(tensor.shape) != 1:
        content = "an encoded file" if is_file else "UTF-8 text"
        raise Refusal(f"{where} must be BYTES [1], holding {content}, not {tensor.datatype} {tensor.shape}")
    element = _sole_element(tensor, raw, where)
    if not is_file:
        return text_of(element.encode(errors="surrogatepass") if isinstance(element, str) else element, where, lease)
    try:
        return (
            base64.b64decode(element.replace("\n", ""), validate=True) if isinstance(element, str) else bytes(element)
        )
    except ValueError:
        raise Refusal(f"{where} must hold the file itself, in binary or base64, not a path or URL") from None


def text_of(data: bytes | memoryview, where: str, lease: Lease) -> str:
    """Decode a text input, having first reserved what the string may take."""
    if len(data) > MOST_TEXT_BYTES:
        raise Refusal(f"{where} is larger than {format_size(MOST_TEXT_BYTES)}, the limit for text", TOO_LARGE)
    lease.add(4 * len(data))  # One wide character makes them all wide.
    try:
        return str(data, encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{where} is not UTF-8 text") from None


def array_of(raw: memoryview, dtype: np.dtype[Any], shape: Sequence[int], where: str) -> Array:
    """Copy raw elements into an array of their own."""
    if len(raw) != (needed := math.prod(shape) * dtype.itemsize):
        raise Refusal(f"{where} has {len(raw):,} bytes, but {dtype.name} {list(shape)} takes {needed:,}")
    flat = np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype).copy()
    return _shaped(flat, shape, where)


def _shaped(flat: Array, shape: Sequence[int], where: str) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError:
        raise Refusal(f"{where} has {flat.size:,} elements, which do not fit its shape {list(shape)}") from None


def _numbers(tensor: RequestInput, dtype: np.dtype[Any], where: str) -> Array:
    elements = _flat(tensor, where)
    allowed, words = _ELEMENTS[dtype.kind]
    # Checked first, since numpy would parse text and cut off fractions.
    if not set(map(type, elements)) <= allowed:
        raise Refusal(f"{where} is {tensor.datatype}, so it must hold only {words}, flat or evenly nested")
    try:
        with np.errstate(over="raise"):
            return np.fromiter(elements, dtype, len(elements))
    except (OverflowError, FloatingPointError):
        raise Refusal(f"{where} holds a number that does not fit {tensor.datatype}") from None


def _strings(tensor: RequestInput, raw: memoryview | None, where: str, lease: Lease) -> Array:
    """Give a string tensor. The pipeline checks that its elements are UTF-8 text, and decodes those that are bytes."""
    if tensor.datatype != "BYTES":
        raise Refusal(f"{where} must be BYTES, not {tensor.datatype}")
    if raw is None:
        elements = _flat(tensor, where)
        return _shaped(np.fromiter(elements, object, len(elements)), tensor.shape, where)
    count = math.prod(tensor.shape)
    misshapen = Refusal(f"{where} must be {count:,} BYTES elements: each is its length in 4 bytes, then its content")
    if not 0 <= count * _LENGTH_BYTES <= len(raw):
        raise misshapen
    lease.add(TensorType(STRING, (count,)).nbytes)
    strings, end = np.empty(count, object), 0
    for index in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(raw[end:start], "little")
        strings[index] = bytes(raw[start:end])
    if end != len(raw):
        raise misshapen
    return _shaped(strings, tensor.shape, where)


def _flat(tensor: RequestInput, where: str) -> Sequence[Any]:
    """Give a tensor's `data` as one flat sequence, however it is nested."""
    elements: Any = [tensor.data] if isinstance(tensor.data, str | int | float | dict) else tensor.data
    if len(elements) and isinstance(elements[0], list):
        elements = [elements]
        for size in tensor.shape:
            if not all(isinstance(row, list) and len(row) == size for row in elements):
                raise Refusal(f"{where} is not nested as its shape {tensor.shape} says")
            elements = list(chain.from_iterable(elements))
    flat: Sequence[Any] = elements
    return flat


def _sole_element(tensor: RequestInput, raw: memoryview | None, where: str) -> str | bytes | memoryview:
    if raw is not None:
        if int.from_bytes(raw[:_LENGTH_BYTES], "little") != len(raw) - _LENGTH_BYTES:
            raise Refusal(f"{where} must be one BYTES element: its length in 4 little-endian bytes, then its content")
        return raw[_LENGTH_BYTES:]
    elements = _flat(tensor, where)
    if len(elements) != 1 or not isinstance(element := elements[0], str | bytes):
        raise Refusal(f"{where} must hold exactly one string")
    return element


@dataclass(frozen=True, slots=True)
class Output:
    """One output of a result. A tensor is sent as itself, and any other value as one BYTES element of JSON."""

    name: str
    value: Any
    file: bytearray | None = None  # If there is one, it is sent as the one BYTES element, in place of the value.

    @property
    def _is_tensor(self) -> bool:
        return isinstance(self.value, np.ndarray) and self.value.dtype.name in _DATATYPES

    @property
    def _is_strings(self) -> bool:
        if not (isinstance(self.value, np.ndarray) and self.value.dtype.hasobject):
            return False
        return all(isinstance(element, str) for element in self.value.flat)

    def header(self) -> dict[str, Any]:
        if self._is_strings:
            return described(self.name, TensorType(STRING, self.value.shape))
        return described(self.name, TensorType(self.value.dtype.name, self.value.shape) if self._is_tensor else Type())

    def raw(self, lease: Lease) -> list[memoryview]:
        """Give its binary form, in pieces."""
        if self._is_tensor:
            return [self._elements(lease).view(np.uint8).data]
        if self._is_strings:
            packed = bytearray()
            for element in self.value.flat:
                content = element.encode(errors="replace")
                lease.add(2 * (_LENGTH_BYTES + len(content)))  # The buffer is copied as it grows.
                packed += len(content).to_bytes(_LENGTH_BYTES, "little") + content
            return [memoryview(packed)]
        text = lease.collect(json_pieces(self.value)) if self.file is None else self.file
        return [memoryview(len(text).to_bytes(_LENGTH_BYTES, "little")), memoryview(text)]

    def json(self, lease: Lease) -> Iterator[str]:
        """Give its `data` as JSON, in pieces."""
        if self.file is not None:
            return json_pieces([in_base64(self.file, lease)])
        if self._is_tensor:
            return json_pieces(self._elements(lease))
        if self._is_strings:
            return json_pieces(self.value.reshape(-1))
        quoted = (piece.replace("\\", "\\\\").replace('"', '\\"') for piece in json_pieces(self.value))
        return chain(['["'], quoted, ['"]'])

    def _elements(self, lease: Lease) -> Array:
        dtype = self.value.dtype.newbyteorder("<")
        if not self.value.flags.c_contiguous or dtype != self.value.dtype:
            lease.add(self.value.nbytes)
        return np.ascontiguousarray(self.value, dtype).reshape(-1)
