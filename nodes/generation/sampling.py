"""Chooses a token from its scores, and holds what one item says about that."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tightrope.schemas.errors import InputError
from tightrope.schemas.validation import problems_from
from tightrope.schemas.values import Array

Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TopP = Annotated[float, Field(gt=0, le=1)]

BYTES_PER_SCORE = 48  # What choosing takes for each token of the vocabulary: the scores, their order and their sums.


class Sampling(BaseModel):
    """Settings that one item puts in place of those of its `generate` nodes. `max_tokens` can only lower theirs."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    max_tokens: PositiveInt | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: int | None = None


def checked_sampling(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the settings that are not null, or raise InputError."""
    try:
        return Sampling.model_validate(given).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = problems_from(error, Sampling)[0]
        raise InputError(f"{'.'.join(map(str, ('sampling', *problem.path)))}: {problem.message}") from None


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that one `generate` node took and made for an item. In a loop, they are summed."""

    node: str
    prompt_tokens: int
    new_tokens: int
    reached_limit: bool
    """It was ended by `max_tokens` or the model's context, and not by a stop token."""


@dataclass(slots=True)
class Request:
    """What the generations of one item share. It outlives an attempt, so an item that starts again says the same."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(8)))
    usage: dict[str, Usage] = field(default_factory=dict)
    answers: dict[str, list[int]] = field(default_factory=dict)  # By node: the tokens that may have been given out.
    begun: Counter[str] = field(default_factory=Counter)  # By node.

    def begin_attempt(self) -> None:
        self.usage.clear()
        self.begun.clear()

    def next_seed(self, node: str) -> int:
        """Give a seed for a node that states none. Each element of a loop gets another."""
        self.begun[node] += 1
        return self.seed + self.begun[node]

    def count(self, usage: Usage) -> None:
        before = self.usage.get(usage.node, Usage(usage.node, 0, 0, False))
        self.usage[usage.node] = Usage(
            usage.node,
            before.prompt_tokens + usage.prompt_tokens,
            before.new_tokens + usage.new_tokens,
            before.reached_limit or usage.reached_limit,
        )


def choose(scores: Array, temperature: float, top_p: float, seed: int, position: int) -> int:
    """Give the likeliest token if the temperature is 0, or else a draw that depends only on the seed and position."""
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        raise InputError("the model's scores hold NaN or infinity, or allow no token")
    if not temperature:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((scores.astype(np.float64) - scores[best]) / temperature)
    order = None
    if top_p < 1:
        order = np.argsort(-weights, kind="stable")
        weights = weights[order]
    totals = np.cumsum(weights)
    last = int(np.searchsorted(totals, top_p * totals[-1]))
    draw = random.Random(f"{seed}/{position}").random() * totals[last]
    index = min(last, int(np.searchsorted(totals, draw, side="right")))
    return index if order is None else int(order[index])
