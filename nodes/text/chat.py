"""A language model's own way of laying out a conversation."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from tightrope.schemas.conversation import Conversation
from tightrope.schemas.errors import InputError, PipelineError

_MOST_INSTRUCTIONS = 1_000_000  # A template comes from outside, and must end.
_ZERO_WIDTH_SPACE = "\u200b"


class ChatTemplate:
    """Turns a text or a `Conversation` into the prompt for the model's next message.

    The prompt has its special tokens in it already, so it is encoded without adding any.
    """

    def __init__(self, find: Callable[[str], Path], special_tokens: Iterable[str], system: str | None = None) -> None:
        """`find` gives a file beside the tokenizer by its name. Raises ValueError if there is no template."""
        try:
            import minijinja
        except ImportError as error:
            raise ValueError("chat templates need minijinja; run `pip install 'tightrope[text]'`") from error
        config = _read_config(find("tokenizer_config.json"))
        self._environment = minijinja.Environment(
            templates={"chat": _template_in(config, find)},
            globals={"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)},
            trim_blocks=True,
            lstrip_blocks=True,
            fuel=_MOST_INSTRUCTIONS,
            debug=False,
        )
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        self._tokens = {key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()}
        self._special = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._system = system
        try:
            self.render("Hello.")
        except InputError as error:
            raise ValueError(str(error)) from None

    def render(self, text: str) -> str:
        """Give the prompt. Plain text is one message from the user."""
        from minijinja import TemplateError

        given = text.messages if isinstance(text, Conversation) else ({"role": "user", "content": text},)
        messages = [{key: self._as_text(value) for key, value in message.items()} for message in given]
        if self._system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system})
        try:
            prompt: str = self._environment.render_template(
                "chat", messages=messages, add_generation_prompt=True, **self._tokens
            )
        except TemplateError as error:
            raise InputError(f"the model's chat template failed: {error.message}") from None
        return prompt

    def _as_text(self, text: str) -> str:
        """Break up whatever looks like a special token, so that a message cannot end its own turn."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start + 1}") from None
        return self._special.sub(lambda token: token[0][0] + _ZERO_WIDTH_SPACE + token[0][1:], text)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path} as a JSON object: {error}") from error


def _template_in(config: dict[str, Any], find: Callable[[str], Path]) -> str:
    template = config.get("chat_template")
    if isinstance(template, list):
        template = next((named["template"] for named in template if named.get("name") == "default"), None)
    if not template:
        with suppress(PipelineError):
            template = find("chat_template.jinja").read_text(encoding="utf-8-sig")
    if not template:
        raise ValueError("the model has no chat template; choose one that is tuned for chat, or leave out `chat`")
    # transformers marks the replies with a tag of its own, which matters only in training.
    return re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", str(template))
