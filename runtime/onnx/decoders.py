"""Reshapes exported decoders into the one form that `generate` runs, without reading their weights.

Exports often have two decoders with the same weights: one for the first turn, and one that takes a past. A merged
export has them as the branches of an If. The second can run every turn, starting from an empty past, so the first is
needed only for the few nodes that make the cross-attention's keys and values. Each weight is then kept once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tightrope.runtime.onnx.flow import attributes_of, reads_of, set_nodes, weight_names
from tightrope.runtime.onnx.skeleton import is_external
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.generative import EMBEDDINGS, MASK, TOKENS

_SWITCH = "use_cache_branch"
_KEEP_VALUES = ("Reshape", "Cast", "Identity")
_PAST_PORTS_OF_ATTENTION = {3: 1, 4: 2}  # GroupQueryAttention's inputs for the past, and its outputs for the present.


def branches_of(merged: ModelProto) -> tuple[ModelProto, ModelProto] | None:
    """Give a merged decoder's model for the first turn and its model with a past, or None if it is not merged."""
    switch = next((node for node in merged.graph.node if node.op_type == "If" and node.input[0] == _SWITCH), None)
    if switch is None:
        return None
    branches = attributes_of(switch)
    return _with_branch(merged, switch, branches["else_branch"]), _with_branch(merged, switch, branches["then_branch"])


def _with_branch(merged: ModelProto, switch: NodeProto, branch: GraphProto) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(merged)
    nodes = []
    for node in merged.graph.node:
        if node.output != switch.output:
            nodes.append(node)
            continue
        nodes += branch.node
        for inner, outer in zip(branch.output, switch.output, strict=True):
            if inner.name != outer:
                nodes.append(helper.make_node("Identity", [inner.name], [outer]))
    set_nodes(model.graph, nodes)
    model.graph.initializer.extend(branch.initializer)
    return model


def inputs_of(graph: GraphProto) -> dict[str, ValueInfoProto]:
    """Give the inputs that are not weights, by name."""
    weights = weight_names(graph)
    return {value.name: value for value in graph.input if value.name not in weights}


def keep_only(graph: GraphProto, outputs: Collection[str]) -> None:
    """Remove all other outputs, and the nodes, weights and inputs that these do not need."""
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed, pending = set(outputs), list(outputs)
    while pending:
        if (index := maker.get(pending.pop())) is not None:
            reads = set(reads_of(graph.node[index])) - needed
            needed |= reads
            pending += reads
    set_nodes(graph, [node for node in graph.node if not needed.isdisjoint(node.output)])
    graph.ClearField("value_info")  # An exporter's shapes are those of its example, and may not hold for other turns.
    for values, kept in ((graph.output, outputs), (graph.input, needed), (graph.initializer, needed)):
        for index in reversed(range(len(values))):
            if values[index].name not in kept:
                del values[index]


def fix_axis(value: ValueInfoProto, axis: int, size: int | None) -> None:
    """Give an axis of a declared tensor this size, unless it has one."""
    dims = value.type.tensor_type.shape.dim
    if size and axis < len(dims) and dims[axis].dim_value <= 0:
        dims[axis].dim_value = size


def cache_pairs(graph: GraphProto) -> dict[str, str]:
    """Give each input that holds the decoder's own past, with the output that is its next value."""
    outputs = {value.name for value in graph.output}
    pairs = {}
    for name in inputs_of(graph):
        presents = (name.replace("past_key_values", "present"), name.replace("past", "present"))
        if "past" in name and ".encoder." not in name and (found := outputs.intersection(presents)):
            pairs[name] = found.pop()
    return pairs


def shares_buffer(graph: GraphProto, pairs: Mapping[str, str]) -> bool:
    """Say whether only GroupQueryAttention reads each past, and the mask tells it how much of that is filled."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in reads_of(node):
            readers[name].append(node)

    def goes_straight_through(past: str, present: str) -> bool:
        if len(readers[past]) != 1 or readers[past][0].op_type != "GroupQueryAttention":
            return False
        node = readers[past][0]
        port = _PAST_PORTS_OF_ATTENTION.get(list(node.input).index(past))
        return port is not None and node.output[port] == present

    return MASK in inputs_of(graph) and all(goes_straight_through(*pair) for pair in pairs.items())


def take_out_embeddings(graph: GraphProto) -> TensorProto | None:
    """Make the tokens' embeddings an input, and give their table, if the graph looks them up in a large one."""
    tables = {table.name: table for table in graph.initializer if is_external(table) and len(table.dims) == 2}
    tokens = {TOKENS}
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in tokens:
            tokens.update(node.output)
    lookups = [
        node
        for node in graph.node
        if node.op_type == "Gather" and node.input[0] in tables and node.input[1] in tokens
        if not attributes_of(node).get("axis") and tables[node.input[0]].data_type in FROM_ONNX
    ]
    if len(lookups) != 1 or EMBEDDINGS in inputs_of(graph):
        return None
    lookup, table = lookups[0], TensorProto()
    table.CopyFrom(tables[lookup.input[0]])
    embeddings = helper.make_tensor_value_info(EMBEDDINGS, table.data_type, [None, None, table.dims[1]])
    for own, of_tokens in zip(
        embeddings.type.tensor_type.shape.dim, inputs_of(graph)[TOKENS].type.tensor_type.shape.dim[:2], strict=False
    ):
        own.CopyFrom(of_tokens)
    graph.input.append(embeddings)
    lookup.CopyFrom(helper.make_node("Identity", [EMBEDDINGS], list(lookup.output)))
    return table


def keep_only_cross_attention(first: GraphProto, shapes: Mapping[str, tuple[int, int]]) -> None:
    """Cut the first turn's decoder down to the outputs in `shapes`, which gives the heads and size of each.

    An exporter takes the batch's size for these from the decoder's own states, which would keep all its layers. So
    that shape is stated instead. In a graph that is built otherwise the layers stay, and run on a made-up token.
    """
    maker = {name: node for node in first.node for name in node.output}

    def maker_of(name: str) -> NodeProto:
        node = maker.get(name, NodeProto())
        return maker_of(node.input[0]) if node.op_type == "Identity" else node

    for name, (heads, size) in shapes.items():
        transpose = maker_of(name)
        if transpose.op_type == "Transpose" and attributes_of(transpose).get("perm") == [0, 2, 1, 3]:
            reshape = maker_of(transpose.input[0])
            if reshape.op_type == "Reshape":
                reshape.input[1] = f"tightrope/shape of {name}"
                shape = np.array([1, -1, heads, size], np.int64)
                first.initializer.append(numpy_helper.from_array(shape, reshape.input[1]))
    keep_only(first, list(shapes))
    if tokens := inputs_of(first).get(TOKENS):
        first.initializer.append(helper.make_tensor(TOKENS, tokens.type.tensor_type.elem_type, [1, 1], [0]))
        first.input.remove(tokens)


def sizes_of(value: ValueInfoProto) -> list[int]:
    """Give a declared tensor's shape, with 0 for an axis that varies."""
    return [max(0, dim.dim_value) for dim in value.type.tensor_type.shape.dim]


def take_one_item(values: Iterable[ValueInfoProto]) -> None:
    """Fix the batch at 1 in those of these tensors that have one, so that the engine can work out more shapes."""
    for value in values:
        if len(sizes_of(value)) > 1:
            fix_axis(value, 0, 1)
