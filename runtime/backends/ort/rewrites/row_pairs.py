"""3x3 convolutions, two rows at a time, by Winograd's F(2, 3): four 1x3 convolutions do the work of six.

With input rows d0 to d3 and kernel rows w0 to w2, the two output rows are m0 + m1 + m2 and m1 - m2 + m3, where
    m0 = (d0 - d2) * w0                    m1 = (d1 + d2) * (w0 + w1 + w2) / 2
    m3 = (d3 - d1) * w2                    m2 = (d2 - d1) * (w0 - w1 + w2) / 2
It takes a third more weights and a few more passes over the maps, so it pays only for middling sizes of both.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tightrope.runtime.backends.ort.rewrites.blocked import BLOCK, DOMAIN, has_full_blocks, read_weight, replace_nodes
from tightrope.runtime.onnx.flow import attributes_of
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.runtime.onnx.skeleton import append_weight, bytes_of
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

Channels = tuple[int, int]  # Out and in.

_LEAST_CHANNELS, _LEAST_ROWS = 64, 12
_MOST_MAP_BYTES, _MOST_WEIGHT_BYTES = 2 * MiB, 4 * MiB
_PLAIN = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "auto_pad": b"NOTSET"}
# For m0 to m3: the first input row, the second, and their signs.
_ROWS = ((0, 2, (1, -1)), (1, 2, (1, 1)), (1, 2, (-1, 1)), (1, 3, (-1, 1)))
_KERNEL_ROWS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


def _channels_of(node: NodeProto, weight: TensorProto | None) -> Channels | None:
    """Of a plain 3x3 convolution that keeps its input's size."""
    if node.op_type != "Conv" or weight is None or weight.data_type != TensorProto.FLOAT or weight.dims[2:] != [3, 3]:
        return None
    given = _PLAIN | attributes_of(node)
    is_plain = given.get("pads") == [1] * 4 and all(given[name] == usual for name, usual in _PLAIN.items())
    return (weight.dims[0], weight.dims[1]) if is_plain and bytes_of(weight) <= _MOST_WEIGHT_BYTES else None


def channels_to_pair(original: ModelProto, feed: Sequence[Array]) -> tuple[Channels, ...]:
    """Before optimising, while shapes can be inferred. Afterwards convolutions are known only by their channels."""
    weights = {each.name: each for each in original.graph.initializer}
    found = [
        (node.output[0], channels)
        for node in original.graph.node
        if len(node.input) > 1 and (channels := _channels_of(node, weights.get(node.input[1])))
        if min(channels) >= _LEAST_CHANNELS and not any(count % BLOCK for count in channels)
    ]
    if not found or not has_full_blocks():
        return ()
    model = ModelProto.FromString(original.SerializeToString())
    for value, array in zip(model.graph.input, feed, strict=True):
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, array.shape))
    types = inferred_types(model)

    def pays(name: str) -> bool:
        kind = types.get(name)
        return bool(kind and kind.shape and (kind.shape[2] or 0) >= _LEAST_ROWS and kind.nbytes <= _MOST_MAP_BYTES)

    return tuple(sorted({channels for _, channels in found} - {channels for name, channels in found if not pays(name)}))


def pair_rows(model: ModelProto, chosen: Collection[Channels], weights_file: Path) -> bool:
    """After optimising. It adds weights to their file, and says whether it changed anything."""
    return _Rewriter(model, weights_file).rewrite(chosen)


