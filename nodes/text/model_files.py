"""The files that are published beside a model."""

from __future__ import annotations

from tightrope.nodes.base import Context, UnknownModel


def file_of_model(context: Context, model: str | None, name: str) -> str:
    """Give the place of a file beside `model`, or else beside the model that the node's input comes from."""
    if model is not None and model not in context.models:
        raise UnknownModel(model, context.models)
    signature = context.upstream if model is None else context.models[model]
    if signature is None or "files" not in signature.metadata:
        raise ValueError(f"give `file`, the {name}; or `model`, the name of a model that `generate` runs")
    return f"{signature.metadata['files']}/{name}"
