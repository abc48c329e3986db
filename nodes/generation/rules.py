"""How a generation opens, and which tokens it may not choose, as the model's generation config has it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array


def token_ids(stated: Any) -> list[int]:
    """Give the tokens of a config's entry, which may be null, one token or a list."""
    if stated is None:
        return []
    return list(stated) if isinstance(stated, list | tuple) else [stated]


class Rules:
    """The rules of one generation. A subclass may keep state, since each generation gets its own.

    `opening` is what the decoder is fed before its answer. An entry that is a sequence is left to the model, which
    takes the likeliest of those tokens.
    """

    def __init__(self, config: Mapping[str, Any], prompt: list[int] | None) -> None:
        self.config = config
        self.opening: list[int | Sequence[int]] = _default_opening(config) if prompt is None else list(prompt)
        self._suppressed = np.array(token_ids(config.get("suppress_tokens")), np.int64)
        self._suppressed_first = np.array(token_ids(config.get("begin_suppress_tokens")), np.int64)
        self._forced_first = config.get("forced_bos_token_id")

    def restrict(self, scores: Array, opened: list[int], made: list[int]) -> None:
        """Change the scores before a choice. `opened` is the part of the opening that is settled; `made` follows it."""
        if len(opened) < len(self.opening):
            return
        scores[self._suppressed[self._suppressed < len(scores)]] = -np.inf
        if made:
            return
        scores[self._suppressed_first[self._suppressed_first < len(scores)]] = -np.inf
        if self._forced_first is not None:
            scores[:] = -np.inf
            scores[self._forced_first] = 0


def _default_opening(config: Mapping[str, Any]) -> list[int | Sequence[int]]:
    """Give the decoder's start token, and those that the config forces after it."""
    starts = token_ids(config.get("decoder_start_token_id")) or token_ids(config.get("bos_token_id"))
    if not starts:
        raise InputError("the model's config has no `decoder_start_token_id`; wire the first tokens to `prompt`")
    opening: list[int | Sequence[int]] = [starts[0]]
    languages = sorted((config.get("lang_to_id") or {}).values())
    for position, token in config.get("forced_decoder_ids") or ():
        if position != len(opening) or (token is None and not languages):
            break
        opening.append(languages if token is None else token)
    no_timestamps = config.get("no_timestamps_token_id")
    if no_timestamps is not None and no_timestamps not in opening:
        opening.append(no_timestamps)
    return opening
