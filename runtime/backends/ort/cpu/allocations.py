"""What a run of an optimised graph takes from the work block, operator by operator, given the shapes of its tensors.

Our sessions run operators in the file's order, and free each tensor after its last reader. Some kernels also take a
buffer of their own for as long as they run; the large ones are listed here, as onnxruntime's source has them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from onnx import GraphProto, NodeProto

from tightrope.runtime.backends.ort.rewrites.blocked import DOMAIN as BLOCKED_DOMAIN
from tightrope.runtime.backends.steps import Allocation, Known, Trace, type_of_known
from tightrope.runtime.onnx.flow import attributes_of, reads_of
from tightrope.runtime.onnx.skeleton import subgraphs
from tightrope.schemas.types import TensorType

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_READ_ONLY_SHAPES = ("Shape", "Size")
# These write over their input if nothing else reads it.
_IN_PLACE = ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Clip", "Elu", "Selu", "Softplus", "Softmax")
_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")
_UNKNOWN_BUFFERS = (*_ATTENTION, "Einsum", "LSTM", "GRU", "RNN", "DynamicQuantizeLSTM", "STFT", "DFT")
_KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft", BLOCKED_DOMAIN)
_FLOAT_BYTES = 4


def trace_of(graph: GraphProto, known: Mapping[str, Known], settled: Collection[str]) -> Trace:
    """List the allocations of one run. A tensor of unknown size counts as empty, and makes the trace incomplete.

    Only the tensors in `settled` can be overwritten in place.
    """
    tensors = _Tensors(graph, known)
    outputs = {value.name for value in graph.output}
    last_read = dict.fromkeys(outputs, len(graph.node))
    made_at = {name: step for step, node in enumerate(graph.node) for name in node.output}
    for step, node in enumerate(graph.node):
        for name in reads_of(node):
            # Operators that read only a shape run as soon as they can.
            when = made_at.get(name, 0) if node.op_type in _READ_ONLY_SHAPES else step
            last_read[name] = max(last_read.get(name, 0), when)

    sizes: list[int] = []
    first_steps: list[int] = []
    last_steps: list[int] = []
    buffer_of: dict[str, int] = {}  # By tensor, its place in those lists. Inputs and weights have none.

    def allocate(nbytes: int, step: int, until: int) -> None:
        sizes.append(nbytes)
        first_steps.append(step)
        last_steps.append(until)

    for step, node in enumerate(graph.node):
        overwritten = _overwritten_input(node)
        if overwritten not in settled:
            overwritten = None
        for position, name in enumerate(node.output):
            until = last_read.get(name, step)
            is_view = node.op_type in _VIEWS
            source = buffer_of.get(node.input[0] if is_view else overwritten or "")
            may_share = position == 0 and name not in outputs
            if may_share and source is not None and (is_view or last_steps[source] == step):
                buffer_of[name] = source
                last_steps[source] = max(last_steps[source], until)
            elif name and not (may_share and is_view):
                buffer_of[name] = len(sizes)
                allocate(tensors.nbytes(name), step, until)
        for nbytes in _kernel_buffers(node, tensors):
            allocate(nbytes, step, step)

    allocations = list(map(Allocation, sizes, first_steps, last_steps))
    is_complete = all(tensors.is_known(name) for name in buffer_of) and not any(map(_hides_memory, graph.node))
    return Trace(allocations, [known.get(value.name, tensors.type(value.name)) for value in graph.output], is_complete)


class _Tensors:
    """The types of a graph's tensors. A weight's has only its shape."""

    def __init__(self, graph: GraphProto, known: Mapping[str, Known]) -> None:
        self._types = {weight.name: TensorType(None, tuple(weight.dims)) for weight in graph.initializer}
        self._types |= {name: type_of_known(tensor) for name, tensor in known.items()}

    def type(self, name: str) -> TensorType:
        return self._types.get(name, TensorType())

    def is_known(self, name: str) -> bool:
        return self.type(name).is_concrete

    def nbytes(self, name: str) -> int:
        return self.type(name).nbytes if self.is_known(name) else 0

    def shape(self, name: str) -> Sequence[int]:
        return [size or 0 for size in self.type(name).shape or ()]


def _overwritten_input(node: NodeProto) -> str | None:
    if node.op_type in _IN_PLACE:
        return str(node.input[0])
    if (node.domain, node.op_type) == (BLOCKED_DOMAIN, "Conv") and len(node.input) > 3:
        return str(node.input[3])  # The tensor that its result is added to.
    return None


def _hides_memory(node: NodeProto) -> bool:
    has_subgraph = next(subgraphs(node), None) is not None
    return has_subgraph or node.op_type in _UNKNOWN_BUFFERS or node.domain not in _KNOWN_DOMAINS


def _kernel_buffers(node: NodeProto, tensors: _Tensors) -> list[int]:
    """Give the sizes of the buffers that the operator takes while it runs. Their number depends only on the node."""
    op = node.op_type
    if node.domain == BLOCKED_DOMAIN or not node.input:
        return []
    input_bytes, output_bytes = tensors.nbytes(node.input[0]), tensors.nbytes(node.output[0])
    given, made = tensors.shape(node.input[0]), tensors.shape(node.output[0])
    if op in ("Conv", "FusedConv"):  # With more filters than pixels, all the patches are laid out at once.
        kernel, pixels = tensors.shape(node.input[1]), math.prod(made[2:])
        is_expanded = bool(kernel) and kernel[0] > pixels and math.prod(kernel[2:]) > 1
        return [_FLOAT_BYTES * math.prod(kernel[1:]) * pixels if is_expanded else 0]
    if op == "ConvTranspose":
        return [_FLOAT_BYTES * math.prod(tensors.shape(node.input[1])[1:]) * math.prod(given[2:])]
    if op == "ConvInteger":
        return [math.prod(tensors.shape(node.input[1])[1:]) * math.prod(made[2:])]
    if op in ("Softmax", "LogSoftmax"):  # Along any other axis than the last, it transposes there and back.
        is_last = attributes_of(node).get("axis", -1) in (-1, len(given) - 1)
        return [0, 0] if is_last else [input_bytes, input_bytes]
    if op == "Where":
        return [output_bytes, output_bytes]
    if op in ("BiasGelu", "FastGelu") and len(node.input) > 1:
        return [input_bytes]
    if op in ("Sum", "Mean", "Min", "Max") and len(node.input) > 2:
        return [output_bytes] * min(2, len(node.input) - 2)
    if op == "DynamicQuantizeMatMul":
        return [input_bytes // _FLOAT_BYTES]
    if op == "Einsum":
        return [sum(map(tensors.nbytes, node.input)), output_bytes]
    if op in _ATTENTION:
        return [3 * output_bytes, _score_bytes(node, tensors)]
    return []


def _score_bytes(node: NodeProto, tensors: _Tensors) -> int:
    """Give the size of an attention operator's scores, for queries that are [batch, (heads,) tokens, width]."""
    queries, attributes = tensors.shape(node.input[0]), attributes_of(node)
    if len(queries) < 3:
        return 0
    heads = queries[1] if len(queries) == 4 else attributes.get("num_heads") or attributes.get("q_num_heads", 1)
    keys = tensors.shape(node.input[1]) if len(node.input) > 1 else ()
    key_count = keys[-2] if len(keys) >= 3 else queries[-2]
    return int(_FLOAT_BYTES * queries[0] * heads * queries[-2] * key_count)
