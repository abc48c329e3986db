"""Choosing the builder for a config.json, and running it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from onnx.shape_inference import InferenceError

from tightrope.runtime.models.builders import bert, detr, dinov2, llama, resnet, vit, whisper
from tightrope.runtime.models.builders.checkpoint import Checkpoint, Config
from tightrope.runtime.models.builders.graph import GraphBuilder
from tightrope.runtime.models.builders.settings import Unsupported
from tightrope.schemas.errors import PipelineError

Builder = Callable[[GraphBuilder, Config], None]

_BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(resnet.TIMM_LAYOUTS, resnet.build_timm),
    "ResNetForImageClassification": resnet.build_transformers,
    "ViTForImageClassification": vit.build,
    "Dinov2Model": dinov2.build,
    "DetrForObjectDetection": detr.build,
    **dict.fromkeys(bert.ARCHITECTURES, bert.build),
    "WhisperForConditionalGeneration": whisper.build_decoder,
    **dict.fromkeys(llama.ARCHITECTURES, llama.build),
}
_ENCODERS: dict[Builder, Builder] = {whisper.build_decoder: whisper.build_encoder}  # By the decoder's builder.


def choose_builder(config: Config) -> Builder:
    """Give the builder for the architecture that config.json names, or raise Unsupported."""
    # timm writes the first key, and transformers the second.
    named = config.get("architecture") or config.get("architectures") or config.get("model_type")
    name = str(named[0] if isinstance(named, list) else named)
    if name not in _BUILDERS:
        raise Unsupported(f"the architecture {name!r} (only {', '.join(_BUILDERS)})")
    return _BUILDERS[name]


def write_onnx(builder: Builder, config: Config, checkpoint: Checkpoint, folder: Path) -> Path:
    """Write the model and its weights into `folder`, and return the model's path.

    Of an encoder and a decoder, the model is the decoder, and encoder_model.onnx lies beside it.
    """
    if builder in _ENCODERS:
        _write_graph(_ENCODERS[builder], config, checkpoint, folder / "encoder_model.onnx")
    return _write_graph(builder, config, checkpoint, folder / "model.onnx")


def _write_graph(builder: Builder, config: Config, checkpoint: Checkpoint, path: Path) -> Path:
    with path.with_name(f"{path.name}_data").open("wb") as weights_file:
        graph = GraphBuilder(checkpoint, weights_file)
        try:
            builder(graph, config)
            model = graph.to_model()
        except KeyError as error:
            raise PipelineError(f"config.json lacks the setting {error}") from error
        except (InferenceError, ValueError, TypeError, ZeroDivisionError) as error:
            cause = str(error).partition("\n")[0]
            raise PipelineError(f"config.json does not describe these weights: {cause}") from error
    path.write_bytes(model.SerializeToString())
    return path
