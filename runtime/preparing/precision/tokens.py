"""The int8 copies of a generative model, and how their tokens are compared with the original's."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from tightrope.nodes.input_kind import InputKind
from tightrope.runtime import cache
from tightrope.runtime.backends.identity import cpu_identity
from tightrope.runtime.graph.steps import ModelUse
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.preparing.precision.processor import sums_can_overflow
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.audio import RecordingType
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.types import TextType

BLOCKS = (None, 32)  # How many weights share a scale, the fastest first. None stands for a whole column.
MOST_TOKENS = 40  # Of each answer that is compared.

_LEAST_SHARE = 0.95  # A transcript may differ in a comma. An answer that takes another turn differs in far more.
# The recordings are these texts, as the built-in `speak` says them.
_TEXTS = (
    "My neighbor planted six apple trees last October. How long will it take before they bear any fruit?",
    "Write a short note to Doctor Evans, and tell her that the meeting on Thursday has been moved to the library.",
    "Explain how a bicycle stays upright, in words that a child of seven could understand.",
)
_RECORDINGS = Path(__file__).with_name("recordings")
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class TokenAgreement:
    """How many tokens two runs of the same items have in common, in order."""

    same: int
    total: int

    @classmethod
    def of(cls, original: Sequence[Sequence[int]], other: Sequence[Sequence[int]]) -> TokenAgreement:
        """Compare the tokens of each item."""
        pairs = list(zip(original, other, strict=True))
        matches = (SequenceMatcher(None, *pair, autojunk=False).get_matching_blocks() for pair in pairs)
        same = sum(block.size for blocks in matches for block in blocks)
        return cls(same, sum(max(map(len, pair)) for pair in pairs))

    @property
    def is_close(self) -> bool:
        return self.same >= _LEAST_SHARE * self.total

    def __str__(self) -> str:
        return f"{self.same} of {self.total} tokens are the original's"


def describe(block: int | None) -> str:
    return "a scale for each column" if block is None else f"a scale for every {block} weights"


def sample_items(kinds: Mapping[str, InputKind]) -> list[dict[str, Any]] | None:
    """Give a few items for a pipeline that takes only text and audio, or else None."""
    samples: dict[str, Sequence[Any]] = {}
    for name, kind in kinds.items():
        if isinstance(kind.declared_type(), TextType):
            samples[name] = _TEXTS
        elif isinstance(kind.declared_type(), RecordingType):
            samples[name] = sorted(_RECORDINGS.glob("*.ogg"))
        else:
            return None
    return [dict(zip(samples, values, strict=True)) for values in zip(*samples.values(), strict=True)]


def copy_key(use: ModelUse, block: int | None) -> str:
    """Give the key that a part's int8 copy has in the cache."""
    return cache.key_of(content_digest(use.source), "weights", block, cpu_identity())


def make_copy(use: ModelUse, block: int | None) -> None:
    """Put a part's int8 copy in the cache, unless it is there."""
    key, doing = copy_key(use, block), f"quantising {use.source.file.label}"
    while not cache.find("int8", key):  # Nothing holds the entry between the child's end and this.
        _log.info("%s, with %s (once; it is kept in the cache)", doing, describe(block))
        call_in_child(doing, _write_copy, use.source.file, key, block, 7 if sums_can_overflow() else 8)


def _write_copy(file: ModelFile, key: str, block: int | None, bits: int) -> None:
    from tightrope.runtime.preparing.precision.weights_in_8_bits import write_copy

    write_copy(file, key, block, bits)
