"""Reading a tokenizer from its files, inside the budget."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightrope.nodes.base import Context, RequireRoom
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.units import KiB

if TYPE_CHECKING:
    from tokenizers import Tokenizer

VOCABULARY_FILE = "vocab.txt"

# Measured on six published tokenizers: what loading holds for each entry in the file. A unigram model builds a trie.
_BYTES_PER_ENTRY, _BYTES_PER_UNIGRAM_ENTRY = 400, 700
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def load_tokenizer(file: str, context: Context) -> Tokenizer:
    """Read a tokenizer.json, or BERT's vocab.txt with the tokenizer_config.json beside it. Raises ValueError."""
    try:
        from tokenizers import CompiledTokenizer, Tokenizer  # noqa: F401 (earlier releases lack the first)
    except ImportError as error:
        raise ValueError("needs tokenizers 1.0 or later; run `pip install 'tightrope[text]'`") from error
    path, is_vocabulary = context.find(file), file.endswith(VOCABULARY_FILE)
    try:
        _require_room_for(path, b"\n" if is_vocabulary else b",", context.require_room)
        text = path.read_text(encoding="utf-8-sig")
        return _word_pieces(text, _settings_beside(file, context)) if is_vocabulary else Tokenizer.from_str(text)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ValueError as error:
        kind = "BERT's vocab.txt" if is_vocabulary else "a tokenizer.json"
        raise ValueError(f"{path} is not {kind} in UTF-8: {error}") from error


def _settings_beside(file: str, context: Context) -> dict[str, Any]:
    try:
        path = context.find(file.removesuffix(VOCABULARY_FILE) + "tokenizer_config.json")
    except PipelineError as error:
        raise PipelineError(f"{VOCABULARY_FILE} does not say whether text is put in lower case; {error}") from None
    settings = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(settings, dict):
        raise ValueError("the tokenizer_config.json beside it must hold a JSON object")
    if not str(kind := settings.get("tokenizer_class", "BertTokenizer")).endswith(
        ("BertTokenizer", "BertTokenizerFast")
    ):
        raise ValueError(f"it is for {kind}; give that model's tokenizer.json")
    return settings


def _word_pieces(vocabulary: str, settings: dict[str, Any]) -> Tokenizer:
    """Make BERT's tokenizer from a token on each line."""
    from tokenizers import Tokenizer

    ids = {token: index for index, token in enumerate(vocabulary.removesuffix("\n").split("\n"))}
    if missing := [token for token in _BERT_SPECIAL_TOKENS if token not in ids]:
        raise ValueError(f"it has no line {missing[0]}")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, **flags} for token in _BERT_SPECIAL_TOKENS],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", ids["[SEP]"]], "cls": ["[CLS]", ids["[CLS]"]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return Tokenizer.from_str(json.dumps(description))


def _require_room_for(path: Path, separator: bytes, require_room: RequireRoom) -> None:
    """A loaded tokenizer takes 20 to 40 times the size of its file."""
    size = entries = 0
    is_unigram = False
    with path.open("rb") as file:
        previous = b""
        while piece := file.read(64 * KiB):
            size += len(piece)
            entries += piece.count(separator)
            is_unigram |= re.search(rb'"vocab"\s*:\s*\[', previous[-64:] + piece) is not None
            previous = piece
    require_room(3 * size + entries * (_BYTES_PER_UNIGRAM_ENTRY if is_unigram else _BYTES_PER_ENTRY), str(path))
