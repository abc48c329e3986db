"""The DETR detector on a ResNet, as transformers stores it."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from tightrope.runtime.models.builders import resnet
from tightrope.runtime.models.builders.checkpoint import Config
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import Attention, layer_norm, linear
from tightrope.runtime.models.builders.settings import Unsupported, require

_EPSILON = 1e-5
_TEMPERATURE = 10_000


def build(graph: GraphBuilder, config: Config) -> None:
    """Add the whole detector: backbone, encoder, decoder, and the heads for classes and boxes."""
    require(config, activation_function="relu", position_embedding_type="sine", dilation=False)
    width, queries = config["d_model"], config["num_queries"]
    projection = graph.stored("model.input_projection.weight"), graph.stored("model.input_projection.bias")
    features = graph.node("Conv", _backbone(graph, config), *projection, kernel_shape=[1, 1])
    positions = _sine_positions(graph, features, width)
    memory = graph.node("Transpose", graph.reshape(features, 0, width, -1), perm=[0, 2, 1])

    for index in range(config["encoder_layers"]):
        name, heads = f"model.encoder.layers.{index}", config["encoder_attention_heads"]
        placed = graph.node("Add", memory, positions)
        memory = _attend(graph, memory, f"{name}.self_attn", (placed, placed, memory), width, heads)
        memory = _feed_forward(graph, memory, name)
    placed_memory = graph.node("Add", memory, positions)

    slots = graph.stored("model.query_position_embeddings.weight")
    # The same for every image; it takes on the batch axis when it first meets the memory.
    x = graph.weight("model.decoder.start", np.zeros((1, queries, width), np.float32))
    for index in range(config["decoder_layers"]):
        name, heads = f"model.decoder.layers.{index}", config["decoder_attention_heads"]
        placed = graph.node("Add", x, slots)
        x = _attend(graph, x, f"{name}.self_attn", (placed, placed, x), width, heads)
        x = _attend(
            graph, x, f"{name}.encoder_attn", (graph.node("Add", x, slots), placed_memory, memory), width, heads
        )
        x = _feed_forward(graph, x, name)
    x = layer_norm(graph, x, "model.decoder.layernorm", _EPSILON)

    linear(graph, x, "class_labels_classifier")
    graph.output("logits", ["batch", queries, len(graph.checkpoint.read("class_labels_classifier.bias"))])
    for index, activation in enumerate(("Relu", "Relu", "Sigmoid")):
        x = graph.node(activation, linear(graph, x, f"bbox_predictor.layers.{index}"))
    graph.output("pred_boxes", ["batch", queries, 4])


def _backbone(graph: GraphBuilder, config: Config) -> str:
    pixels, prefix = graph.pixels(config.get("num_channels", 3)), "model.backbone.conv_encoder.model."
    nested = config.get("backbone_config") or {}
    if nested.get("model_type") == "resnet":
        return resnet.transformers_trunk(graph, pixels, prefix, nested)
    require(nested, output_stride=32)
    name = nested.get("backbone") or nested.get("model_type") or config.get("backbone", "resnet50")
    if name not in resnet.TIMM_LAYOUTS:
        raise Unsupported(f"backbone = {name!r}")
    return resnet.timm_trunk(graph, pixels, prefix, name)


def _sine_positions(graph: GraphBuilder, features: str, width: int) -> str:
    """Add each cell's position, as [1, cells, width]. Half the channels encode its row, and half its column."""
    half = width // 2
    channel = np.arange(half)
    frequencies = graph.constant(2 * math.pi / _TEMPERATURE ** (channel // 2 * 2 / half), np.float32)
    phases = graph.constant(channel % 2 * math.pi / 2, np.float32)  # Turns every second sine into a cosine.
    shape, one = graph.node("Shape", features), graph.constant(1, np.float32)

    def waves(axis: int, *layout: int) -> str:
        count = graph.node("Cast", graph.node("Gather", shape, graph.constant(axis)), to=TensorProto.FLOAT)
        places = graph.node("Div", graph.node("Range", one, graph.node("Add", count, one), one), count)
        angles = graph.node("Mul", graph.reshape(places, *layout), frequencies)
        return graph.node("Sin", graph.node("Add", angles, phases))

    # Each is padded with zeros where the other goes, so that one sum both spreads and joins them.
    rows = graph.node("Pad", waves(2, -1, 1, 1), graph.constant([0, 0, 0, 0, 0, half]))
    columns = graph.node("Pad", waves(3, 1, -1, 1), graph.constant([0, 0, half, 0, 0, 0]))
    return graph.reshape(graph.node("Add", rows, columns), 1, -1, width)


def _attend(graph: GraphBuilder, x: str, name: str, inputs: tuple[str, str, str], width: int, heads: int) -> str:
    """Add attention over (queries, keys, values), with its residual connection from `x` and its normalisation."""
    layer = Attention(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj", f"{name}.out_proj", width, heads)
    return layer_norm(graph, graph.node("Add", layer.apply(graph, *inputs), x), f"{name}_layer_norm", _EPSILON)


def _feed_forward(graph: GraphBuilder, x: str, name: str) -> str:
    y = linear(graph, graph.node("Relu", linear(graph, x, f"{name}.fc1")), f"{name}.fc2")
    return layer_norm(graph, graph.node("Add", y, x), f"{name}.final_layer_norm", _EPSILON)
