"""Reads onnxruntime's .ort files as ONNX, so that they are cut and mapped like any other model.

The format is a FlatBuffer with the same graph in it (ort.fbs in onnxruntime's source), and onnxruntime ships the
classes that read it. The file is mapped and the weights are never touched, so reading takes no memory for them.
"""

from __future__ import annotations

import importlib
import io
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

PlaceData = Callable[[TensorProto, int, int], None]  # Is given a tensor, and the offset and length of its bytes.

_TENSOR, _SEQUENCE, _MAP = 1, 2, 3  # TypeInfoValue.
_FIXED_AXIS, _NAMED_AXIS = 1, 2  # DimensionValueType.


def is_ort_format(start: bytes) -> bool:
    """Say whether a file that starts with these bytes is an .ort file."""
    return start[4:8] == b"ORTM"


def read_model(stream: BinaryIO, place_data: PlaceData) -> ModelProto:
    """Give the model in an .ort file. A ValueError's text is a clause that says what is wrong with the file."""
    buffer: Any
    if isinstance(stream, io.BytesIO):
        buffer = stream.getvalue()
    else:
        buffer = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return _Reader(buffer, place_data).model()
    except (struct.error, ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError("it is damaged or cut off") from error


def _reader_class(name: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    importlib.import_module("onnxruntime.tools.ort_format_model")  # It puts the generated classes on the path.
    return getattr(importlib.import_module(f"ort_flatbuffers_py.fbs.{name}"), name)


def _vector(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def _text(value: bytes | None) -> str:
    return (value or b"").decode()


class _Reader:
    def __init__(self, buffer: Any, place_data: PlaceData) -> None:
        self._buffer = buffer
        self._address = np.frombuffer(buffer, np.uint8).ctypes.data
        self._place_data = place_data

    def model(self) -> ModelProto:
        stored = _reader_class("InferenceSession").GetRootAs(self._buffer, 0).Model()
        model = ModelProto(ir_version=stored.IrVersion())
        for opset in _vector(stored, "OpsetImport"):
            model.opset_import.add(domain=_text(opset.Domain()), version=opset.Version())
        for entry in _vector(stored, "MetadataProps"):
            model.metadata_props.add(key=_text(entry.Key()), value=_text(entry.Value()))
        self._read_graph(stored.Graph(), model.graph)
        return model

    def _read_graph(self, stored: Any, graph: GraphProto) -> None:
        graph.name = "graph"
        types = {value.Name(): value.Type() for value in _vector(stored, "NodeArgs")}
        for field, values in (("Inputs", graph.input), ("Outputs", graph.output)):
            for name in _vector(stored, field):
                _read_type(types.get(name), values.add(name=_text(name)).type)
        for tensor in _vector(stored, "Initializers"):
            self._read_tensor(tensor, graph.initializer.add())
        for stored_sparse in _vector(stored, "SparseInitializers"):
            sparse = graph.sparse_initializer.add(dims=_vector(stored_sparse, "Dims"))
            self._read_tensor(stored_sparse.Values(), sparse.values)
            self._read_tensor(stored_sparse.Indices(), sparse.indices)
        for node in _vector(stored, "Nodes"):
            self._read_node(node, graph.node.add())

    def _read_node(self, stored: Any, node: NodeProto) -> None:
        node.op_type, node.domain = _text(stored.OpType()), _text(stored.Domain())
        node.input.extend(map(_text, _vector(stored, "Inputs")))
        node.output.extend(map(_text, _vector(stored, "Outputs")))
        for attribute in _vector(stored, "Attributes"):
            self._read_attribute(attribute, node.attribute.add(name=_text(attribute.Name()), type=attribute.Type()))

    def _read_attribute(self, stored: Any, attribute: AttributeProto) -> None:
        match attribute.type:
            case AttributeProto.FLOAT:
                attribute.f = stored.F()
            case AttributeProto.INT:
                attribute.i = stored.I()
            case AttributeProto.STRING:
                attribute.s = stored.S() or b""
            case AttributeProto.TENSOR:
                self._read_tensor(stored.T(), attribute.t)
            case AttributeProto.GRAPH:
                self._read_graph(stored.G(), attribute.g)
        attribute.floats.extend(_vector(stored, "Floats"))
        attribute.ints.extend(_vector(stored, "Ints"))
        attribute.strings.extend(_vector(stored, "Strings"))
        for tensor in _vector(stored, "Tensors"):
            self._read_tensor(tensor, attribute.tensors.add())

    def _read_tensor(self, stored: Any, tensor: TensorProto) -> None:
        tensor.name, tensor.data_type = _text(stored.Name()), stored.DataType()
        tensor.dims.extend(_vector(stored, "Dims"))
        tensor.string_data.extend(_vector(stored, "StringData"))
        if stored.RawDataLength():
            data = stored.RawDataAsNumpy()
            self._place_data(tensor, data.ctypes.data - self._address, data.nbytes)


def _read_type(stored: Any, kind: TypeProto) -> None:
    """Read a tensor's type whole. Of any other type only the kind is read, since such a model is refused."""
    if stored is None:
        return
    if stored.ValueType() == _SEQUENCE:
        kind.sequence_type.SetInParent()
    elif stored.ValueType() == _MAP:
        kind.map_type.SetInParent()
    elif stored.ValueType() == _TENSOR:
        tensor = _reader_class("TensorTypeAndShape")()
        tensor.Init(stored.Value().Bytes, stored.Value().Pos)
        kind.tensor_type.elem_type = tensor.ElemType()
        if tensor.Shape() is None:
            return
        kind.tensor_type.shape.SetInParent()
        for stored_axis in _vector(tensor.Shape(), "Dim"):
            axis, size = kind.tensor_type.shape.dim.add(), stored_axis.Value()
            if size and size.DimType() == _FIXED_AXIS:
                axis.dim_value = size.DimValue()
            elif size and size.DimType() == _NAMED_AXIS:
                axis.dim_param = _text(size.DimParam())
