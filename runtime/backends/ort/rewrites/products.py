"""Wide matrix products, as 1x1 convolutions in the blocked layout.

With AVX-512 those kernels are faster, and they use their weights as they lie in the file. A product's are packed again
whenever its session opens, which takes as long as a run. Narrow products lose more by reordering than they gain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tightrope.runtime.backends.ort.rewrites.blocked import (
    BLOCK,
    blocked_node,
    has_full_blocks,
    import_domain,
    read_weight,
    set_useful_nodes,
)
from tightrope.runtime.onnx.flow import reads_of
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.runtime.onnx.skeleton import bytes_of, is_external, offset_of
from tightrope.schemas.units import MiB

_LEAST_BYTES = 2 * MiB
_ELEMENTWISE = ("Gelu", "Relu")


def _is_wide(weight: TensorProto) -> bool:
    is_matrix = weight.data_type == TensorProto.FLOAT and len(weight.dims) == 2 and is_external(weight)
    return is_matrix and bytes_of(weight) >= _LEAST_BYTES and not any(side % BLOCK for side in weight.dims)


def wide_inputs(model: ModelProto) -> tuple[str, ...]:
    """Give the tensors [batch, tokens, width] that wide products read.

    Call it before optimising, while shapes can still be inferred.
    The number of tokens must be fixed, since a convolution refuses none and a product does not.
    """
    wide = {weight.name for weight in model.graph.initializer if _is_wide(weight)}
    names = {node.input[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in wide}
    if not names or not has_full_blocks():
        return ()
    shapes = {name: kind.shape or () for name, kind in inferred_types(model).items() if name in names}
    return tuple(name for name, shape in shapes.items() if len(shape) == 3 and shape[1])


def convolve_products(model: ModelProto, inputs: Collection[str], weights_file: Path) -> bool:
    """Edit an optimised model, laying its weights out anew in their file. Say whether anything changed."""
    return _ProductRewriter(model, inputs, weights_file).rewrite()


class _ProductRewriter:
    """Each rule says whether it has replaced the node.

    Every blocked result is also given its plain form, which is removed again if nothing reads it.
    """

    def __init__(self, model: ModelProto, inputs: Collection[str], weights_file: Path) -> None:
        self._model = model
        self._inputs = inputs
        self._weights_file = weights_file
        graph = model.graph
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._readers = Counter(name for node in graph.node for name in reads_of(node))
        self._readers.update(value.name for value in graph.output)
        self._nodes: list[NodeProto] = []
        self._blocked: dict[str, str] = {}  # By the plain tensor.
        self._widths: dict[str, int] = {}  # Of the plain tensors that are made blocked.
        self._unbiased: dict[str, NodeProto] = {}  # Convolutions, by their plain result.

    def rewrite(self) -> bool:
        for node in self._model.graph.node:
            if not (self._product(node) or self._bias(node) or self._activation(node)):
                self._nodes.append(node)
        if self._widths:
            import_domain(self._model)
            set_useful_nodes(self._model.graph, self._nodes)
        return bool(self._widths)

    def _product(self, node: NodeProto) -> bool:
        if (node.domain, node.op_type) != ("", "MatMul") or node.input[0] not in self._inputs:
            return False
        source, weight = node.input[0], self._weights.get(node.input[1])
        if weight is None or not _is_wide(weight) or self._readers[weight.name] > 1:
            return False
        depth, width = weight.dims
        if source not in self._blocked:
            # Tokens become rows of an image one pixel wide, since threads divide a convolution by rows.
            self._reshape(source, f"{source}/image", 0, 0, 1, depth)
            self._blocked[source] = f"{source}/entered"
            self._nodes.append(blocked_node("ReorderInput", [f"{source}/image"], f"{source}/entered", channels_last=1))
        self._lay_out(weight)
        result = node.output[0]
        self._unbiased[result] = blocked_node("Conv", [self._blocked[source], weight.name], f"{result}/blocked")
        self._nodes.append(self._unbiased[result])
        self._add_plain_form(result, f"{result}/blocked", width)
        return True

    def _bias(self, node: NodeProto) -> bool:
        if node.op_type not in ("Add", "BiasGelu"):
            return False
        source, name = sorted(node.input, key=self._weights.__contains__)
        convolution, bias = self._unbiased.get(source), self._weights.get(name)
        if convolution is None or bias is None:
            return False
        if self._readers[source] > 1 or list(bias.dims) != [self._widths[source]]:
            return False
        convolution.input.append(bias.name)
        if node.op_type == "BiasGelu":
            return self._activation(helper.make_node("Gelu", [source], node.output, domain=node.domain))
        self._add_plain_form(node.output[0], convolution.output[0], self._widths[source])
        return True

    def _activation(self, node: NodeProto) -> bool:
        if node.op_type not in _ELEMENTWISE or node.input[0] not in self._widths:
            return False
        source, result = node.input[0], node.output[0]
        node.input[0], node.output[0] = self._blocked[source], f"{result}/blocked"
        self._nodes.append(node)
        self._add_plain_form(result, node.output[0], self._widths[source])
        return True

    def _add_plain_form(self, name: str, blocked: str, width: int) -> None:
        self._blocked[name], self._widths[name] = blocked, width
        self._nodes.append(blocked_node("ReorderOutput", [blocked], f"{name}/image", channels=width, channels_last=1))
        self._reshape(f"{name}/image", name, 0, 0, width)

    def _reshape(self, source: str, result: str, *shape: int) -> None:
        self._model.graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), f"{result}/shape"))
        self._nodes.append(helper.make_node("Reshape", [source, f"{result}/shape"], [result]))

    def _lay_out(self, weight: TensorProto) -> None:
        """Rewrite a weight [depth, width] as [width / 16, depth, 16], in the same bytes."""
        depth, width = weight.dims
        matrix = read_weight(weight, self._weights_file)
        with self._weights_file.open("r+b") as file:
            file.seek(offset_of(weight))
            file.writelines(columns.tobytes() for columns in matrix.reshape(depth, -1, BLOCK).transpose(1, 0, 2))
        weight.dims[:] = width, depth, 1, 1
