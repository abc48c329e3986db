"""Asks onnxruntime for the shape of every tensor in a graph, without loading a weight or running anything.

Weights become inputs, and every tensor an output. With the sizes of the real inputs known, onnxruntime's constant
folding then works out the graph's own arithmetic on shapes, which ONNX's inference leaves unknown.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tightrope.runtime.backends.ort.engine import cpu_session, session_options
from tightrope.runtime.backends.ort.options import CUSTOM_OPS
from tightrope.runtime.backends.steps import Known
from tightrope.runtime.onnx.skeleton import is_external, subgraphs
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import KiB

_MOST_FOLDED_BYTES = 16 * KiB
_MOST_KEPT_NUMBERS = 16
_INITIALIZERS_NEED_NO_INPUTS = 4  # The first IR version in which that is so.
_TO_FOLD = "tightrope/to fold"
_KERNEL_OPS = ("Conv", "Pool")


def infer_tensors(model: ModelProto, inputs: Sequence[Known], options: Mapping[str, Any]) -> dict[str, Known] | None:
    """Give what is known of each input and each node's output, or None if the graph refuses inputs of these shapes."""
    weights = {weight.name for weight in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in weights]
    known = dict(zip(names, inputs, strict=True))
    entries = {
        "optimization.constant_folding_max_output_size_in_bytes": _MOST_FOLDED_BYTES,
        "session.disable_quant_qdq": 1,
        CUSTOM_OPS: options.get(CUSTOM_OPS, ()),
    }
    settings = session_options("basic", 1, entries)
    with tempfile.TemporaryDirectory() as folder:
        settings.optimized_model_filepath = str(Path(folder) / "folded.onnx")
        try:
            cpu_session(_exposed(model, known).SerializeToString(), settings)
        except Exception:  # onnxruntime's errors have no common base.
            return None
        folded = onnx.load(settings.optimized_model_filepath).graph
    known |= {value.name: _type_of(value) for value in folded.output}
    for constant in folded.initializer:
        if constant.name in known and constant.data_type in FROM_ONNX:
            is_small = np.prod(constant.dims) <= _MOST_KEPT_NUMBERS
            kind = TensorType(FROM_ONNX[constant.data_type], tuple(constant.dims))
            known[constant.name] = numpy_helper.to_array(constant) if is_small else kind
    return None if _is_too_short(model.graph, known) or _has_other_channels(model.graph, known) else known


def settled_tensors(model: ModelProto, options: Mapping[str, Any]) -> frozenset[str]:
    """Name the tensors for whose every axis a session of this graph has a size or a name, before it is given inputs.

    onnxruntime can tell that two such tensors are of one size, so only they are ever overwritten in place.
    """
    exposed = _exposed(model, {})
    weights = {weight.name for weight in model.graph.initializer}
    exposed.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    for output in exposed.graph.output:
        output.CopyFrom(declared.get(output.name, ValueInfoProto(name=output.name)))
    settings = session_options("none", 1, {CUSTOM_OPS: options.get(CUSTOM_OPS, ())})
    try:
        outputs = cpu_session(exposed.SerializeToString(), settings).get_outputs()
    except Exception:  # onnxruntime's errors have no common base.
        return frozenset()
    return frozenset(output.name for output in outputs if output.shape and all(output.shape))


def _exposed(original: ModelProto, inputs: Mapping[str, Known]) -> ModelProto:
    model = ModelProto.FromString(original.SerializeToString())
    model.ir_version = max(model.ir_version, _INITIALIZERS_NEED_NO_INPUTS)
    graph = model.graph
    declared = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    for field in ("input", "output", "value_info"):
        graph.ClearField(field)
    for name, tensor in inputs.items():
        if isinstance(tensor, TensorType):
            graph.input.append(helper.make_tensor_value_info(name, declared[name], tensor.shape))
        else:
            graph.initializer.append(numpy_helper.from_array(tensor, name))
    _hide_nested_ifs(graph)
    weights: dict[str, ValueInfoProto] = {}
    _take_weights(graph, weights)
    graph.input.extend(weights.values())
    # onnxruntime saves the types that it has inferred only if it has also changed the graph.
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), _TO_FOLD))
    graph.node.append(helper.make_node("Shape", [_TO_FOLD], [f"{_TO_FOLD}/shape"]))
    graph.output.extend(ValueInfoProto(name=name) for node in graph.node for name in node.output if name)
    return model


def _hide_nested_ifs(graph: GraphProto) -> None:
    """Make the results of each If that holds another into inputs of unknown shape.

    With sizes known, onnxruntime would inline their branches, and 1.32 can crash when those are nested.
    """
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "If" or not _holds_an_if(node):
            continue
        results = list(zip(node.output, next(iter(subgraphs(node))).output, strict=True))
        kinds = {name: result.type.tensor_type.elem_type or TensorProto.FLOAT for name, result in results}
        del graph.node[index]
        for name, kind in kinds.items():
            graph.input.append(helper.make_tensor_value_info(f"{name}/unknown", kind, None))
            graph.node.insert(index, helper.make_node("Identity", [f"{name}/unknown"], [name]))


def _holds_an_if(node: NodeProto) -> bool:
    return any(inner.op_type == "If" or _holds_an_if(inner) for body in subgraphs(node) for inner in body.node)


def _take_weights(graph: GraphProto, taken: dict[str, ValueInfoProto]) -> None:
    """Remove the large weights of a graph and its subgraphs, and describe each in `taken`."""

    def take(name: str, weight: TensorProto) -> None:
        taken[name] = helper.make_tensor_value_info(name, weight.data_type, weight.dims)

    for index in reversed(range(len(graph.initializer))):
        if is_external(graph.initializer[index]):
            take(graph.initializer[index].name, graph.initializer[index])
            del graph.initializer[index]
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and is_external(node.attribute[0].t):
            take(node.output[0], node.attribute[0].t)
            del graph.node[index]
            continue
        for inner in subgraphs(node):
            _take_weights(inner, taken)


def _type_of(value: ValueInfoProto) -> TensorType:
    tensor = value.type.tensor_type
    # A type that never passes between nodes, such as bfloat16, is counted as one of two bytes.
    dtype = FROM_ONNX.get(tensor.elem_type, "float16") if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return TensorType(dtype)
    sizes = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in tensor.shape.dim
    ]
    return TensorType(dtype, tuple(sizes))


def _is_too_short(graph: GraphProto, known: Mapping[str, Known]) -> bool:
    """Inference lets a kernel be longer than its input, and then gives a size that is zero or negative."""
    for node in graph.node:
        if not node.op_type.endswith(_KERNEL_OPS) or node.input[0] not in known:
            continue
        given, made = known[node.input[0]].shape, known[node.output[0]].shape
        if given is not None and made is not None and all(given) and not all(made):
            return True
    return False


def _has_other_channels(graph: GraphProto, known: Mapping[str, Known]) -> bool:
    """Inference does not compare the channels of a convolution's input with those of its kernel."""
    kernels = {weight.name: weight.dims for weight in graph.initializer}
    for node in graph.node:
        if node.op_type != "Conv" or node.domain or node.input[0] not in known or node.input[1] not in kernels:
            continue
        groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
        given = known[node.input[0]].shape
        if given is not None and given[1] not in (None, groups * kernels[node.input[1]][1]):
            return True
    return False
