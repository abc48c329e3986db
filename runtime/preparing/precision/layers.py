"""Which nodes of an ONNX graph are quantised."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto

from tightrope.runtime.onnx.flow import reads_of

PRODUCTS = ("MatMul", "Gemm")
SAME_SCALE = ("MaxPool", "AveragePool", "Resize")  # The quantiser gives their outputs their inputs' range.
# Between quantised convolutions these stay in 8 bits too, or every layer would convert its input and its output.
GLUE = ("Add", "Mul", "Relu", "Clip", "Sigmoid", "Concat", "GlobalAveragePool", *SAME_SCALE)
_PRODUCTS_PER_CONVOLUTION = 8  # A transformer with more has convolutions only to cut its input into patches.
_QUANTISED = ("QLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger", "DynamicQuantize", "MatMulNBits")


def is_quantised(graph: GraphProto) -> bool:
    return any(node.op_type.startswith(_QUANTISED) for node in graph.node)


def is_convolutional(graph: GraphProto) -> bool:
    convolutions = sum(node.op_type == "Conv" for node in graph.node)
    return convolutions * _PRODUCTS_PER_CONVOLUTION > sum(node.op_type in PRODUCTS for node in graph.node)


def before_a_layer(nodes: Sequence[NodeProto], known: Iterable[str] = ()) -> set[str]:
    """The tensors that lead to a layer with weights, or to one of `known`."""
    found = set(known)
    for node in reversed(nodes):
        if node.op_type in ("Conv", "ConvTranspose", *PRODUCTS) or not found.isdisjoint(node.output):
            found.update(reads_of(node))
    return found


def operands(node: NodeProto) -> Sequence[str]:
    """Its inputs, without weights and settings."""
    return node.input[:1] if node.op_type in ("Conv", "Clip", "Resize") else list(node.input)


def calibrated(graph: GraphProto, given_in_8_bits: Iterable[str], inner: Collection[str]) -> list[NodeProto]:
    """The nodes to give fixed ranges.

    Only makers of `inner` tensors qualify: a last layer stays as it is, since 256 levels are too few for results.
    """
    kernels = {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT}
    in_8_bits, chosen = set(given_in_8_bits), []
    for node in graph.node:
        is_layer = node.op_type == "Conv" and kernels.issuperset(filter(None, node.input[1:]))
        is_glue = node.op_type in GLUE and in_8_bits.issuperset(operands(node))
        if (is_layer or is_glue) and not node.domain and node.output[0] in inner:
            chosen.append(node)
            in_8_bits.add(node.output[0])
    return chosen
