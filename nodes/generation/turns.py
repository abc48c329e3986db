"""The ops that checking makes a `generate` node from. Users never name them.

    begin -> new cache -> repeat(feed -> the decoder -> pick)

A turn feeds the decoder the tokens that it has not seen: a part of the prompt, or the token that was picked last. So a
long prompt takes no more work memory than a short one. Unlike other ops, these change the `Generation` that they share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.nodes.base import Contract, Mismatch, Op
from tightrope.nodes.generation.cache import Cache, with_length
from tightrope.nodes.generation.rules import Rules, token_ids
from tightrope.nodes.generation.sampling import BYTES_PER_SCORE, Request, Usage, choose
from tightrope.nodes.ops.generate import Generate
from tightrope.nodes.tensors import as_tensor
from tightrope.schemas.errors import InputError
from tightrope.schemas.generative import (
    EMBEDDINGS,
    LOGITS,
    MASK,
    TOKENS,
    TURN_INPUTS,
    DecoderLayout,
    EmbeddingTable,
)
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, RecordType, TensorType, TextType, Type, plain_shape
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array, Record, Typed, type_of

_MOST_TOKENS_IN_A_TURN = 64
_MOST_LOGITS_BYTES = 4 * MiB  # A decoder that scores every position is fed fewer tokens in a turn.
_TYPICAL_PROMPT = 64  # A longer one takes its room when it comes.
_PLANNED_MULTIPLE = 64  # So that a small change of `max_tokens` does not have the model measured again.
_MOST_PROMPT_TOKENS = 1 << 20  # For a model that states no context.
_SMALL_BYTES = 64 * KiB


@dataclass(frozen=True)
class Decoding:
    """All that is fixed about one `generate` node."""

    node: str
    op: Generate
    layout: DecoderLayout
    signature: Signature  # The decoder's.
    typical_prompt: int | None  # The prompt's length, if the pipeline fixes it.
    runs_once: bool  # It is in no loop, so an item has one answer from it.

    @cached_property
    def planned_length(self) -> int:
        length = (self.typical_prompt or _TYPICAL_PROMPT) + self.op.max_tokens
        rounded = _PLANNED_MULTIPLE * math.ceil(length / _PLANNED_MULTIPLE)
        return min(rounded, self.layout.context or rounded)

    @cached_property
    def tokens_in_a_turn(self) -> int:
        fed = self.signature.inputs.get(TOKENS) or self.signature.inputs[EMBEDDINGS]
        if _length_of(fed) == 1:
            return 1
        most = min(_MOST_TOKENS_IN_A_TURN, max(1, self.planned_length // 2))
        if _length_of(self.signature.outputs[LOGITS]) == 1:
            return most
        return max(1, min(most, _MOST_LOGITS_BYTES // (4 * self.layout.vocabulary)))

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(token_ids(self.op.stop) + token_ids(self.layout.config.get("eos_token_id")))

    def cache_types(self, length: int) -> dict[str, TensorType]:
        return {name: with_length(self.signature.inputs[name], length) for name in self.layout.present}

    def turn_types(self, count: int, total: int) -> dict[str, TensorType]:
        """Give the types of a turn's inputs, when `count` new tokens bring the decoder to `total`."""
        types = {}
        for name in TURN_INPUTS:
            if declared := self.signature.inputs.get(name):
                shape: tuple[int | None, ...] = (1, total if name == MASK else count)
                if name == EMBEDDINGS:
                    shape += (declared.shape or ())[2:]
                elif declared.shape is not None and len(declared.shape) == 1:
                    shape = shape[1:]
                types[name] = TensorType(declared.dtype, shape)
        return types


def _length_of(kind: TensorType) -> int | None:
    return kind.shape[1] if kind.shape and len(kind.shape) > 1 else None


@dataclass(slots=True)
class Generation(Typed):
    """One answer that is under way."""

    rules: Rules
    request: Request
    sampling: Generate  # The node's settings, with the item's own in their place.
    seed: int
    most_tokens: int
    earlier: list[int]  # What an earlier attempt at this item made. It is said again.
    opened: list[int] = field(default_factory=list)
    made: list[int] = field(default_factory=list)
    fed: int = 0  # How many tokens the cache holds.

    @property
    def capacity(self) -> int:
        return len(self.rules.opening) + self.most_tokens

    @property
    def type(self) -> Type:
        return _generation_type(self.capacity)

    def unfed(self, most: int) -> list[int]:
        """Give the next tokens that the decoder has not seen."""
        if self.fed < len(self.opened):
            return self.opened[self.fed : self.fed + most]
        return self.made[self.fed - len(self.opened) :]

    def open_up_to_a_choice(self) -> None:
        """Settle the opening as far as the next entry that is left to the model."""
        for entry in self.rules.opening[len(self.opened) :]:
            if not isinstance(entry, int):
                break
            self.opened.append(entry)


