"""ResNet, as timm and transformers store it."""

from __future__ import annotations

from collections.abc import Sequence

from tightrope.runtime.models.builders.checkpoint import Config
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.layers import classify, conv_norm
from tightrope.runtime.models.builders.settings import require

# Convolutions in a block, and blocks in each stage.
TIMM_LAYOUTS = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}

_ConvNorm = tuple[str, str]


def build_timm(graph: GraphBuilder, config: Config) -> None:
    """Add a whole classifier from a timm checkpoint."""
    require(config, global_pool="avg", model_args={})
    channels = graph.checkpoint.read("conv1.weight").shape[1]
    _head(graph, timm_trunk(graph, graph.pixels(channels), "", config["architecture"]), "fc")


def build_transformers(graph: GraphBuilder, config: Config) -> None:
    """Add a whole classifier from a transformers checkpoint."""
    pixels = graph.pixels(config.get("num_channels", 3))
    _head(graph, transformers_trunk(graph, pixels, "resnet.", config), "classifier.1")


def timm_trunk(graph: GraphBuilder, x: str, prefix: str, architecture: str) -> str:
    """Add everything up to the last feature map, from weights with the names that timm gives them."""
    convs, depths = TIMM_LAYOUTS[architecture]
    x = _stem(graph, x, (f"{prefix}conv1", f"{prefix}bn1"))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name = f"{prefix}layer{stage + 1}.{index}"
            path = [(f"{name}.conv{number}", f"{name}.bn{number}") for number in range(1, convs + 1)]
            x = _block(graph, x, path, (f"{name}.downsample.0", f"{name}.downsample.1"), stage > 0 and index == 0)
    return x


def transformers_trunk(graph: GraphBuilder, x: str, prefix: str, config: Config) -> str:
    """Add everything up to the last feature map, from weights with the names that transformers gives them."""
    require(config, hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False)

    def layer(name: str) -> _ConvNorm:
        return f"{prefix}{name}.convolution", f"{prefix}{name}.normalization"

    convs = 2 if config.get("layer_type") == "basic" else 3
    x = _stem(graph, x, layer("embedder.embedder"))
    for stage, depth in enumerate(config.get("depths", (3, 4, 6, 3))):
        for index in range(depth):
            name = f"encoder.stages.{stage}.layers.{index}"
            path = [layer(f"{name}.layer.{number}") for number in range(convs)]
            x = _block(graph, x, path, layer(f"{name}.shortcut"), stage > 0 and index == 0)
    return x


def _stem(graph: GraphBuilder, x: str, layer: _ConvNorm) -> str:
    x = graph.node("Relu", conv_norm(graph, x, *layer, stride=2))
    return graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def _block(graph: GraphBuilder, x: str, path: Sequence[_ConvNorm], shortcut: _ConvNorm, halve: bool) -> str:
    """Add a residual block. `halve` halves its feature map's height and width."""
    stride = 2 if halve else 1
    *first, strided, last = path
    y = x
    for layer in first:
        y = graph.node("Relu", conv_norm(graph, y, *layer))
    y = graph.node("Relu", conv_norm(graph, y, *strided, stride))
    if f"{shortcut[0]}.weight" in graph.checkpoint:
        x = conv_norm(graph, x, *shortcut, stride)
    return graph.node("Relu", graph.node("Add", conv_norm(graph, y, *last), x))


def _head(graph: GraphBuilder, x: str, name: str) -> None:
    classify(graph, graph.node("Flatten", graph.node("GlobalAveragePool", x)), name)
