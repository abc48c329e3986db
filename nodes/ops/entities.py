"""The `entities` op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import FiniteFloat

from tightrope.nodes.base import Contract, Mismatch, expect
from tightrope.nodes.labels.labelled import Labelled, label_of
from tightrope.nodes.tensors import NUMPY_BYTES, expect_scores, last_axes, softmax, working_bytes
from tightrope.nodes.text.offsets import is_in_one_word
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, RecordType, TextType, Type
from tightrope.schemas.values import Array, Record, size_of, type_of

_ENTITY = RecordType(
    {"text": TextType(), "label": TextType(), "start": NumberType(), "end": NumberType(), "score": NumberType()}
)
_OUTSIDE = "O"
_BEGINNING_PREFIXES = ("B-", "S-", "U-")
_PREFIXES = (*_BEGINNING_PREFIXES, "I-", "E-", "L-")
_BYTES_PER_TOKEN = 512


@dataclass(slots=True)
class _Group:
    """Neighbouring tokens that have one label."""

    label: str
    start: int
    end: int
    scores: list[float]


class Entities(Labelled):
    """The names in a text, from a model that classifies tokens, as `[{text, label, start, end, score}]`.

    Tokens are joined by their labels, such as B-ORG and I-ORG, and those labelled O are left out. `start` and `end`
    count characters, and `score` is the mean of the tokens' probabilities. `tokens` is the `tokenize` node.
    """

    whole_words: bool = True
    """Give all of a word the label of its first token. `false` may split words, as transformers' "simple" does."""
    min_score: FiniteFloat = 0
    """Drop what scores lower."""

    def contract(self, logits: Type, tokens: Type, text: Type) -> Contract:
        tensor = expect_scores(logits)
        count, classes = last_axes(tensor, 2, "logits [1, tokens, classes]", "logits")
        if tokens != UNKNOWN and "offsets" not in expect(tokens, RecordType, "tokens").fields:
            raise Mismatch("needs a `tokenize` node", "tokens")
        expect(text, TextType, "text")
        if classes is not None:
            self.names_of(classes)
        scratch_bytes = NUMPY_BYTES + 2 * working_bytes(tensor) + _BYTES_PER_TOKEN * (count or 1)
        return Contract(ListType(_ENTITY, count), scratch_bytes)

    def cost(self, logits: Array, tokens: Record, text: str) -> int:
        return super().cost(logits, tokens, text) + size_of(text)

    def run(self, logits: Array, tokens: Record, text: str) -> list[Record]:
        offsets, table = tokens["offsets"][0].tolist(), logits.reshape(logits.shape[-2:])
        if len(table) != len(offsets):
            raise InputError(f"needs logits for each of {len(offsets)} tokens, not {type_of(logits)}")
        shares, names = softmax(table), self.names_of(logits.shape[-1])
        tags = [label_of(index, names) for index in shares.argmax(axis=1).tolist()]
        entities = []
        for group in self._groups(tags, shares.max(axis=1).tolist(), offsets, text):
            start, end, score = group.start, group.end, sum(group.scores) / len(group.scores)
            if group.label != _OUTSIDE and score >= self.min_score:
                entities.append(Record(text=text[start:end], label=group.label, start=start, end=end, score=score))
        return entities

    def _groups(
        self, tags: Sequence[str], scores: Sequence[float], offsets: Sequence[Sequence[int]], text: str
    ) -> Iterator[_Group]:
        group: _Group | None = None
        for tag, score, (start, end) in zip(tags, scores, offsets, strict=True):
            if start == end:
                continue  # A special token, padding or a space.
            label = tag[2:] if tag.startswith(_PREFIXES) else tag
            is_inside_word = group and 0 < start <= group.end and is_in_one_word(text[start - 1], text[start])
            continues_label = group and group.label == label and not tag.startswith(_BEGINNING_PREFIXES)
            if group and (continues_label or (self.whole_words and is_inside_word)):
                group.end = end
                if label == group.label:
                    group.scores.append(score)
                continue
            if group:
                yield group
            group = _Group(label, start, end, [score])
        if group:
            yield group