class _Rewriter:
    def __init__(self, model: ModelProto, weights_file: Path) -> None:
        self._graph = model.graph
        self._weights_file = weights_file
        self._weights = {each.name: each for each in model.graph.initializer}
        self._kernels: dict[str, list[str]] = {}  # By the weight that they were made from.
        self._nodes: list[NodeProto] = []

    def rewrite(self, chosen: Collection[Channels]) -> bool:
        for node in self._graph.node:
            is_chosen = node.domain == DOMAIN and _channels_of(node, self._weight_of(node)) in chosen
            # Of activations that come after a sum, only this one is also an operator with no settings.
            if is_chosen and (len(node.input) < 4 or attributes_of(node).get("activation", b"Relu") == b"Relu"):
                self._convolve(node)
            else:
                self._nodes.append(node)
        replace_nodes(self._graph, self._nodes)
        return bool(self._kernels)

    def _weight_of(self, node: NodeProto) -> TensorProto | None:
        return self._weights.get(node.input[1]) if len(node.input) > 1 else None

    def _convolve(self, node: NodeProto) -> None:
        source, weight, bias, summand = (*node.input, "", "")[:4]
        activation = {name: each for name, each in attributes_of(node).items() if name.startswith("activation")}
        kernels, channels = self._kernels_for(self._weights[weight]), self._weights[weight].dims[1]

        def product(index: int, *more: str, **attributes: Any) -> str:
            rows = self._combined(source, channels, *_ROWS[index])
            return self._add("Conv", rows, kernels[index], *more, domain=DOMAIN, pads=[0, 1, 0, 1], **attributes)

        middle, fused = (product(1), product(2)), {} if summand else activation
        even = product(0, bias, self._add("Add", *middle), **fused)
        odd = product(3, bias, self._add("Sub", *middle), **fused)
        result = self._interleaved(even, odd, source)
        if summand:
            result = self._add("Add", result, summand)
        if summand and activation:
            self._add("Relu", result)
        self._nodes[-1].output[0] = node.output[0]

    def _combined(self, source: str, channels: int, first: int, second: int, signs: tuple[int, int]) -> str:
        """The sum of two rows in each four. The last four of an odd number end in padding."""
        taps = np.broadcast_to(np.array(signs, np.float32)[:, None], (channels // BLOCK, 2, BLOCK))
        where = {"strides": [2, 1], "dilations": [second - first, 1], "pads": [1 - first, 0, second - 1, 0]}
        kernel = self._constant(taps.reshape(channels, 1, 2, 1))
        return self._add("Conv", source, kernel, domain=DOMAIN, group=channels, **where)

    def _interleaved(self, even: str, odd: str, source: str) -> str:
        """A blocked map lies in memory as [batch, channels / 16, rows, columns * 16]."""
        as_rows = self._scaled(self._add("Shape", even), times=[1, 1, 1, BLOCK], over=[1, BLOCK, 1, 1])
        pairs = self._add("Concat", *(self._add("Reshape", each, as_rows) for each in (even, odd)), axis=3)
        rows = self._add("Reshape", pairs, self._add("Mul", as_rows, self._integers(1, 1, 2, 1)))
        count = self._add("Gather", self._add("Shape", source), self._integers(2))
        rows = self._add("Slice", rows, self._integers(0), count, self._integers(2))
        as_map = self._scaled(self._add("Shape", rows), times=[1, BLOCK, 1, 1], over=[1, 1, 1, BLOCK])
        return self._add("Reshape", rows, as_map)

    def _scaled(self, shape: str, *, times: Sequence[int], over: Sequence[int]) -> str:
        return self._add("Div", self._add("Mul", shape, self._integers(*times)), self._integers(*over))

    def _kernels_for(self, weight: TensorProto) -> list[str]:
        if weight.name not in self._kernels:
            by_row = read_weight(weight, self._weights_file).reshape(-1, 3, 3 * BLOCK * BLOCK)
            self._kernels[weight.name] = [f"{weight.name}/{index}" for index in range(len(_KERNEL_ROWS))]
            with self._weights_file.open("ab") as file:
                for name, shares in zip(self._kernels[weight.name], _KERNEL_ROWS, strict=True):
                    dims = [*weight.dims[:2], 1, 3]
                    kernel = self._graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=dims)
                    append_weight(kernel, file, self._weights_file.name, [(shares[:, None] * by_row).sum(1).tobytes()])
        return self._kernels[weight.name]

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [name := f"tightrope/rows/{len(self._nodes)}"], **attributes))
        return name

    def _integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, array: Array) -> str:
        name = f"tightrope/constant/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