def _generation_type(capacity: int) -> Type:
    return ListType(NumberType(), capacity)


def prompt_length(prompt: Type) -> int | None:
    """Give the number of tokens in a prompt of this type if that is known, or raise Mismatch if it holds none."""
    if isinstance(prompt, RecordType) and TOKENS in prompt.fields:
        prompt = prompt.fields[TOKENS]
    if isinstance(prompt, TensorType) and (prompt.dtype is None or "int" in prompt.dtype):
        return prompt.shape[-1] if prompt.shape else None
    if isinstance(prompt, ListType) or prompt == UNKNOWN:
        return None
    advice = "put a `tokenize` node before it" if isinstance(prompt, TextType) else ""
    raise Mismatch("needs tokens", instead=f"not {prompt}", advice=advice)


class _DecodingOp(Op):
    decoding: Any

    @property
    def _decoding(self) -> Decoding:
        decoding: Decoding = self.decoding
        return decoding


class Begin(_DecodingOp):
    """Checks the prompt, and starts a generation."""

    def contract(self, request: Type, prompt: Type | None = None) -> Contract:
        return Contract(_generation_type(self._decoding.planned_length), _SMALL_BYTES)

    def cost(self, request: Request, prompt: Any = None) -> int:
        return _SMALL_BYTES + _generation_type(self._decoding.planned_length).nbytes

    def run(self, request: Request, prompt: Any = None) -> Generation:
        decoding = self._decoding
        op, layout = decoding.op, decoding.layout
        rules = op.rules(layout.config, None if prompt is None else self._tokens_of(prompt))
        self._require_room_after(len(rules.opening))
        most = min(op.max_tokens, request.sampling.get("max_tokens", op.max_tokens))
        if layout.context:
            most = min(most, layout.context - len(rules.opening))
        earlier = request.answers.setdefault(decoding.node, []) if decoding.runs_once else []
        sampling = op.model_copy(update=request.sampling)
        seed = request.next_seed(decoding.node) if sampling.seed is None else sampling.seed
        generation = Generation(rules, request, sampling, seed, most, earlier)
        generation.open_up_to_a_choice()
        return generation

    def _tokens_of(self, prompt: Any) -> list[int]:
        if isinstance(prompt, Mapping) and TOKENS in prompt:
            tokens = as_tensor(prompt[TOKENS], "int64")
            mask = np.asarray(prompt.get(MASK, ()))
            if mask.shape == tokens.shape and tokens.size == tokens.shape[-1]:
                tokens = tokens[mask != 0]
        else:
            tokens = as_tensor(prompt, "int64")
        if not tokens.size:
            raise InputError("the prompt has no tokens")
        if tokens.dtype.kind not in "iu" or tokens.size != max(tokens.shape, default=1):
            raise InputError(f"the prompt must be one row of whole numbers, not {type_of(tokens)}")
        self._require_room_after(tokens.size)
        vocabulary = self._decoding.layout.vocabulary
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < vocabulary:
                raise InputError(f"the prompt holds the token {token}, but the model's are 0 to {vocabulary - 1}")
        return list(tokens.reshape(-1).tolist())

    def _require_room_after(self, count: int) -> None:
        context = self._decoding.layout.context or _MOST_PROMPT_TOKENS
        if count >= context:
            raise InputError(
                f"the prompt has {count} tokens, and the model's context holds {context} with the answer; shorten it"
            )


class NewCache(_DecodingOp):
    """Allocates the cache for a generation's prompt and its longest answer."""

    def contract(self, generation: Type) -> Contract:
        """The type has the past of the largest turn, which the decoder is measured with."""
        decoding = self._decoding
        new = 0 if decoding.layout.shares_buffer else decoding.tokens_in_a_turn
        past = RecordType(decoding.cache_types(decoding.planned_length - new))
        return Contract(_CacheType(past.fields, RecordType(decoding.cache_types(decoding.planned_length)).nbytes))

    def cost(self, generation: Generation) -> int:
        return RecordType(self._decoding.cache_types(generation.capacity)).nbytes

    def run(self, generation: Generation) -> Cache:
        decoding = self._decoding
        return Cache(decoding.cache_types(generation.capacity), is_full_length=decoding.layout.shares_buffer)


