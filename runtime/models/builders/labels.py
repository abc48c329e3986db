"""The class names in a model's config.json."""

from __future__ import annotations

from importlib import resources

from tightrope.runtime.models.builders.checkpoint import Config
from tightrope.schemas.errors import PipelineError

_MAX_CLASSES = 1_000_000


def read_labels(config: Config) -> tuple[str, ...]:
    """Give the names by class index, or () if there are none. A class that has no name is called by its index."""
    timm = config.get("pretrained_cfg") or {}
    names = config.get("label_names") or timm.get("label_names") or config.get("id2label")
    if not names:
        if "architecture" in config and config.get("num_classes") == 1000:
            return tuple(resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines())
        return ()
    if isinstance(names, list):
        return tuple(map(str, names))
    if not isinstance(names, dict) or not all(key.isdecimal() and int(key) < _MAX_CLASSES for key in names):
        raise PipelineError(f"the labels in config.json must be a list, or map indexes below {_MAX_CLASSES} to names")
    return tuple(str(names.get(str(index), index)) for index in range(max(map(int, names)) + 1))
