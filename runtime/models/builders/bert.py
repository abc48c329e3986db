"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, as transformers stores them, with heads for sequences and for tokens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tightrope.runtime.models.builders.checkpoint import Config
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import Attention, classify, layer_norm, linear
from tightrope.runtime.models.builders.settings import require

_TOKENS = ["batch", "tokens"]
_MASKED = -1e30  # Far below any score, and yet a sum with one does not overflow.


@dataclass(frozen=True, slots=True)
class _Family:
    """What a family calls its layers and settings, and the few ways in which it differs. The defaults are BERT's."""

    prefix: str  # Before the encoder's tensors, in a checkpoint that has a head.
    pooler: str  # The layer that a sequence's first token goes through, before `classifier`.
    classifier: str = "classifier"
    pooler_activation: str = "Tanh"
    counts_from_padding: bool = False  # Positions start after the id of the padding token.
    takes_token_types: bool = False
    sizes: tuple[str, str, str] = ("hidden_size", "num_attention_heads", "num_hidden_layers")
    layers: str = "encoder.layer"
    attention: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    feed_forward: tuple[str, str] = ("intermediate.dense", "output.dense")


_ROBERTA = _Family("roberta.", "classifier.dense", "classifier.out_proj", counts_from_padding=True)
_FAMILIES = {
    "Bert": _Family("bert.", "bert.pooler.dense", takes_token_types=True),
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "DistilBert": _Family(
        "distilbert.",
        "pre_classifier",
        pooler_activation="Relu",
        sizes=("dim", "n_heads", "n_layers"),
        layers="transformer.layer",
        attention=("q_lin", "k_lin", "v_lin", "out_lin"),
        norms=("sa_layer_norm", "output_layer_norm"),
        feed_forward=("ffn.lin1", "ffn.lin2"),
    ),
}
_SEQUENCES, _TOKEN_CLASSES = "ForSequenceClassification", "ForTokenClassification"
# A checkpoint from pretraining is used for its encoder, as transformers' AutoModel does.
_HEADS = ("Model", "ForMaskedLM", _SEQUENCES, _TOKEN_CLASSES)
ARCHITECTURES = {name + head: (family, head) for name, family in _FAMILIES.items() for head in _HEADS}


def build(graph: GraphBuilder, config: Config) -> None:
    """Add the whole model. It gives `logits` if it has a head, and otherwise `last_hidden_state`."""
    require(config, hidden_act="gelu", activation="gelu", position_embedding_type="absolute", is_decoder=False)
    family, head = ARCHITECTURES[config["architectures"][0]]
    width, heads, depth = (config[key] for key in family.sizes)
    epsilon = config.get("layer_norm_eps", 1e-12)
    prefix = "" if "embeddings.word_embeddings.weight" in graph.checkpoint else family.prefix
    ids, mask = (graph.input(name, _TOKENS, TensorProto.INT64) for name in ("input_ids", "attention_mask"))
    x = _embed(graph, ids, f"{prefix}embeddings", family, config)
    x = layer_norm(graph, x, f"{prefix}embeddings.LayerNorm", epsilon)
    hidden = _hiding_scores(graph, mask)
    for index in range(depth):
        name = f"{prefix}{family.layers}.{index}"
        query, key, value, output = (f"{name}.attention.{part}" for part in family.attention)
        queries = x
        if head == _SEQUENCES and index == depth - 1:
            # The classifier reads only the first token, so the others serve here only as keys and values.
            queries = graph.node("Gather", x, graph.constant([0]), axis=1)
        y = Attention(query, key, value, output, width, heads).apply(graph, queries, x, x, mask=hidden)
        x = layer_norm(graph, graph.node("Add", y, queries), f"{name}.{family.norms[0]}", epsilon)
        widen, narrow = family.feed_forward
        y = linear(graph, graph.node("Gelu", linear(graph, x, f"{name}.{widen}")), f"{name}.{narrow}")
        x = layer_norm(graph, graph.node("Add", y, x), f"{name}.{family.norms[1]}", epsilon)

    if head == _SEQUENCES:
        pooled = linear(graph, graph.node("Flatten", x), family.pooler)
        classify(graph, graph.node(family.pooler_activation, pooled), family.classifier)
    elif head == _TOKEN_CLASSES:
        linear(graph, x, "classifier")
        graph.output("logits", [*_TOKENS, len(graph.checkpoint.read("classifier.bias"))])
    else:
        graph.output("last_hidden_state", [*_TOKENS, width])


def _embed(graph: GraphBuilder, ids: str, name: str, family: _Family, config: Config) -> str:
    """Add the sum of each token's vectors: for its word, its position, and which text of a pair it is in."""
    x = graph.node("Gather", graph.stored(f"{name}.word_embeddings.weight"), ids)
    positions = graph.checkpoint.read(f"{name}.position_embeddings.weight")
    types = f"{name}.token_type_embeddings.weight"
    if family.takes_token_types:
        type_ids = graph.input("token_type_ids", _TOKENS, TensorProto.INT64)
        x = graph.node("Add", x, graph.node("Gather", graph.stored(types), type_ids))
    elif types in graph.checkpoint:
        positions += graph.checkpoint.read(types)[0]
    if family.counts_from_padding:
        # transformers gives padding a position of its own. That changes only the padding's results.
        positions = positions[config.get("pad_token_id", 1) + 1 :]
    count = graph.node("Gather", graph.node("Shape", ids), graph.constant(1))
    places = graph.node("Range", graph.constant(0), count, graph.constant(1))
    table = graph.weight(f"{name}.position_embeddings.weight", positions)
    return graph.node("Add", x, graph.node("Gather", table, places))


def _hiding_scores(graph: GraphBuilder, mask: str) -> str:
    """Add what keeps attention off the padding when it is added to the scores, as [batch, 1, 1, tokens]."""
    is_padding = graph.node("Sub", graph.constant(1, np.float32), graph.node("Cast", mask, to=TensorProto.FLOAT))
    scores = graph.node("Mul", is_padding, graph.constant(_MASKED, np.float32))
    return graph.node("Unsqueeze", scores, graph.constant([1, 2]))
