"""A model's skeleton is its graph with the large weights left where they lie, and referred to as external data."""

from __future__ import annotations

import hashlib
import io
import math
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from tightrope.runtime.onnx import ort_format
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
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}

# The fields that can lead to a large weight, by message and field number (onnx.proto).
_FIELDS_TO_FOLLOW = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_LITTLE_ENDIAN_FIELDS = (4, 9, 10)  # float_data, raw_data and double_data all have the layout of external data.


def _without_weights(stream: BinaryIO, where: range, message: str, depth: int = 0) -> bytes:
    """Give the message with each large weight replaced by its offset. A protobuf parser would copy them all."""
    if depth > _MOST_NESTING:
        raise WireError("it is not a protobuf file")
    if message == "tensor":
        return _without_data(stream, where)
    kept = bytearray()
    for field in fields_in(stream, where):
        inner = _FIELDS_TO_FOLLOW[message].get(field.number)
        if inner and len(field.body) > SMALL_BYTES:
            kept += delimited(field.number, _without_weights(stream, field.body, inner, depth + 1))
        else:
            kept += _read(stream, field.start, field.body.stop)
    return bytes(kept)


def _without_data(stream: BinaryIO, where: range) -> bytes:
    """Give a tensor that refers to its data, if that is one long run of bytes. A writer may also give it in parts."""
    data = None
    for field in fields_in(stream, where):
        if field.number in _LITTLE_ENDIAN_FIELDS:
            if data or len(field.body) <= SMALL_BYTES:
                return _read(stream, where.start, where.stop)
            data = field
    if data is None:
        return _read(stream, where.start, where.stop)
    tensor = TensorProto.FromString(_read(stream, where.start, data.start) + _read(stream, data.body.stop, where.stop))
    if not is_external(tensor):
        refer(tensor, _IN_PLACE, data.body.start, len(data.body))
    return tensor.SerializeToString()


def _read(stream: BinaryIO, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)


