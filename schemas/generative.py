"""A model that generates tokens, as `generate` runs it: a decoder, and the parts that run once before it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightrope.schemas.facts import Source

# The parts, in the order in which they run. `cross` makes the cross-attention's keys and values.
ENCODER, CROSS, DECODER = "encoder", "cross", "decoder"

# The decoder's inputs that are made anew for each turn, and the output that tokens are chosen from.
TOKENS, EMBEDDINGS, MASK = "input_ids", "inputs_embeds", "attention_mask"
POSITIONS = ("position_ids", "cache_position")
TURN_INPUTS = (TOKENS, EMBEDDINGS, MASK, *POSITIONS)
LOGITS = "logits"

FILES_KEY = "files"  # Under it, a signature's metadata has the repository or folder with the model's tokenizer.


@dataclass(frozen=True, slots=True)
class EmbeddingTable:
    """A table with a row for each token. It stays in its file, and each turn reads the rows that it needs."""

    file: str
    offset: int
    rows: int
    width: int
    dtype: str


@dataclass(frozen=True, slots=True)
class DecoderLayout:
    """What running a decoder needs to know besides its signature."""

    present: Mapping[str, str]  # For each input of the cache, the output that is its next value.
    shares_buffer: bool  # Past and present are one buffer of full length, and the mask says how much of it is filled.
    vocabulary: int
    context: int | None  # The most tokens that it takes, prompt and answer together.
    embeddings: EmbeddingTable | None = None
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)  # Its generation config.


@dataclass(frozen=True, slots=True)
class GenerativeSource:
    """A generative model that has been found and inspected."""

    parts: Mapping[str, Source]
    layout: DecoderLayout
    files: str
    layout_file: Path  # It holds the generation config, so it counts in a pipeline's fingerprint.


def source_of(name: str, available: Mapping[str, object]) -> str | None:
    """Give the tensor of an earlier part that feeds the input `name`, if there is one."""
    aliases = {"encoder_hidden_states": "last_hidden_state", "encoder_attention_mask": MASK}
    candidates = (name, aliases.get(name), name.replace("past_key_values", "present"))
    return next((candidate for candidate in candidates if candidate and candidate in available), None)
