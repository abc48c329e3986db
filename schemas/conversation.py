"""A chat's messages, in a form that a `text` input takes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Self

from tightrope.schemas.errors import InputError


class Conversation(str):
    """Messages, each with a `role` and a `content`, for `tokenize` with `chat`. To any other op it is their text."""

    messages: tuple[dict[str, str], ...]

    def __new__(cls, messages: Iterable[Mapping[str, str]]) -> Self:
        kept = []
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError(f"message {number} needs a `role` and a `content`, both of them text")
            kept.append({"role": message["role"], "content": message["content"]})
        if not kept:
            raise InputError("a conversation needs at least one message")
        conversation = super().__new__(cls, "\n".join(message["content"] for message in kept))
        conversation.messages = tuple(kept)
        return conversation

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return type(self), (self.messages,)

    def __sizeof__(self) -> int:
        return 2 * super().__sizeof__() + sum(map(sys.getsizeof, self.messages))
