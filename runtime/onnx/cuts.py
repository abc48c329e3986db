"""Where to cut a graph: each segment's weights under a limit, and as few bytes as possible crossing the cuts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from tightrope.runtime.onnx.flow import Flow, reads_of
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.units import KiB, MiB

_HEAVY_BYTES = 16 * KiB
_CUT_COST = 256 * KiB  # What one more session is worth, in bytes that cross.
_UNKNOWN_BYTES = MiB
_UNKNOWN_SIDE = 32
_UNPASSABLE = 1 << 60  # The size given to a value that cannot pass from one segment to the next.
_NOT_TENSORS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")
_LAYERS = ("Conv", "Gemm", "MatMul", "LayerNormalization")


def choose_cuts(model: ModelProto, flow: Flow, segment_bytes: int, stretches: Sequence[range] = ()) -> list[int]:
    """Give the positions in the flow's line at which a new segment starts, without the first.

    Each of the `stretches` becomes one segment.
    """
    weights = [flow.weight_bytes(node) for node in flow.line]
    bytes_before = [0, *itertools.accumulate(weights)]
    sizes = _tensor_sizes(model)
    crossing = _crossing_bytes(flow, sizes)
    # A segment's outputs are all in the work block at its end, so the model's own are shared out like weights.
    results = (sum(sizes.get(name, 0) for name in node.output if name in flow.outputs) for node in flow.line)
    results_before = [0, *itertools.accumulate(results)]
    end = len(flow.line)
    required = {at for stretch in stretches for at in (stretch.start, stretch.stop)}
    inside = {at for stretch in stretches for at in stretch}
    places = [0]
    for at in range(1, end):
        is_possible = bytes_before[at] and crossing[at] < _UNPASSABLE and at not in inside
        if at in required or (is_possible and _starts_a_layer(flow.line[at], weights[at])):
            places.append(at)
    places.append(end)
    # A layer over the limit raises it: the peak is set by that layer anyway.
    largest_layer = max(bytes_before[stop] - bytes_before[start] for start, stop in itertools.pairwise(places))
    limit = max(segment_bytes, largest_layer)
    largest_result = max(results_before[stop] - results_before[start] for start, stop in itertools.pairwise(places))
    result_limit = max(segment_bytes, 2 * largest_result)

    # The cheapest way to reach each place, and the cut that comes before it on that way.
    cost, previous = {0: 0}, {0: 0}
    for index, stop in enumerate(places[1:], 1):
        options = []
        for earlier in reversed(range(index)):
            start = places[earlier]
            if bytes_before[stop] - bytes_before[start] > limit:
                break
            if results_before[stop] - results_before[start] > result_limit:
                break
            options.append((cost[start] + crossing[start] + _CUT_COST, start))
            if start in required:
                break
        cost[stop], previous[stop] = min(options)

    cuts = []
    at = previous[end]
    while at:
        cuts.append(at)
        at = previous[at]
    return cuts[::-1]


def _starts_a_layer(node: NodeProto, weight_bytes: int) -> bool:
    """Cutting before any other node would split what engines fuse, such as a convolution and its activation."""
    if node.op_type in ("BatchNormalization", "Add", "Mul", "Sub", "Div", "PRelu"):
        return weight_bytes >= MiB
    if any(name in node.op_type for name in _LAYERS):
        return weight_bytes > 0
    return weight_bytes >= _HEAVY_BYTES


def _tensor_sizes(model: ModelProto) -> dict[str, int]:
    """Give each tensor's size. They serve only to choose between cuts, so a guess will do where inference fails."""
    sizes = {}
    for name, kind in inferred_types(model).items():
        if kind.dtype and kind.dtype not in DTYPES:
            sizes[name] = _UNPASSABLE
        elif kind.shape is not None:
            guessed = math.prod(_UNKNOWN_SIDE for size in kind.shape[1:] if size is None)
            sizes[name] = kind.nbytes * guessed
    return sizes


def _crossing_bytes(flow: Flow, sizes: dict[str, int]) -> list[int]:
    """Give, for each position in the line, the size of the tensors that are made before it and read from it on."""
    reads = [*map(reads_of, flow.line), flow.outputs]
    last_read = {name: index for index, names in enumerate(reads) for name in flow.dependencies(names).tensors}
    changes = [0] * (len(reads) + 1)
    for index, node in enumerate(flow.line):
        for name in node.output:
            if name in last_read:
                size = _UNPASSABLE if node.op_type.startswith(_NOT_TENSORS) else sizes.get(name, _UNKNOWN_BYTES)
                changes[index + 1] += size
                changes[last_read[name] + 1] -= size
    return list(itertools.accumulate(changes))
