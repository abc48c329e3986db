"""An ONNX model's signature, and the types of its tensors."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from tightrope.runtime.onnx.flow import filled_constants, weight_names
from tightrope.runtime.onnx.skeleton import Skeleton, all_nodes, bytes_of, dense_bytes_of
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.facts import Inspection, ModelFile
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import TensorType


def declared_type(value: ValueInfoProto) -> TensorType:
    """Give a value's type. One that cannot pass between nodes has ONNX's name as its dtype, for checking to refuse."""
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        return TensorType(kind.removesuffix("_type") if kind else None)
    tensor = value.type.tensor_type
    dtype = FROM_ONNX.get(tensor.elem_type) or TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return TensorType(dtype if tensor.elem_type else None, shape if tensor.HasField("shape") else None)


def inferred_types(model: ModelProto) -> dict[str, TensorType]:
    """Give the type of each tensor in the graph, as far as ONNX's shape inference can tell."""
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {value.name: declared_type(value) for value in (*graph.input, *graph.value_info, *graph.output)}


def inspect_onnx(file: ModelFile) -> Inspection:
    """Read a model's signature and the names of its weight files, without reading its weights."""
    skeleton = Skeleton(file)
    graph = skeleton.model.graph
    weights = weight_names(graph)
    stored_bytes = sum(map(bytes_of, skeleton.tensors())) + sum(map(dense_bytes_of, graph.sparse_initializer))
    signature = Signature(
        inputs={value.name: declared_type(value) for value in graph.input if value.name not in weights},
        outputs={value.name: declared_type(value) for value in graph.output},
        weight_bytes=stored_bytes + sum(filled_constants(graph).values()),
        metadata={entry.key: entry.value for entry in skeleton.model.metadata_props},
        is_dynamically_quantised=any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(skeleton.model)),
    )
    return Inspection(signature, skeleton.weight_files())


def type_of_output(output: Any) -> TypeProto:
    """Give the type of an output that an onnxruntime session describes.

    A session spells an unknown rank like a scalar, so neither is given a shape.
    """
    element = TensorProto.DataType.Value(output.type.removeprefix("tensor(").removesuffix(")").upper())
    return helper.make_tensor_type_proto(element, output.shape or None)
