"""The DINOv2 encoder, as transformers stores it."""

from __future__ import annotations

import math

import numpy as np

from tightrope.runtime.models.builders.checkpoint import Config, Floats
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import layer_norm, linear
from tightrope.runtime.models.builders.settings import require
from tightrope.runtime.models.builders.vit import attention, embed

_SIDE = 224  # What the published preprocessing crops to, though the positions are stored for 518.
_CUBIC = -0.75  # PyTorch's coefficient.


def build(graph: GraphBuilder, config: Config) -> None:
    """Add the whole encoder, for images of the size that the published preprocessing gives."""
    require(config, hidden_act="gelu", use_swiglu_ffn=False)
    read, epsilon = graph.checkpoint.read, config.get("layer_norm_eps", 1e-6)
    patches = _SIDE // config["patch_size"]
    x = embed(graph, "embeddings", _resample(read("embeddings.position_embeddings"), patches), _SIDE, _SIDE)
    for index in range(config["num_hidden_layers"]):
        name = f"encoder.layer.{index}"
        y = layer_norm(graph, x, f"{name}.norm1", epsilon)
        x = graph.node("Add", x, attention(name, config).apply(graph, y, y, y, read(f"{name}.layer_scale1.lambda1")))
        y = graph.node("Gelu", linear(graph, layer_norm(graph, x, f"{name}.norm2", epsilon), f"{name}.mlp.fc1"))
        x = graph.node("Add", x, linear(graph, y, f"{name}.mlp.fc2", read(f"{name}.layer_scale2.lambda1")))
    layer_norm(graph, x, "layernorm", epsilon)
    tokens = graph.output("last_hidden_state", ["batch", 1 + patches**2, config["hidden_size"]])
    graph.node("Gather", tokens, graph.constant(0), axis=1)
    graph.output("pooler_output", ["batch", config["hidden_size"]])


def _resample(positions: Floats, side: int) -> Floats:
    """Resize the square grid of patch positions. The class token's comes first, and stays."""
    stored_side = math.isqrt(positions.shape[1] - 1)
    mix = _bicubic_matrix(stored_side, side)
    rows = (mix @ positions[0, 1:].reshape(stored_side, -1)).reshape(side, stored_side, -1)
    return np.concatenate([positions[:, :1], (mix @ rows).reshape(1, side * side, -1)], axis=1)


def _bicubic_matrix(old: int, new: int) -> Floats:
    """Give the share of each old sample in each new one. Centres are aligned, and edges are repeated."""
    matrix = np.zeros((new, old), np.float32)
    for row in range(new):
        centre = (row + 0.5) * old / new - 0.5
        for tap in range(math.floor(centre) - 1, math.floor(centre) + 3):
            matrix[row, min(max(tap, 0), old - 1)] += _cubic_weight(abs(centre - tap))
    return matrix


def _cubic_weight(distance: float) -> float:
    if distance <= 1:
        return ((_CUBIC + 2) * distance - _CUBIC - 3) * distance**2 + 1
    return _CUBIC * (distance - 1) * (distance - 2) ** 2
