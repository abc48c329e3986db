"""Makes an int8 copy of a part of a generative model, one weight at a time. It runs in a child process.

It writes onnxruntime's fused products directly. That needs no session and little memory, and gives a choice of scales.
"""

from __future__ import annotations

from collections import Counter
from typing import BinaryIO

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tightrope.runtime import cache
from tightrope.runtime.graph.steps import SEGMENT_BYTES
from tightrope.runtime.onnx.flow import attributes_of, reads_of, set_nodes
from tightrope.runtime.onnx.skeleton import Skeleton, append_weight, is_external, tensors_in_model
from tightrope.runtime.onnx.splitting import split_large_layers
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.values import Array

_WEIGHTS_FILE = "model.onnx_data"
_DOMAIN = "com.microsoft"
_INT8_ARITHMETIC = 4  # MatMulNBits calls this an accuracy level.
_UNSIGNED_ZERO = 128


def write_copy(file: ModelFile, key: str, block: int | None, bits: int) -> None:
    """Build the cache entry `key`. Each `block` of a column's weights has a scale; with None, the whole column has one.

    `bits` is for whole columns, whose sums can overflow on some processors.
    """
    skeleton = Skeleton(file)
    skeleton.inline_constants()
    model = skeleton.model
    split_large_layers(model, SEGMENT_BYTES)
    with cache.building("int8", key, f"{file.label} in int8") as draft:
        if not draft:
            return
        with (draft / _WEIGHTS_FILE).open("wb") as weights:
            added = _Rewriter(skeleton, weights, block, bits).rewrite()
            if not added:
                raise PipelineError("it has no layer that can be quantised")
            for tensor in filter(is_external, tensors_in_model(model)):
                append_weight(tensor, weights, _WEIGHTS_FILE, skeleton.read(tensor))
        model.graph.initializer.extend(added)
        if all(opset.domain != _DOMAIN for opset in model.opset_import):
            model.opset_import.add(domain=_DOMAIN, version=1)
        (draft / "model.onnx").write_bytes(model.SerializeToString())


class _Rewriter:
    def __init__(self, skeleton: Skeleton, weights_file: BinaryIO, block: int | None, bits: int) -> None:
        self._skeleton = skeleton
        self._weights_file = weights_file
        self._block = block
        self._bits = bits
        graph = self._graph = skeleton.model.graph
        self._floats = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
        self._untransposed = {
            node.output[0]: node.input[0]
            for node in graph.node
            if node.op_type == "Transpose" and attributes_of(node).get("perm", [1, 0]) == [1, 0]
        }
        self._added: list[TensorProto] = []

    def rewrite(self) -> list[TensorProto]:
        """Replace each product with a weight, and drop what is then unread. Give the new weights."""
        graph = self._graph
        outputs = [value.name for value in graph.output]
        readers = Counter([*outputs, *(name for node in graph.node for name in reads_of(node))])
        nodes: list[NodeProto] = []
        for node in graph.node:
            if not (nodes and readers[nodes[-1].output[0]] == 1 and self._takes_as_bias(nodes[-1], node)):
                nodes.append(self._quantised(node) or node)
        read = {*outputs, *(name for node in nodes for name in reads_of(node))}
        set_nodes(graph, (node for node in nodes if not read.isdisjoint(node.output)))
        read = {*outputs, *(name for node in graph.node for name in reads_of(node))}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]
        return self._added

    def _quantised(self, node: NodeProto) -> NodeProto | None:
        if (node.domain, node.op_type) != ("", "MatMul"):
            return None
        left, right = node.input
        weight = self._floats.get(self._untransposed.get(right, right))
        if weight is None or len(weight.dims) != 2 or not is_external(weight):
            return None
        matrix = np.frombuffer(b"".join(self._skeleton.read(weight)), "<f4").reshape(weight.dims)
        columns = matrix if right in self._untransposed else matrix.T
        outputs, inputs = columns.shape
        if self._block is None:
            steps, scales = _rounded(columns, self._bits)
            weights = self._weight(steps.astype(np.int8).T), self._weight(scales)
            return helper.make_node("DynamicQuantizeMatMul", [left, *weights], node.output, domain=_DOMAIN)
        if inputs % self._block:
            return None
        steps, scales = _rounded(columns.reshape(outputs, -1, self._block), 8)
        steps += _UNSIGNED_ZERO
        weights = self._weight(steps.astype(np.uint8)), self._weight(scales)
        sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": self._block, "accuracy_level": _INT8_ARITHMETIC}
        return helper.make_node("MatMulNBits", [left, *weights], node.output, None, None, _DOMAIN, None, **sizes)

    def _takes_as_bias(self, product: NodeProto, following: NodeProto) -> bool:
        """Fold an Add into the product before it, if it adds one number to each column."""
        if product.op_type != "DynamicQuantizeMatMul" or len(product.input) > 3 or following.op_type != "Add":
            return False
        others = [name for name in following.input if name != product.output[0]]
        if len(others) != 1 or others[0] not in self._floats or self._floats[others[0]].dims != self._added[-1].dims:
            return False
        product.input.extend(["", others[0]])
        product.output[0] = following.output[0]
        return True

    def _weight(self, values: Array) -> str:
        name = f"tightrope/int8/{len(self._added)}"
        tensor = TensorProto(name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))
        append_weight(tensor, self._weights_file, _WEIGHTS_FILE, [np.ascontiguousarray(values).data])
        self._added.append(tensor)
        return name


def _rounded(groups: Array, bits: int) -> tuple[Array, Array]:
    """Give the values as whole steps, and the size of a step for each group along the last axis."""
    largest = np.maximum(groups.max(axis=-1), -groups.min(axis=-1))
    scales = np.where(largest > 0, largest / (2 ** (bits - 1) - 1), 1).astype(np.float32)
    steps = groups / scales[..., None]
    return np.rint(steps, out=steps), scales
