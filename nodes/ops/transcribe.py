"""The `transcribe` op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tightrope.nodes.generation.rules import Rules, token_ids
from tightrope.nodes.ops.generate import Generate
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array


class Transcribe(Generate):
    """`generate` for Whisper: turn `log_mel`'s spectrogram into tokens. Where it hears no speech, it gives none."""

    language: str | None = None
    """The language that is spoken, as a code such as `en` or `de`. By default the model detects it."""
    translate: bool = False
    """Give English, whatever is spoken."""

    def rules(self, config: Mapping[str, Any], prompt: list[int] | None) -> Rules:
        if "no_timestamps_token_id" not in config:
            raise InputError(f"model {self.model!r} has no generation_config.json of Whisper's; use `generate` for it")
        rules = _WhisperRules(config, prompt)
        if prompt is None:
            rules.opening = [config["decoder_start_token_id"], *self._choices(config)]
        return rules

    def _choices(self, config: Mapping[str, Any]) -> list[int | Sequence[int]]:
        """Give the opening after the start token. Its first entry is a list, so that the scores there are seen."""
        no_timestamps = config["no_timestamps_token_id"]
        languages = {name.strip("<|>"): token for name, token in (config.get("lang_to_id") or {}).items()}
        if not languages or not config.get("is_multilingual", True):
            if self.language not in (None, "en"):
                raise InputError(f"model {self.model!r} knows only English, not {self.language!r}")
            return [[no_timestamps]]
        if self.language is not None and self.language not in languages:
            raise InputError(f"there is no language {self.language!r}; the codes are {', '.join(sorted(languages))}")
        allowed = sorted(languages.values()) if self.language is None else [languages[self.language]]
        return [allowed, config["task_to_id"]["translate" if self.translate else "transcribe"], no_timestamps]


class _WhisperRules(Rules):
    """Whisper writes something even for noise. So it is stopped if it expects no speech and has no clear first word."""

    _expects_no_speech = False

    def restrict(self, scores: Array, opened: list[int], made: list[int]) -> None:
        no_timestamps, end = self.config["no_timestamps_token_id"], token_ids(self.config["eos_token_id"])[0]
        if len(opened) == 1:
            self._expects_no_speech = _is_likelier_than_not(scores, no_timestamps - 1)  # That token says "no speech".
        super().restrict(scores, opened, made)
        if len(opened) < len(self.opening):
            return
        scores[end + 1 :] = -np.inf  # Only special tokens and timestamps follow the end token.
        if not made and self._expects_no_speech and not _is_likelier_than_not(scores, int(scores.argmax())):
            scores[:] = -np.inf
            scores[end] = 0


def _is_likelier_than_not(scores: Array, token: int) -> bool:
    shares = np.exp(scores - scores.max())
    return bool(shares[token] > shares.sum() / 2)
