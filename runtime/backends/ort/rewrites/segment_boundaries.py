"""Passes feature maps from segment to segment in the blocked layout, which spares two reorderings at each cut."""

from __future__ import annotations

from collections.abc import Collection

from onnx import ModelProto, helper

from tightrope.runtime.backends.ort.rewrites.blocked import BLOCK, DOMAIN, blocked_node, import_domain, set_useful_nodes
from tightrope.runtime.onnx.flow import attributes_of

_BLOCKED, _PLAIN = "/blocked", "/plain"


def taking_blocked(original: ModelProto, positions: Collection[int]) -> ModelProto:
    """Give a copy, to be optimised, whose inputs at `positions` arrive blocked.

    Each is pooled over one pixel. That changes nothing, but the optimiser keeps what follows a pool blocked.
    """
    model = ModelProto.FromString(original.SerializeToString())
    nodes = []
    for value in (model.graph.input[position] for position in positions):
        name, channels = value.name, value.type.tensor_type.shape.dim[1].dim_value
        value.name += _BLOCKED
        nodes.append(blocked_node("ReorderOutput", [value.name], name + _PLAIN, channels=channels))
        nodes.append(helper.make_node("AveragePool", [name + _PLAIN], [name], kernel_shape=[1, 1]))
        import_domain(model)
    set_useful_nodes(model.graph, [*nodes, *model.graph.node])
    return model


def read_blocked(model: ModelProto, positions: Collection[int]) -> None:
    """Edit an optimised model so that it skips the nodes that `taking_blocked` put in."""
    graph = model.graph
    names = [graph.input[position].name for position in positions]
    plain = {name.removesuffix(_BLOCKED) + _PLAIN: name for name in names}
    reordered: dict[str, str] = {}
    pooled: dict[str, str] = {}
    for node in graph.node:
        node.input[:] = [pooled.get(name, name) for name in node.input]
        if node.domain == DOMAIN and node.op_type == "ReorderInput" and node.input[0] in plain:
            reordered[node.output[0]] = plain[node.input[0]]
        elif node.domain == DOMAIN and node.op_type == "AveragePool" and node.input[0] in reordered:
            pooled[node.output[0]] = reordered[node.input[0]]
    set_useful_nodes(graph, graph.node)


def leave_blocked(model: ModelProto, positions: Collection[int]) -> tuple[int, ...]:
    """Edit an optimised model to leave its outputs at `positions` blocked. Give the positions where it could."""
    graph = model.graph
    left = []
    makers = {node.output[0]: node for node in graph.node if (node.domain, node.op_type) == (DOMAIN, "ReorderOutput")}
    for position in positions:
        value = graph.output[position]
        maker = makers.get(value.name)
        if maker is None or attributes_of(maker).get("channels_last"):
            continue
        shape = value.type.tensor_type.shape.dim
        has_whole_blocks = len(shape) == 4 and shape[1].dim_value and shape[1].dim_value % BLOCK == 0
        if has_whole_blocks and all(port.name != maker.input[0] for port in (*graph.input, *graph.output)):
            value.name = maker.input[0]
            left.append(position)
    set_useful_nodes(graph, graph.node)
    return tuple(left)
