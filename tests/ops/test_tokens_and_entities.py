"""Pairs and offsets in `tokenize`, and the entities that are found through them."""

import json
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.ops import allocated, bound
from tightrope import InputError, PipelineError, Record
from tightrope.nodes.base import Context
from tightrope.ops import Entities, Tokenize
from tightrope.runtime.models.sources import find_file

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "cafe", "東", ",", *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def tokenizer(folder, **parameters):
    return bound(Tokenize(file="vocab.txt", **parameters), folder)


def pieces(tokens, text):
    return [text[start:end] for start, end in tokens.offsets[0]]


def test_offsets_see_through_case_accents_and_unknown_words(folder):
    text = "  CAFÉs,\tП😀 東京 [SEP] x"
    expected = ["", "CAFÉ", "s", ",", "П😀", "東", "京", "[SEP]", "x", ""]
    assert pieces(tokenizer(folder).run(text), text) == expected


@given(st.lists(st.text("abcXYZéÑ", min_size=1, max_size=6) | st.sampled_from(["Ж", "ЖaЖ", ",", "東", "京"])))
def test_offsets_cover_every_word_in_order(folder, words):
    text = " ".join(words)
    assert "".join(pieces(tokenizer(folder).run(text), text)) == "".join(words)


def test_bytes_of_one_letter_share_its_offsets(tmp_path):
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    # The stand-ins for a space and for the bytes of "é" are Ġ, Ã and ©.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = {chr(code): index for index, code in enumerate([*printable, *range(256, 512 - len(printable))])}
    description = {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level}
    description["model"] = {"type": "BPE", "vocab": vocabulary, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert pieces(bound(Tokenize(file="tokenizer.json"), tmp_path).run("aé b"), "aé b") == ["a", "é", "é", "", "b"]


def test_a_pair_has_types_and_offsets_of_its_own_and_the_longer_is_cut(folder):
    op = tokenizer(folder, max_length=8, multiple=8)
    tokens = op.run("a", " b c")
    assert " ".join(WORDS[token] for token in tokens.input_ids[0]) == "[CLS] a [SEP] b c [SEP] [PAD] [PAD]"
    assert tokens.token_type_ids.tolist() == [[0, 0, 0, 1, 1, 1, 0, 0]]
    assert tokens.offsets[0, :, 1].tolist() == [0, 1, 0, 2, 4, 0, 0, 0]
    assert op.run("a " * 99_999, "b c").offsets[0, :, 1].tolist() == [0, 1, 3, 5, 0, 1, 3, 0]
    assert op.run("", "b").offsets[0, :, 1].tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


def test_a_long_text_can_be_refused(folder):
    op = tokenizer(folder, max_length=4, truncate=False)
    assert op.run("a b").input_ids.shape == (1, 4)
    with pytest.raises(InputError, match="more than 4 tokens"):
        op.run("a b c")


def test_a_vocabulary_needs_its_settings(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    context = Context(lambda name: find_file(name, tmp_path), {}, None)
    with pytest.raises(PipelineError, match=r"lower case.*tokenizer_config\.json"):
        Tokenize(file="vocab.txt").bind(context)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert Tokenize(file="vocab.txt").bind(context).run("a A").input_ids[0, 1:3].tolist() == [WORDS.index("a"), 1]


def test_entities_follow_their_tags_and_keep_words_whole():
    text, labels = "Al Bo Cyde of X", ["O", "B-PER", "I-PER", "I-ORG"]
    tokens = Record(offsets=np.array([[[0, 0], [0, 2], [3, 5], [6, 8], [8, 10], [11, 13], [14, 15], [0, 0]]]))
    shares = np.full((1, 8, 4), 1e-9)
    for token, (label, share) in enumerate([(1, 1), (1, 0.9), (2, 0.7), (1, 1), (3, 1), (0, 1), (3, 0.6), (3, 1)]):
        shares[0, token, 0] += 1 - share
        shares[0, token, label] = share

    def found(**parameters):
        op = Entities(labels=labels, **parameters)
        assert allocated(op.run, np.log(shares), tokens, text) <= op.cost(shares, tokens, text)
        return [(each.text, each.label, round(each.score, 3)) for each in op.run(np.log(shares), tokens, text)]

    assert found() == [("Al Bo", "PER", 0.8), ("Cyde", "PER", 1), ("X", "ORG", 0.6)]
    assert found(whole_words=False, min_score=0.9) == [("Cy", "PER", 1), ("de", "ORG", 1)]
    with pytest.raises(InputError, match="each of 8 tokens"):
        Entities().run(shares[:, :5], tokens, text)
