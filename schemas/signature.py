"""What a model takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightrope.schemas.types import TensorType


@dataclass(frozen=True, slots=True)
class Signature:
    """A model's tensors by name, in the model's own order. Reading it reads no weights."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    weight_bytes: int = 0
    labels: tuple[str, ...] = field(default=(), repr=False)  # From the model's config, where it has them.
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    entries: tuple[str, ...] = ()  # The models in a packed file. If several and none is chosen, it has no tensors.
    # It quantises tensors as it runs, by ranges that it takes over the whole batch.
    is_dynamically_quantised: bool = field(default=False, repr=False)
    # Where the pipeline found the model, as a full path or a hub reference, for ops that read files beside it.
    location: str = field(default="", repr=False, compare=False)
