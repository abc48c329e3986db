"""The nodes before and after a model that takes tokens."""

from __future__ import annotations

from typing import Any

from tightrope.authoring import answers
from tightrope.authoring.companions import companion, companion_settings
from tightrope.authoring.draft import DraftEntry, guess
from tightrope.nodes.text.tokenizer import VOCABULARY_FILE
from tightrope.schemas.facts import Source
from tightrope.schemas.signature import Signature

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")

_USUAL_LENGTH = 512
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")


def find_tokenizer(model: str, signature: Signature) -> str | None:
    """Find the tokenizer that comes with a model which takes tokens."""
    if "input_ids" not in signature.inputs:
        return None
    if tokenizer := companion(model, "tokenizer.json"):
        return tokenizer
    return companion(model, "tokenizer_config.json") and companion(model, VOCABULARY_FILE)


def around_model(model: str, source: Source, tokenizer: str) -> tuple[list[str], DraftEntry, list[DraftEntry]]:
    """Name the texts that a model takes, and write the `tokens` node and those that turn `raw` into an answer."""
    signature = source.signature
    tokenize: dict[str, Any] = {"op": "tokenize", "in": "text", "file": tokenizer, **_lengths(model, signature)}
    texts, after = ["text"], []
    logits = signature.outputs.get("logits")
    shape = (logits.shape or ()) if logits and len(signature.outputs) == 1 else ()
    if hidden := next((name for name in _HIDDEN_STATES if name in signature.outputs), None):
        after = [*_pooling(model, f"raw.{hidden}"), DraftEntry("vector", {"op": "l2_normalize"})]
    elif len(shape) == 3 and (labels := answers.labels_for(model, source, shape[2])).is_found:
        tokenize["truncate"] = False
        node = {"op": "entities", "in": {"logits": "raw", "tokens": "tokens", "text": "text"}} | labels.parameters
        after = [DraftEntry("entities", node, labels.note, labels.is_guess)]
    elif len(shape) == 2 and shape[1] == 1:
        texts = ["query", "passage"]
        after = [guess("best", {"op": "top_k", "k": 1}, "one logit, for how well a passage answers a query.")]
    elif classes := answers.count_classes(signature):
        if "entailment" in map(str.lower, signature.labels):
            texts = ["premise", "hypothesis"]
        after = [answers.best_classes(model, source, classes)]
    if len(texts) == 2:
        tokenize["in"] = {"text": texts[0], "pair": texts[1]}
    return texts, DraftEntry("tokens", tokenize), after


def _lengths(model: str, signature: Signature) -> dict[str, int]:
    """Give the parameters of `tokenize` that keep a text to the length that the model takes."""
    shape = signature.inputs["input_ids"].shape
    if shape and (fixed := shape[-1]):
        return {"max_length": fixed, "multiple": fixed}
    config = companion_settings(model, "config.json")
    positions = config.get("max_position_embeddings")
    if isinstance(positions, int) and "roberta" in str(config.get("model_type")):
        positions -= 2  # Its positions start after the id of the padding token.
    limits = (positions, companion_settings(model, "sentence_bert_config.json").get("max_seq_length"))
    length = min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=_USUAL_LENGTH)
    return {"max_length": length} if length < _USUAL_LENGTH else {}


def _pooling(model: str, hidden: str) -> list[DraftEntry]:
    """Write the nodes that make one vector of the tokens' vectors, as sentence-transformers' files say."""
    settings = companion_settings(model, "1_Pooling/config.json")
    modes = {key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True and "mode" in key}
    note, is_guess = "From the model's 1_Pooling/config.json.", False
    if modes not in ({"cls_token"}, {"mean_tokens"}):
        note, is_guess = "GUESS: a sentence embedding, as the mean of the tokens.", True
    elif companion(model, "2_Dense/config.json"):
        note, is_guess = "GUESS: the model's 2_Dense layer is left out, so these are not its own vectors.", True
    if modes == {"cls_token"}:
        first = DraftEntry("first", {"op": "slice", "in": hidden, "axis": 1, "stop": 1}, note, is_guess)
        return [first, DraftEntry("row", {"op": "reshape", "shape": [1, -1]})]
    return [DraftEntry("mean", {"op": "mean_pool", "in": {"hidden": hidden, "mask": "tokens"}}, note, is_guess)]
