"""Llama, and the language models that differ from it only in details, as transformers stores them."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from tightrope.runtime.models.builders import decoders
from tightrope.runtime.models.builders.checkpoint import Config, Floats
from tightrope.runtime.models.builders.decoders import project
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.settings import Unsupported, require

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")

_OPSET = 23  # The first with RMSNormalization.
_HEAD_SIZE_STEP = 16  # onnxruntime rotates no other sizes.


def build(graph: GraphBuilder, config: Config) -> None:
    """Add the decoder, which scores the next token."""
    require(config, hidden_act="silu", use_sliding_window=False, quantization_config=None)
    graph.opset = _OPSET
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    if head_size % _HEAD_SIZE_STEP:
        raise Unsupported(f"attention heads of size {head_size} (only multiples of {_HEAD_SIZE_STEP})")
    epsilon = float(config.get("rms_norm_eps", 1e-6))
    window = config.get("sliding_window") if config.get("model_type") == "mistral" else None

    def norm(x: str, name: str) -> str:
        return graph.node("RMSNormalization", x, graph.stored(f"{name}.weight"), axis=-1, epsilon=epsilon)

    def norm_each_head(x: str, name: str) -> str:
        return graph.reshape(norm(graph.reshape(x, 0, 0, -1, head_size), name), 0, 0, -1)

    x = decoders.embed_tokens(graph, "model.embed_tokens")
    attention = decoders.CachedAttention(graph, heads, config.get("num_key_value_heads") or heads, head_size)
    rotation = _rotation(graph, attention.total_length, _frequencies(config, head_size))
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        normed = norm(x, f"{name}.input_layernorm")
        projections = [f"{name}.self_attn.{part}_proj" for part in "qkv"]
        if f"{name}.self_attn.q_norm.weight" in graph.checkpoint:
            queries, keys, values = (project(graph, normed, projection) for projection in projections)
            queries = norm_each_head(queries, f"{name}.self_attn.q_norm")
            parts = [queries, norm_each_head(keys, f"{name}.self_attn.k_norm"), values]
        else:
            parts = [project(graph, normed, *projections)]
        mixed = attention.apply(layer, parts, rotation, local_window_size=window or -1)
        x = graph.node("Add", x, project(graph, mixed, f"{name}.self_attn.o_proj"))

        normed = norm(x, f"{name}.post_attention_layernorm")
        gate = project(graph, normed, f"{name}.mlp.gate_proj")
        gate = graph.node("Mul", gate, graph.node("Sigmoid", gate))
        wide = graph.node("Mul", gate, project(graph, normed, f"{name}.mlp.up_proj"))
        x = graph.node("Add", x, project(graph, wide, f"{name}.mlp.down_proj"))
    x = norm(decoders.last_position(graph, x), "model.norm")
    decoders.score_tokens(graph, x, "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head")


def _rotation(graph: GraphBuilder, total_length: str, frequencies: Floats) -> list[str]:
    """Add the cosines and sines for the positions so far. As weights, they would be repeated in every segment."""
    length = graph.node("Cast", total_length, to=TensorProto.FLOAT)
    positions = graph.node("Range", graph.constant(0, np.float32), length, graph.constant(1, np.float32))
    angles = graph.node("Mul", graph.reshape(positions, -1, 1), graph.constant(frequencies, np.float32))
    return [graph.node("Cos", angles), graph.node("Sin", angles)]


def _frequencies(config: Config, head_size: int) -> Floats:
    """Give the angle by which each pair of a head's values turns from one position to the next."""
    # transformers 5 keeps under one key what earlier versions kept under two.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    require({**config, **rope}, partial_rotary_factor=1)
    base = rope.get("rope_theta") or config.get("rope_theta") or 10000
    frequencies: Floats = (float(base) ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return frequencies
    if kind not in ("linear", "llama3"):
        raise Unsupported(f"rope_type = {kind!r}")
    kept_share = np.zeros_like(frequencies)
    if kind == "llama3":  # Only the pairs that turn few times in the original context are slowed.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept_share[:] = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    scaled: Floats = frequencies * (kept_share + (1 - kept_share) / rope["factor"])
    return scaled
