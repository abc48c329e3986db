"""A model's graph with its weights left where they lie, as external data."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.wire import WireError, delimited, fields_in

SMALL_BYTES = KiB  # Shapes and other constants that inference must see stay in the graph.
_IN_PLACE = "\0"  # The location of a weight inside the model file itself.
_ALIGNMENT = 64
_MOST_NESTING = 90
_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"PK\x03\x04": "it is a zip archive, as PyTorch's and Keras's files are; export the model to ONNX",
}

# The fields that can lead to a weight, by message and field number (onnx.proto).
_WAYS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {},
}
_LITTLE_ENDIAN_FIELDS = (4, 9, 10)  # float_data, raw_data and double_data all have the layout of external data.


def _strip(stream: BinaryIO, where: range, message: str, depth: int = 0) -> bytes:
    """The message, with each large weight replaced by its offset. A protobuf parser would copy them all."""
    if depth > _MOST_NESTING:
        raise WireError("it is not a protobuf file")
    kept = bytearray()
    for field in fields_in(stream, where):
        is_large = len(field.body) > SMALL_BYTES
        if is_large and message == "tensor" and field.number in _LITTLE_ENDIAN_FIELDS:
            reference = TensorProto()
            refer(reference, _IN_PLACE, field.body.start, len(field.body))
            kept += reference.SerializeToString()
        elif is_large and (inner := _WAYS[message].get(field.number)):
            kept += delimited(field.number, _strip(stream, field.body, inner, depth + 1))
        else:
            stream.seek(field.start)
            kept += stream.read(field.body.stop - field.start)
    return bytes(kept)


def refer(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def append_weight(tensor: TensorProto, file: BinaryIO, location: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Write its bytes at the end of the weights file that the model calls `location`, and point it there."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.writelines(chunks)
    refer(tensor, location, offset, file.tell() - offset)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def tensors_in_node(node: NodeProto) -> Iterator[TensorProto]:
    yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
    for graph in subgraphs(node):
        yield from tensors_in(graph)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from tensors_in_node(node)


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.external_data)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def offset_of(tensor: TensorProto) -> int:
    return int(_entries(tensor).get("offset", 0))


def bytes_of(tensor: TensorProto) -> int:
    if length := _entries(tensor).get("length"):
        return int(length)
    if tensor.data_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        return int(tensor.ByteSize())
    return math.prod(tensor.dims) * int(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def rows_of(tensor: TensorProto, name: str, start: int, stop: int) -> TensorProto:
    """Part of an external tensor, along its first axis."""
    row_bytes, entries = bytes_of(tensor) // tensor.dims[0], _entries(tensor)
    part = TensorProto(name=name, data_type=tensor.data_type, dims=[stop - start, *tensor.dims[1:]])
    refer(part, entries["location"], offset_of(tensor) + start * row_bytes, (stop - start) * row_bytes)
    return part


class Skeleton:
    """`model` holds no large weights; `read` streams them."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        try:
            with self._open(_IN_PLACE) as stream:
                size = stream.seek(0, io.SEEK_END)
                self.model = ModelProto.FromString(_strip(stream, range(size), "model"))
            if not self.model.graph.output or not self.model.opset_import:
                raise WireError("it holds no graph" if size else "it is empty")
        except (WireError, DecodeError) as error:
            with self._open(_IN_PLACE) as stream:
                start = stream.read(64)
            usual = f"{error}; download or export it again"
            why = next((advice for magic, advice in _LOOKALIKES.items() if start.startswith(magic)), usual)
            raise PipelineError(f"{file.label} is not an ONNX model: {why}") from error
        for tensor in filter(is_external, tensors_in(self.model.graph)):
            tensor.data_location = TensorProto.EXTERNAL  # A later field in the file may have said otherwise.

    def tensors(self) -> Iterator[TensorProto]:
        return tensors_in(self.model.graph)

    def _path(self, location: str) -> Path:
        if self._file.weights_folder is None:
            raise PipelineError(f"{self._file.label} keeps its weights in {location}, so give the model as a file")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise PipelineError(f"{self._file.label} names the weights file {location}, which is outside its folder")
        return self._file.weights_folder / location

    def _open(self, location: str) -> BinaryIO:
        if location != _IN_PLACE:
            return self._path(location).open("rb")
        return self._file.path.open("rb") if self._file.path else io.BytesIO(self._file.data or b"")

    def weight_files(self) -> dict[str, int]:
        """The other files that it needs, each with its least size."""
        ends: dict[str, int] = {}
        for tensor in filter(is_external, tensors_in(self.model.graph)):
            entries = _entries(tensor)
            if entries["location"] != _IN_PLACE:
                path = str(self._path(entries["location"]))
                ends[path] = max(ends.get(path, 0), offset_of(tensor) + bytes_of(tensor))
        return ends

    def read(self, tensor: TensorProto) -> Iterator[bytes]:
        entries, length = _entries(tensor), bytes_of(tensor)
        with self._open(entries["location"]) as stream:
            stream.seek(offset_of(tensor))
            for start in range(0, length, MiB):
                yield stream.read(min(MiB, length - start))

    def digest(self, tensor: TensorProto) -> str:
        digest = hashlib.sha256()
        for chunk in self.read(tensor):
            digest.update(chunk)
        return digest.hexdigest()

    def inline_small_constants(self) -> None:
        for tensor in filter(is_external, tensors_in(self.model.graph)):
            if bytes_of(tensor) <= SMALL_BYTES:
                tensor.raw_data = b"".join(self.read(tensor))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
