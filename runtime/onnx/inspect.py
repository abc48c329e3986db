"""An ONNX model's signature."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from tightrope.runtime.onnx.skeleton import Skeleton, bytes_of, tensors_in
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.facts import Inspection, ModelFile
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import TensorType


def declared_type(value: ValueInfoProto) -> TensorType:
    """What cannot pass between nodes keeps ONNX's name for it as its dtype, for `check` to refuse."""
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        return TensorType(kind.removesuffix("_type") if kind else None)
    tensor = value.type.tensor_type
    dtype = FROM_ONNX.get(tensor.elem_type) or TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return TensorType(dtype if tensor.elem_type else None, shape if tensor.HasField("shape") else None)


def inferred_types(model: ModelProto) -> dict[str, TensorType]:
    """As far as ONNX can tell."""
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {value.name: declared_type(value) for value in (*graph.input, *graph.value_info, *graph.output)}


def inspect_onnx(file: ModelFile) -> Inspection:
    skeleton = Skeleton(file)
    graph = skeleton.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    signature = Signature(
        inputs={value.name: declared_type(value) for value in graph.input if value.name not in weights},
        outputs={value.name: declared_type(value) for value in graph.output},
        weight_bytes=sum(map(bytes_of, tensors_in(graph))),
        metadata={entry.key: entry.value for entry in skeleton.model.metadata_props},
    )
    return Inspection(signature, skeleton.weight_files())


def type_of_output(output: Any) -> TypeProto:
    """As an onnxruntime session describes it. That spells an unknown rank like a scalar, so neither is declared."""
    element = TensorProto.DataType.Value(output.type.removeprefix("tensor(").removesuffix(")").upper())
    return helper.make_tensor_type_proto(element, output.shape or None)
