"""Whisper, as transformers stores it: an encoder, and a decoder that reads the keys and values which that makes."""

from __future__ import annotations

from onnx import TensorProto

from tightrope.runtime.models.builders import decoders
from tightrope.runtime.models.builders.checkpoint import Config
from tightrope.runtime.models.builders.decoders import project
from tightrope.runtime.models.builders.graph import GraphBuilder, Shape
from tightrope.runtime.models.builders.layers import affine, layer_norm
from tightrope.runtime.models.builders.settings import require

_EPSILON = 1e-5


def build_encoder(graph: GraphBuilder, config: Config) -> None:
    """Add the encoder, and then each decoder layer's keys and values for it, which serve every token."""
    require(config, activation_function="gelu", scale_embedding=False)
    x = graph.input("input_features", [1, config["num_mel_bins"], 2 * config["max_source_positions"]])
    for stride in (1, 2):
        name = f"model.encoder.conv{stride}"
        kernel, bias = graph.stored(f"{name}.weight"), graph.stored(f"{name}.bias")
        x = graph.node("Gelu", graph.node("Conv", x, kernel, bias, kernel_shape=[3], pads=[1, 1], strides=[stride]))
    x = graph.node("Transpose", x, perm=[0, 2, 1])
    x = graph.node("Add", x, graph.stored("model.encoder.embed_positions.weight"))
    for layer in range(config["encoder_layers"]):
        name = f"model.encoder.layers.{layer}"
        normed = layer_norm(graph, x, f"{name}.self_attn_layer_norm", _EPSILON)
        mixed = _attend_head_by_head(graph, normed, f"{name}.self_attn", config)
        x = graph.node("Add", x, project(graph, mixed, f"{name}.self_attn.out_proj"))
        x = _feed_forward_in_parts(graph, x, name)
    x = layer_norm(graph, x, "model.encoder.layer_norm", _EPSILON)
    for layer in range(config["decoder_layers"]):
        for part, output in zip("kv", _cross_names(layer), strict=True):
            made = project(graph, x, f"model.decoder.layers.{layer}.encoder_attn.{part}_proj")
            graph.node("Transpose", graph.reshape(made, 0, 0, config["decoder_attention_heads"], -1), perm=[0, 2, 1, 3])
            graph.output(output, _cross_shape(config))


def build_decoder(graph: GraphBuilder, config: Config) -> None:
    """Add the decoder, which scores the next token."""
    heads, width = config["decoder_attention_heads"], config["d_model"]
    x = decoders.embed_tokens(graph, "model.decoder.embed_tokens")
    attention = decoders.CachedAttention(graph, heads, heads, width // heads)
    positions = graph.input("position_ids", [1, "length"], TensorProto.INT64)
    x = graph.node("Add", x, graph.node("Gather", graph.stored("model.decoder.embed_positions.weight"), positions))
    for layer in range(config["decoder_layers"]):
        name = f"model.decoder.layers.{layer}"
        normed = layer_norm(graph, x, f"{name}.self_attn_layer_norm", _EPSILON)
        packed = project(graph, normed, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        x = graph.node("Add", x, project(graph, attention.apply(layer, [packed]), f"{name}.self_attn.out_proj"))

        normed = layer_norm(graph, x, f"{name}.encoder_attn_layer_norm", _EPSILON)
        queries = project(graph, normed, f"{name}.encoder_attn.q_proj")
        heard = [graph.input(input_name, _cross_shape(config)) for input_name in _cross_names(layer)]
        mixed = graph.fused("MultiHeadAttention", queries, *heard, shape=[1, "length", width], num_heads=heads)
        x = graph.node("Add", x, project(graph, mixed, f"{name}.encoder_attn.out_proj"))
        x = _feed_forward(graph, x, name)
    x = layer_norm(graph, decoders.last_position(graph, x), "model.decoder.layer_norm", _EPSILON)
    is_tied = config.get("tie_word_embeddings", True)
    decoders.score_tokens(graph, x, "model.decoder.embed_tokens" if is_tied else "proj_out")


def _attend_head_by_head(graph: GraphBuilder, x: str, name: str, config: Config) -> str:
    """Give each head an operator of its own, so that only one head's scores can ever be in memory."""
    heads = config["encoder_attention_heads"]
    shape = [1, config["max_source_positions"], config["d_model"] // heads]
    by_head = zip(*(graph.split(project(graph, x, f"{name}.{part}_proj"), heads) for part in "qkv"), strict=True)
    mixed = [graph.fused("MultiHeadAttention", *parts, shape=shape, num_heads=1) for parts in by_head]
    return graph.node("Concat", *mixed, axis=-1)


def _feed_forward_in_parts(graph: GraphBuilder, x: str, layer: str) -> str:
    """Sum the layer over parts of its wide middle, which whole would be the largest tensor in the encoder."""
    read = graph.checkpoint.read
    normed = layer_norm(graph, x, f"{layer}.final_layer_norm", _EPSILON)
    middle, width = graph.checkpoint.shape(f"{layer}.fc1.weight")
    narrowing = read(f"{layer}.fc2.weight")
    for start in range(0, middle, width):
        rows = range(middle)[start : start + width]
        widening, bias = read(f"{layer}.fc1.weight", rows), read(f"{layer}.fc1.bias", rows)
        part = graph.node("Gelu", affine(graph, normed, f"{layer}.fc1.from_{start}", widening, bias))
        last_bias = read(f"{layer}.fc2.bias") if start == 0 else None
        part = affine(graph, part, f"{layer}.fc2.from_{start}", narrowing[:, start : start + width], last_bias)
        x = graph.node("Add", x, part)
    return x


def _feed_forward(graph: GraphBuilder, x: str, layer: str) -> str:
    wide = project(graph, layer_norm(graph, x, f"{layer}.final_layer_norm", _EPSILON), f"{layer}.fc1")
    return graph.node("Add", x, project(graph, graph.node("Gelu", wide), f"{layer}.fc2"))


def _cross_names(layer: int) -> list[str]:
    return [f"past_key_values.{layer}.encoder.{kind}" for kind in ("key", "value")]


def _cross_shape(config: Config) -> Shape:
    heads = config["decoder_attention_heads"]
    return [1, heads, config["max_source_positions"], config["d_model"] // heads]
