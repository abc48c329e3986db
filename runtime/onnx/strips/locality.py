"""Which operators are local along an axis, so that a strip of their output needs only a strip of their inputs.

Each rule follows the operator's definition in ONNX. An operator with no rule is taken to look at everything.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from onnx import NodeProto

from tightrope.runtime.onnx.flow import attributes_of
from tightrope.runtime.onnx.strips.tensors import Tensors, UnknownTensor


@dataclass(frozen=True, slots=True)
class Reach:
    """How an axis of a node's output depends on one of its inputs."""

    axis: int  # Of the input.
    scale: Fraction = Fraction(1)  # Entries of the output for each entry of the input.
    spread: int = 0  # How far the output looks past either end of the input, into padding.


Reaches = dict[int, Reach]  # By the position of each input that is divided. The others are needed whole.


@dataclass(frozen=True, slots=True)
class _Query:
    """Asks whether a node is local along one axis of its output."""

    node: NodeProto
    axis: int
    tensors: Tensors
    opset: int

    @property
    def rank(self) -> int:
        return len(self.tensors.shape(self.node.output[0]))

    def shape(self, position: int) -> tuple[int, ...]:
        return self.tensors.shape(self.node.input[position])

    def has_input(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def number(self, attribute: str, default: int) -> int:
        return int(attributes_of(self.node).get(attribute, default))

    def text(self, attribute: str, default: str) -> str:
        return bytes(attributes_of(self.node).get(attribute, default.encode())).decode()

    def numbers(self, attribute: str, position: int | None = None) -> list[int]:
        """Give a list that older opsets have as an attribute, and newer ones as the input at `position`."""
        if position is not None and self.has_input(position):
            return self.tensors.values(self.node.input[position])
        return list(attributes_of(self.node).get(attribute, ()))


def reaches_of(node: NodeProto, axis: int, tensors: Tensors, opset: int) -> Reaches | None:
    """Say how the node's inputs are divided when its outputs are along `axis`, or give None if they cannot be."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    rule = _RULES.get((domain, node.op_type))
    outputs = [name for name in node.output if name]
    if rule is None or (len(outputs) > 1 and node.op_type != "Split") or any(map(tensors.is_text, outputs)):
        return None
    try:
        reaches = rule(_Query(node, axis, tensors, opset))
    except UnknownTensor:
        return None
    if not reaches or any(tensors.is_constant(node.input[position]) for position in reaches):
        return None
    return reaches


def _broadcast(query: _Query, positions: list[int]) -> Reaches:
    """Divide the inputs that have the axis. One that lacks it, or has it with length 1, is spread over it."""
    reaches = {}
    for position in filter(query.has_input, positions):
        shape = query.shape(position)
        axis = query.axis - (query.rank - len(shape))
        if axis >= 0 and shape[axis] > 1:
            reaches[position] = Reach(axis)
    return reaches


def _element_wise(query: _Query) -> Reaches:
    return _broadcast(query, list(range(len(query.node.input))))


def _first_input_if(is_local: bool, query: _Query) -> Reaches | None:
    return {0: Reach(query.axis)} if is_local else None


def _batch_normalization(query: _Query) -> Reaches | None:
    return _first_input_if(query.axis != 1 and not query.number("training_mode", 0), query)


def _layer_normalization(query: _Query) -> Reaches | None:
    return _element_wise(query) if query.axis < query.number("axis", -1) % query.rank else None


def _softmax(query: _Query) -> Reaches | None:
    if query.opset < 13:  # It worked on all the axes from the given one on.
        return _first_input_if(query.axis < query.number("axis", 1) % query.rank, query)
    return _first_input_if(query.axis != query.number("axis", -1) % query.rank, query)


def _window(query: _Query) -> Reaches | None:
    """Follow the axis through a convolution or a pooling."""
    is_pool = query.node.op_type != "Conv"
    if query.axis < 2:
        return _first_input_if(query.axis == 0 or is_pool, query)
    side = query.axis - 2
    extent, stride = _extent_and_stride(query, side)
    if query.text("auto_pad", "NOTSET").startswith("SAME"):
        if extent < stride:  # The padding would be negative, which kernels treat in their own ways.
            return None
        spread = extent // 2
    else:
        spread = max(query.numbers("pads")[side :: query.rank - 2], default=0)
    if query.number("ceil_mode", 0):
        spread += stride - 1
    return {0: Reach(query.axis, Fraction(1, stride), spread)}


def _conv_transpose(query: _Query) -> Reaches | None:
    if query.axis < 2:
        return _first_input_if(query.axis == 0, query)
    if query.numbers("output_shape") or query.text("auto_pad", "NOTSET").startswith("SAME"):
        return None
    side = query.axis - 2
    extent, stride = _extent_and_stride(query, side)
    added = sum(query.numbers("output_padding")[side : side + 1])
    cropped = min(query.numbers("pads")[side :: query.rank - 2], default=0)
    spread = math.ceil(max(0, extent - stride + added - cropped) / stride)
    return {0: Reach(query.axis, Fraction(stride), spread)}


def _extent_and_stride(query: _Query, side: int) -> tuple[int, int]:
    ones = [1] * (query.rank - 2)
    kernel = query.numbers("kernel_shape") or query.shape(1)[2:]
    dilation = (query.numbers("dilations") or ones)[side]
    return (kernel[side] - 1) * dilation + 1, (query.numbers("strides") or ones)[side]


def _global_pool(query: _Query) -> Reaches | None:
    return _first_input_if(query.axis < 2, query)


def _reduction(query: _Query) -> Reaches | None:
    rank = len(query.shape(0))
    axes = [query.number("axis", 0)] if query.node.op_type.startswith("Arg") else query.numbers("axes", 1)
    reduced = {axis % rank for axis in axes}
    kept = [axis for axis in range(rank) if query.number("keepdims", 1) or axis not in reduced]
    return {0: Reach(kept[query.axis])} if reduced and kept[query.axis] not in reduced else None


def _matrix_product(query: _Query) -> Reaches | None:
    left, right = len(query.shape(0)), len(query.shape(1))
    if min(left, right) < 2:
        return None
    if query.axis == query.rank - 2:
        return {0: Reach(left - 2)}
    if query.axis == query.rank - 1:
        return {1: Reach(right - 1)}
    return _broadcast(query, [0, 1])


def _fused_attention(query: _Query) -> Reaches | None:
    """Queries are independent of each other, unless each may see only the keys before it."""
    if query.node.op_type == "MultiHeadAttention":  # Its inputs from the sixth on are a bias and a cache.
        is_plain = len(query.shape(0)) == 3 and not any(query.node.input[4:])
        return _first_input_if(query.axis == 1 and is_plain and not query.number("unidirectional", 0), query)
    is_plain = not any(query.node.input[3:]) and not query.number("is_causal", 0)
    return _first_input_if(query.axis == query.rank - 2 and is_plain, query)


def _concat(query: _Query) -> Reaches | None:
    if query.axis == query.number("axis", 0) % query.rank:
        return None
    return dict.fromkeys(range(len(query.node.input)), Reach(query.axis))


def _split(query: _Query) -> Reaches | None:
    return _first_input_if(query.axis != query.number("axis", 0) % query.rank, query)


def _slice(query: _Query) -> Reaches | None:
    axes = query.numbers("axes", 3)
    return _first_input_if(bool(axes) and query.axis not in {axis % query.rank for axis in axes}, query)


def _pad(query: _Query) -> Reaches | None:
    if query.has_input(3) or query.text("mode", "constant") == "wrap":
        return None
    pads = query.numbers("pads", 1)[query.axis :: query.rank]
    return {0: Reach(query.axis, spread=max(pads))} if min(pads, default=-1) >= 0 else None


def _transpose(query: _Query) -> Reaches:
    order = query.numbers("perm") or list(reversed(range(query.rank)))
    return {0: Reach(order[query.axis])}


def _reshape(query: _Query) -> Reaches | None:
    """An axis stays whole in memory if as many entries come before it in both shapes."""
    tensors, given, made = query.tensors, query.node.input[0], query.node.output[0]
    if query.node.op_type == "Reshape" and not query.has_input(1):
        return None
    pairs = list(zip(tensors.shapes(given), tensors.shapes(made), strict=True))
    for axis, size in enumerate(query.shape(0)):
        if size > 1 and all(math.prod(before[:axis]) == math.prod(after[: query.axis]) for before, after in pairs):
            scale = tensors.ratio(made, query.axis, given, axis)
            return None if scale is None else {0: Reach(axis, scale)}
    return None


def _depth_and_space(query: _Query) -> Reaches | None:
    if query.axis < 2:
        return _first_input_if(query.axis == 0, query)
    block = Fraction(query.number("blocksize", 1))
    return {0: Reach(query.axis, block if query.node.op_type == "DepthToSpace" else 1 / block)}


def _resize(query: _Query) -> Reaches | None:
    """Enlarging by a whole number is local, unless the pixels' positions are counted from both ends."""
    tensors, given, made, axis = query.tensors, query.node.input[0], query.node.output[0], query.axis
    positions = query.text("coordinate_transformation_mode", "half_pixel")
    has_options = query.numbers("axes") or query.text("keep_aspect_ratio_policy", "stretch") != "stretch"
    if query.opset < 11 or has_options or positions == "tf_crop_and_resize" or query.number("antialias", 0):
        return None
    scale = tensors.ratio(made, axis, given, axis)
    if scale is None or scale.denominator > 1:
        return None
    if query.has_input(3):  # With free sizes, a ratio that holds in all samples may not hold for an odd size.
        if not tensors.is_fixed(given, axis):
            return None
    elif tensors.values(query.node.input[2])[axis] != scale:
        return None
    if scale == 1 and positions != "tf_half_pixel_for_nn":
        return {0: Reach(axis)}
    if positions not in ("half_pixel", "pytorch_half_pixel", "asymmetric"):
        return None
    return {0: Reach(axis, scale, 2 if query.text("mode", "nearest") == "cubic" else 1)}


_ELEMENT_WISE = """
    Abs Add And Atan Cast Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mul Neg Not Or Pow PRelu Reciprocal
    Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish Tanh ThresholdedRelu Where Xor
"""
_STANDARD_RULES: dict[str, Callable[[_Query], Reaches | None]] = {
    _ELEMENT_WISE: _element_wise,
    "BatchNormalization": _batch_normalization,
    "LayerNormalization RMSNormalization": _layer_normalization,
    "Softmax LogSoftmax": _softmax,
    "Conv MaxPool AveragePool": _window,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool GlobalMaxPool": _global_pool,
    "ArgMax ArgMin ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare": _reduction,
    "MatMul": _matrix_product,
    "Attention": _fused_attention,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Transpose": _transpose,
    "Reshape Flatten Unsqueeze": _reshape,
    "DepthToSpace SpaceToDepth": _depth_and_space,
    "Resize": _resize,
}
_MICROSOFT_RULES: dict[str, Callable[[_Query], Reaches | None]] = {
    "BiasGelu FastGelu Gelu QuickGelu": _element_wise,
    "MultiHeadAttention": _fused_attention,
}
_RULES = {
    (domain, op): rule
    for domain, rules in (("", _STANDARD_RULES), ("com.microsoft", _MICROSOFT_RULES))
    for ops, rule in rules.items()
    for op in ops.split()
}