@dataclass(frozen=True, slots=True)
class _CacheType(RecordType):
    """A cache takes the memory of its full length, however much of it is filled."""

    full_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.full_bytes

    def __str__(self) -> str:
        return "the keys and values of the past"


class TurnInputs(_DecodingOp):
    """Makes the tokens, mask and positions for one turn."""

    def contract(self, generation: Type) -> Contract:
        decoding = self._decoding
        inputs = RecordType(decoding.turn_types(decoding.tokens_in_a_turn, decoding.planned_length))
        return Contract(inputs, inputs.nbytes)

    def cost(self, generation: Generation) -> int:
        decoding = self._decoding
        return 2 * RecordType(decoding.turn_types(decoding.tokens_in_a_turn, generation.capacity)).nbytes

    def run(self, generation: Generation) -> Record:
        decoding, start = self._decoding, generation.fed
        tokens = generation.unfed(decoding.tokens_in_a_turn)
        generation.fed += len(tokens)
        inputs = {}
        for name, kind in decoding.turn_types(len(tokens), generation.fed).items():
            if name == TOKENS:
                values = np.array(tokens, kind.dtype)
            elif name == MASK:
                values = np.ones(generation.fed, kind.dtype)
            elif name == EMBEDDINGS:
                assert decoding.layout.embeddings
                values = _rows_of(decoding.layout.embeddings, tokens)
            else:
                values = np.arange(start, generation.fed, dtype=kind.dtype)
            inputs[name] = values.reshape(plain_shape(kind))
        return Record(inputs)


def _rows_of(table: EmbeddingTable, tokens: list[int]) -> Array:
    rows = np.empty((len(tokens), table.width), table.dtype)
    with Path(table.file).open("rb", buffering=0) as file:
        for row, token in zip(rows, tokens, strict=True):
            file.seek(table.offset + token * row.nbytes)
            if token >= table.rows or file.readinto(row.data) != row.nbytes:
                raise InputError(f"the model has no embedding for the token {token}")
    return rows


class Pick(_DecodingOp):
    """Picks the next token once the decoder has seen all before it, and gives the `tokens` so far and `is_done`."""

    def contract(self, generation: Type, logits: Type) -> Contract:
        tokens = ListType(NumberType(), self._decoding.op.max_tokens)
        return Contract(RecordType({"tokens": tokens, "is_done": NumberType()}), self._scratch_bytes(is_drawn=True))

    def cost(self, generation: Generation, logits: Array) -> int:
        return self._scratch_bytes(is_drawn=generation.sampling.temperature > 0) + generation.type.nbytes

    def _scratch_bytes(self, *, is_drawn: bool) -> int:
        return self._decoding.layout.vocabulary * (BYTES_PER_SCORE if is_drawn else 8)

    def run(self, generation: Generation, logits: Array) -> Record:
        is_done = False
        if generation.fed == len(generation.opened) + len(generation.made):
            scores = logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)
            generation.rules.restrict(scores, generation.opened, generation.made)
            if len(generation.opened) < len(generation.rules.opening):
                choices = np.array(generation.rules.opening[len(generation.opened)])
                generation.opened.append(int(choices[scores[choices].argmax()]))
                generation.open_up_to_a_choice()
            else:
                is_done = self._add_token(generation, scores)
        return Record(tokens=list(generation.made), is_done=is_done)

    def _add_token(self, generation: Generation, scores: Array) -> bool:
        """Add the next token to the answer, and say whether the answer has ended."""
        made, sampling, request = generation.made, generation.sampling, generation.request
        if len(made) < len(generation.earlier):
            token = generation.earlier[len(made)]
        else:
            token = choose(scores, sampling.temperature, sampling.top_p, generation.seed, len(made))
            generation.earlier.append(token)
        has_stopped = token in self._decoding.stop_tokens
        if not has_stopped:
            made.append(token)
        is_done = has_stopped or len(made) == generation.most_tokens
        if is_done:
            request.count(Usage(self._decoding.node, len(generation.opened), len(made), not has_stopped))
        return is_done
