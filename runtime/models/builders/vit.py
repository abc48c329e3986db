"""The Vision Transformer classifier, as transformers stores it."""

from __future__ import annotations

from tightrope.runtime.models.builders.checkpoint import Config, Floats
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import Attention, affine, classify, layer_norm, linear
from tightrope.runtime.models.builders.settings import require


def build(graph: GraphBuilder, config: Config) -> None:
    """Add the whole classifier, for images of the size that config.json states."""
    require(config, hidden_act="gelu")
    epsilon, depth = config.get("layer_norm_eps", 1e-12), config["num_hidden_layers"]
    size = config["image_size"]
    height, width = size if isinstance(size, list) else (size, size)
    x = embed(graph, "vit.embeddings", graph.checkpoint.read("vit.embeddings.position_embeddings"), height, width)
    for index in range(depth):
        name = f"vit.encoder.layer.{index}"
        queries = normed = layer_norm(graph, x, f"{name}.layernorm_before", epsilon)
        if index == depth - 1:
            # The classifier reads only the class token, so the others serve here only as keys and values.
            x = graph.node("Gather", x, graph.constant([0]), axis=1)
            queries = graph.node("Gather", normed, graph.constant([0]), axis=1)
        x = graph.node("Add", x, attention(name, config).apply(graph, queries, normed, normed))
        y = linear(graph, layer_norm(graph, x, f"{name}.layernorm_after", epsilon), f"{name}.intermediate.dense")
        x = graph.node("Add", x, linear(graph, graph.node("Gelu", y), f"{name}.output.dense"))
    classify(graph, graph.node("Flatten", layer_norm(graph, x, "vit.layernorm", epsilon)), "classifier")


def embed(graph: GraphBuilder, name: str, positions: Floats, height: int, width: int) -> str:
    """Add the model's input, and the layers that turn it into the class token and one token for each patch."""
    read, projection = graph.checkpoint.read, f"{name}.patch_embeddings.projection"
    kernel = read(f"{projection}.weight")
    features, channels, patch_height, patch_width = kernel.shape
    rows, columns = height // patch_height, width // patch_width
    x = graph.pixels(channels, height, width)
    if (height, width) != (rows * patch_height, columns * patch_width):
        ends = [rows * patch_height, columns * patch_width]
        x = graph.node("Slice", x, graph.constant([0, 0]), graph.constant(ends), graph.constant([2, 3]))
    # Patches do not overlap, so the convolution is one matrix product, whose rows are the tokens.
    x = graph.reshape(x, 0, channels, rows, patch_height, columns, patch_width)
    x = graph.reshape(graph.node("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), 0, rows * columns, kernel[0].size)
    x = affine(graph, x, projection, kernel.reshape(features, -1), None)
    # A row of zeros in front becomes the class token, with no need to know the size of the batch.
    x = graph.node("Pad", x, graph.constant([0, 1, 0, 0, 0, 0]))
    positions[:, :1] += read(f"{name}.cls_token")
    positions[:, 1:] += read(f"{projection}.bias")
    return graph.node("Add", x, graph.weight(f"{name}.position_embeddings", positions))


def attention(layer: str, config: Config) -> Attention:
    """Describe the attention of the encoder layer whose prefix is `layer`."""
    query, key, value = (f"{layer}.attention.attention.{part}" for part in ("query", "key", "value"))
    output = f"{layer}.attention.output.dense"
    return Attention(query, key, value, output, config["hidden_size"], config["num_attention_heads"])