def refer(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor external, with its bytes at that place."""
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def append_weight(tensor: TensorProto, file: BinaryIO, location: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a tensor's bytes at the end of the weights file that the model calls `location`, and point it there."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.writelines(chunks)
    refer(tensor, location, offset, file.tell() - offset)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Give the graphs directly inside a node, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Give every node of a model, with those of its subgraphs and functions."""
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        yield node
        for graph in subgraphs(node):
            pending.extend(graph.node)


def _tensors_in_sparse(sparse_tensors: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    for sparse in sparse_tensors:
        yield sparse.values
        yield sparse.indices


def _tensors_in_attribute(attribute: AttributeProto) -> Iterator[TensorProto]:
    if attribute.HasField("t"):
        yield attribute.t
    if attribute.HasField("sparse_tensor"):
        yield from _tensors_in_sparse([attribute.sparse_tensor])
    yield from attribute.tensors
    yield from _tensors_in_sparse(attribute.sparse_tensors)


def tensors_in_node(node: NodeProto) -> Iterator[TensorProto]:
    """Give every tensor that is stored in a node's attributes and subgraphs."""
    for attribute in node.attribute:
        yield from _tensors_in_attribute(attribute)
    for graph in subgraphs(node):
        yield from tensors_in(graph)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    """Give every tensor that is stored in a graph, at any depth."""
    yield from graph.initializer
    for node in graph.node:
        yield from tensors_in_node(node)
    yield from _tensors_in_sparse(graph.sparse_initializer)


def tensors_in_model(model: ModelProto) -> Iterator[TensorProto]:
    """Give every tensor that is stored in a model's graph and functions."""
    yield from tensors_in(model.graph)
    for function in model.functions:
        for attribute in function.attribute_proto:
            yield from _tensors_in_attribute(attribute)
        for node in function.node:
            yield from tensors_in_node(node)


def _tensors_that_must_be_inline(model: ModelProto) -> Iterator[TensorProto]:
    """Engines look for external data only in dense initializers and Constant nodes."""
    yield from _tensors_in_sparse(model.graph.sparse_initializer)
    for function in model.functions:
        for attribute in function.attribute_proto:
            yield from _tensors_in_attribute(attribute)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if node.op_type != "Constant" or not attribute.HasField("t"):
                yield from _tensors_in_attribute(attribute)
        for graph in subgraphs(node):
            yield from _tensors_in_sparse(graph.sparse_initializer)


def is_external(tensor: TensorProto) -> bool:
    """Say whether a tensor's bytes are outside the graph. One that was loaded and saved may keep a stale location."""
    return tensor.data_location == TensorProto.EXTERNAL


def _external_data(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def offset_of(tensor: TensorProto) -> int:
    """Give the place in its file where an external tensor starts."""
    return int(_external_data(tensor).get("offset", 0))


def element_bits(data_type: int) -> int:
    """Give the size of one element of an ONNX type. Some types pack several elements into a byte."""
    packed = _PACKED_BITS.get(TensorProto.DataType.Name(data_type))
    return packed or 8 * int(onnx.helper.tensor_dtype_to_np_dtype(data_type).itemsize)


def bytes_of(tensor: TensorProto) -> int:
    """Give the size of a tensor's data, wherever that is."""
    if is_external(tensor) and (length := int(_external_data(tensor).get("length", 0))):
        return length
    if tensor.data_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        return int(tensor.ByteSize())
    return (math.prod(tensor.dims) * element_bits(tensor.data_type) + 7) // 8


def dense_bytes_of(sparse: SparseTensorProto) -> int:
    """Give the size of a sparse tensor once an engine has filled in its zeros."""
    return bytes_of(TensorProto(data_type=sparse.values.data_type, dims=sparse.dims))


def rows_of(tensor: TensorProto, name: str, start: int, stop: int) -> TensorProto:
    """Give a part of an external tensor, along its first axis."""
    row_bytes = bytes_of(tensor) // tensor.dims[0]
    part = TensorProto(name=name, data_type=tensor.data_type, dims=[stop - start, *tensor.dims[1:]])
    refer(part, _external_data(tensor)["location"], offset_of(tensor) + start * row_bytes, (stop - start) * row_bytes)
    return part


class Skeleton:
    """An ONNX or .ort file, opened without its large weights. `model` is the graph, and `read` streams a weight."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        with self._open(_IN_PLACE) as stream:
            start = stream.read(64)
            if ort_format.is_ort_format(start):
                self.model = self._parse_ort(stream)
            else:
                self.model = self._parse_onnx(stream, start)
        for tensor in self.tensors():
            if not is_external(tensor):
                tensor.ClearField("external_data")

    def _parse_onnx(self, stream: BinaryIO, start: bytes) -> ModelProto:
        size = stream.seek(0, io.SEEK_END)
        try:
            model = ModelProto.FromString(_without_weights(stream, range(size), "model"))
            if not model.graph.output or not model.opset_import:
                raise WireError("it holds no graph" if size else "it is empty")
        except (WireError, DecodeError) as error:
            usual = f"{error}; download or export it again"
            why = next((advice for magic, advice in _LOOKALIKES.items() if start.startswith(magic)), usual)
            raise PipelineError(f"{self._file.label} is not an ONNX model: {why}") from error
        return model

    def _parse_ort(self, stream: BinaryIO) -> ModelProto:
        def place(tensor: TensorProto, offset: int, length: int) -> None:
            if length > SMALL_BYTES:
                refer(tensor, _IN_PLACE, offset, length)
            else:
                tensor.raw_data = _read(stream, offset, offset + length)

        try:
            return ort_format.read_model(stream, place)
        except ValueError as error:
            raise PipelineError(
                f"{self._file.label} is in onnxruntime's .ort format, but {error}; "
                "give the .onnx file that it was converted from"
            ) from error

    def _path(self, location: str) -> Path:
        label = self._file.label
        if self._file.weights_folder is None:
            raise PipelineError(f"{label} keeps its weights in {location}, so give the model as a file")
        inside = Path(posixpath.normpath(location))
        if inside.is_absolute() or ".." in inside.parts:
            raise PipelineError(f"{label} names the weights file {location}, which is outside its folder")
        return self._file.weights_folder / inside

    def _open(self, location: str) -> BinaryIO:
        if location != _IN_PLACE:
            return self._path(location).open("rb")
        return self._file.path.open("rb") if self._file.path else io.BytesIO(self._file.data or b"")

    def tensors(self) -> Iterator[TensorProto]:
        """Give every tensor that is stored in the model."""
        return tensors_in_model(self.model)

    def weight_files(self) -> dict[str, int]:
        """Give the other files that the model needs, each with the least size that holds its tensors."""
        ends: dict[str, int] = {}
        for tensor in filter(is_external, self.tensors()):
            location = _external_data(tensor).get("location", "")
            if location != _IN_PLACE:
                path = str(self._path(location))
                ends[path] = max(ends.get(path, 0), offset_of(tensor) + bytes_of(tensor))
        return ends

    def read(self, tensor: TensorProto) -> Iterator[bytes]:
        """Give an external tensor's bytes, a little at a time."""
        length = bytes_of(tensor)
        with self._open(_external_data(tensor)["location"]) as stream:
            stream.seek(offset_of(tensor))
            for start in range(0, length, MiB):
                yield stream.read(min(MiB, length - start))

    def digest(self, tensor: TensorProto) -> str:
        """Give the SHA-256 of an external tensor's bytes."""
        digest = hashlib.sha256()
        for chunk in self.read(tensor):
            digest.update(chunk)
        return digest.hexdigest()

    def inline_constants(self) -> None:
        """Read into the graph the small tensors, and those for which engines take no external data."""
        small = [tensor for tensor in self.tensors() if bytes_of(tensor) <= SMALL_BYTES]
        for tensor in filter(is_external, (*small, *_tensors_that_must_be_inline(self.model))):
            tensor.raw_data = b"".join(self.read(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
