"""Turning tokens back into text, in a thirtieth of the memory of a loaded tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tightrope.nodes.base import RequireRoom
from tightrope.nodes.labels.names import Names

_BYTES_PER_FILE_BYTE = 12  # While its JSON is parsed.


class Vocabulary:
    """The tokens of a tokenizer.json, without the special ones, and its rules for joining them."""

    def __init__(self, path: Path, require_room: RequireRoom) -> None:
        """Read the file, or raise ValueError."""
        try:
            from tokenizers import CompiledTokenizer  # noqa: F401 (earlier releases lack it)
        except ImportError as error:
            raise ValueError("needs tokenizers 1.0 or later; run `pip install 'tightrope[text]'`") from error
        try:
            require_room(_BYTES_PER_FILE_BYTE * path.stat().st_size, str(path))
            self._decoder, self._tokens = _read(path)
            self.text_of(range(len(self._tokens))[:8])
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a tokenizer.json in UTF-8: {error}") from error

    def text_of(self, ids: Iterable[int]) -> str:
        """Give the text for some tokens. Special ones, and numbers that stand for none, are left out."""
        from tokenizers import Tokenizer

        tokens = [token for number in ids if 0 <= number < len(self._tokens) and (token := self._tokens[number])]
        if not tokens:
            return ""
        # The library decodes only through a tokenizer, and one with just these tokens takes a moment to make.
        numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
        model = {"type": "WordLevel", "vocab": numbers, "unk_token": tokens[0]}
        description = f'{{"version": "1.0", "decoder": {self._decoder}, "model": {json.dumps(model)}}}'
        text: str = Tokenizer.from_str(description).compile().decode([numbers[token] for token in tokens])
        return text


def _read(path: Path) -> tuple[str, Names]:
    """Give the decoder as JSON, since any object that was kept would pin the memory around it."""
    description: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
    listed = description["model"]["vocab"]
    if isinstance(listed, dict):
        tokens = {number: token for token, number in listed.items()}
    else:
        tokens = {number: token for number, (token, _) in enumerate(listed)}
    for added in description.get("added_tokens") or ():
        tokens[added["id"]] = "" if added.get("special") else added["content"]
    return json.dumps(description.get("decoder")), Names.from_entries(tokens.items())
