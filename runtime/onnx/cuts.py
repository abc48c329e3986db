"""Where to cut a graph: each segment's weights under a limit, and as few bytes as possible crossing the cuts."""

from __future__ import annotations

import itertools
import math

from onnx import ModelProto, NodeProto

from tightrope.runtime.onnx.flow import Flow, reads_of
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.units import KiB, MiB

_HEAVY_BYTES = 16 * KiB
_CUT_COST = 256 * KiB  # What one more session is worth, in bytes that cross.
_UNKNOWN_BYTES = MiB
_UNKNOWN_SIDE = 32
_UNPASSABLE = 1 << 60
_NOT_TENSORS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")


def _starts_a_layer(node: NodeProto, weight_bytes: int) -> bool:
    """Cutting before anything else would split what engines fuse, such as a convolution and its activation."""
    if node.op_type in ("BatchNormalization", "Add", "Mul", "Sub", "Div", "PRelu"):
        return weight_bytes >= MiB
    layers = ("Conv", "Gemm", "MatMul", "LayerNormalization")
    return weight_bytes >= _HEAVY_BYTES or (weight_bytes > 0 and any(name in node.op_type for name in layers))


def _tensor_sizes(model: ModelProto) -> dict[str, int]:
    """Only for choosing between cuts, so a guess will do where inference fails."""
    sizes = {}
    for name, kind in inferred_types(model).items():
        if kind.dtype and kind.dtype not in DTYPES:
            sizes[name] = _UNPASSABLE
        elif kind.shape is not None:
            guessed = math.prod(_UNKNOWN_SIDE for size in kind.shape[1:] if size is None)
            sizes[name] = kind.nbytes * guessed
    return sizes


def _crossing_bytes(flow: Flow, sizes: dict[str, int]) -> list[int]:
    """For each position in the line, the size of the tensors made before it and read from it on."""
    reads = [*map(reads_of, flow.line), flow.outputs]
    last_read = {name: index for index, names in enumerate(reads) for name in flow.needs(names).tensors}
    changes = [0] * (len(reads) + 1)
    for index, node in enumerate(flow.line):
        for name in filter(last_read.__contains__, node.output):
            size = _UNPASSABLE if node.op_type.startswith(_NOT_TENSORS) else sizes.get(name, _UNKNOWN_BYTES)
            changes[index + 1] += size
            changes[last_read[name] + 1] -= size
    return list(itertools.accumulate(changes))


def choose_cuts(model: ModelProto, flow: Flow, segment_bytes: int) -> list[int]:
    """Positions in the flow's line at which a new segment starts, without the first."""
    weights = [flow.weight_bytes(node) for node in flow.line]
    before = [0, *itertools.accumulate(weights)]
    crossing = _crossing_bytes(flow, _tensor_sizes(model))
    end = len(flow.line)
    usable = (at for at in range(1, end) if before[at] and crossing[at] < _UNPASSABLE)
    places = [0, *(at for at in usable if _starts_a_layer(flow.line[at], weights[at])), end]
    # A layer over the limit raises it: the peak is set by that layer anyway.
    limit = max(segment_bytes, *(before[stop] - before[start] for start, stop in itertools.pairwise(places)))

    best: dict[int, tuple[int, int]] = {0: (0, 0)}  # The cheapest way to each place: its cost, and the cut before.
    for index, stop in enumerate(places[1:], 1):
        starts = itertools.takewhile(
            lambda start, stop=stop: before[stop] - before[start] <= limit,  # type: ignore[misc]
            (places[earlier] for earlier in range(index - 1, -1, -1)),
        )
        best[stop] = min((best[start][0] + crossing[start] + _CUT_COST, start) for start in starts)

    cuts = [end]
    while previous := best[cuts[-1]][1]:
        cuts.append(previous)
    return cuts[:0:-1]
