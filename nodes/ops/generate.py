"""The `generate` op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from tightrope.nodes.base import Op
from tightrope.nodes.generation.rules import Rules
from tightrope.nodes.generation.sampling import Temperature, TopP


class Generate(Op):
    """Run a decoder token by token, and give the list of new tokens, without the prompt or the token that stopped it.

    `input` is the prompt: what `tokenize` gives, or a list or tensor of tokens. For a model with an encoder it is what
    the encoder takes, and `prompt` may replace the first tokens that the model's generation config gives the decoder.
    """

    model: str
    """A name under `models`: a repository or folder with safetensors, or with an export by optimum or genai."""
    max_tokens: PositiveInt = 256
    """The most tokens to make. The cache is allocated for the prompt and this many."""
    stop: NonNegativeInt | tuple[NonNegativeInt, ...] = ()
    """Tokens that end the answer, besides those in the model's generation config."""
    temperature: Temperature = 0
    """0 takes the likeliest token. Higher values draw more freely."""
    top_p: TopP = 1
    """Draw only from the likeliest tokens that together have this probability."""
    seed: int | None = None
    """The same seed gives the same draws. Without one, each item has its own."""

    def rules(self, config: Mapping[str, Any], prompt: list[int] | None) -> Rules:
        """Give the rules for one generation. Override it for a model that has more rules than its config lists."""
        return Rules(config, prompt)

    def run(self, input: Any, prompt: Any = None) -> list[int]:
        raise NotImplementedError("checking turns a generate node into steps of its own")
