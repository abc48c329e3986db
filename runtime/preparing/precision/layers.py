"""Which nodes of an ONNX graph are quantised."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto

from tightrope.runtime.onnx.flow import reads_of

PRODUCTS = ("MatMul", "Gemm")
SAME_SCALE = ("MaxPool", "AveragePool", "Resize")  # The quantiser gives their outputs their inputs' range.
# Between quantised convolutions these stay in 8 bits too, or every layer would convert its input and its output.
BETWEEN_LAYERS = ("Add", "Mul", "Relu", "Clip", "Sigmoid", "Concat", "GlobalAveragePool", *SAME_SCALE)
_PRODUCTS_PER_CONVOLUTION = 8  # A transformer with more has convolutions only to cut its input into patches.
_QUANTISED = ("QLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger", "DynamicQuantize", "MatMulNBits")


def is_quantised(graph: GraphProto) -> bool:
    """Say whether any layer of the graph already works in integers."""
    return any(node.op_type.startswith(_QUANTISED) for node in graph.node)


def is_convolutional(graph: GraphProto) -> bool:
    """Say whether convolutions do much of the work. Those need calibration, and matrix products do not."""
    convolutions = sum(node.op_type == "Conv" for node in graph.node)
    return convolutions * _PRODUCTS_PER_CONVOLUTION > sum(node.op_type in PRODUCTS for node in graph.node)


def before_a_layer(nodes: Sequence[NodeProto], known: Iterable[str] = ()) -> set[str]:
    """Give the tensors that lead to a layer with weights, or to one of `known`."""
    found = set(known)
    for node in reversed(nodes):
        if node.op_type in ("Conv", "ConvTranspose", *PRODUCTS) or not found.isdisjoint(node.output):
            found.update(reads_of(node))
    return found


def operands(node: NodeProto) -> Sequence[str]:
    """Give a node's inputs, without its weights and settings."""
    return node.input[:1] if node.op_type in ("Conv", "Clip", "Resize") else list(node.input)


def calibrated(graph: GraphProto, given_in_8_bits: Iterable[str], inner: Collection[str]) -> list[NodeProto]:
    """Choose the nodes that get fixed ranges.

    Only makers of `inner` tensors qualify: a last layer stays as it is, since 256 levels are too few for results.
    """
    kernels = {weight.name for weight in graph.initializer if weight.data_type == TensorProto.FLOAT}
    in_8_bits, chosen = set(given_in_8_bits), []
    for node in graph.node:
        is_layer = node.op_type == "Conv" and kernels.issuperset(filter(None, node.input[1:]))
        is_between = node.op_type in BETWEEN_LAYERS and in_8_bits.issuperset(operands(node))
        if (is_layer or is_between) and not node.domain and node.output[0] in inner:
            chosen.append(node)
            in_8_bits.add(node.output[0])
    return chosen
