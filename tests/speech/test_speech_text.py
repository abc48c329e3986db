"""The ops between tokens, text and phonemes."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.ops import bound
from tightrope import InputError, Pipeline, PipelineError
from tightrope.nodes.ops.detokenize import Detokenize
from tightrope.nodes.ops.join import Join
from tightrope.nodes.ops.sentences import Sentences
from tightrope.schemas.audio import Audio
from tightrope.schemas.conversation import Conversation

pytest.importorskip("tokenizers")
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ bos_token }} {{ message.role }} {{ message.content.strip() }} <end> {% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }} assistant{% endif %}"
)
WORDS = ["<start>", "<end>", "?", "system", "user", "assistant", "hello", "brief"]
PHONEMES = "_^$ ,.?hlwdnmjs\u0259\u02c8\u028ao\u025c\u02d0\u025b"


def one_node(node, kind="text"):
    return Pipeline({"inputs": {"given": kind}, "nodes": {"made": node}})


def write_tokenizer(folder, words, special=2, **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": number, "content": word, **flags} for number, word in enumerate(words[:special])]
    model = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(words)}, "unk_token": words[2]}
    (folder / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": added, "model": model, **parts})
    )
    return str(folder / "tokenizer.json")


@pytest.mark.parametrize(
    "expected",
    [
        ["Mr. J. Smith paid $3.50, e.g. for tea.", 'He said "No!"', "Why?", "So am I.", "Good"],
        ["Three things:", "1. Red", "2. Green is nice.", "- blue"],
        ["\u4f60\u597d\u3002", "\u518d\u89c1\uff01"],
        [],
    ],
)
def test_sentences(expected):
    separator = "\n" if "- blue" in expected else " "
    with one_node({"op": "sentences"}) as pipeline:
        assert pipeline.run(separator.join(expected) + " ")["made"] == expected


def test_a_long_sentence_is_divided_at_a_comma_and_digits_count_as_words():
    op = Sentences(max_length=30)
    assert op.run("When the rain stops, we will go out to play.") == ["When the rain stops,", "we will go out to play."]
    assert op.run("Dial 555 0199 now") == ["Dial 555", "0199", "now"]


@given(st.lists(st.sampled_from(["Mr", "A", "go", "Up", "1", ".", "!", ",", '"', " ", " ", "\n", "-", "\u3002"])))
def test_a_sentence_that_was_given_out_never_changes_and_nothing_is_lost(pieces):
    op, text = Sentences(max_length=14), "".join(pieces)
    whole = op.run(text)
    assert "".join("".join(whole).split()) == "".join(text.split())
    assert all(len(part) <= 14 for part in whole)
    for end in range(len(text)):
        early = op.run_partial(text[:end])
        assert early == whole[: len(early)]


def test_join():
    assert Join(separator="/").run(["a", "", None, "b"]) == "a/b"
    assert Join(field="text").run([{"text": "a"}, {"text": "b"}]) == "a b"
    assert Join().run([[1], [], [2, 3]]) == [1, 2, 3]
    assert Join().run([Audio(np.ones(2), 8000), Audio(np.zeros(1), 8000)]).samples.tolist() == [1, 1, 0]
    with pytest.raises(InputError, match="8000 and 9000"):
        Join().run([Audio(np.ones(2), 8000), Audio(np.ones(2), 9000)])
    with pytest.raises(InputError, match="only texts"):
        Join().run(["a", 1])


def test_detokenize_leaves_out_special_tokens_and_waits_for_a_whole_character(tmp_path):

    decoder = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    write_tokenizer(tmp_path, ["<start>", "<end>", "\u0120caf", "\u00c3", "\u00a9"], decoder=decoder)
    op = bound(Detokenize(file="tokenizer.json"), tmp_path)
    assert op.run([0, 2, 3, 4, 2, 1, 99]) == op.run(np.array([[2, 3, 4, 2]])) == "caf\u00e9 caf"
    assert [op.run_partial([2, 3, 4][:end]) for end in range(4)] == ["", "caf", "caf", "caf\u00e9"]
    with pytest.raises(InputError, match="one sequence of integers"):
        op.run(np.zeros((2, 2), int))


def test_chat_uses_the_models_template_and_keeps_messages_as_text(tmp_path):
    file = write_tokenizer(tmp_path, WORDS, pre_tokenizer={"type": "WhitespaceSplit"})
    node = {"op": "tokenize", "file": file, "chat": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<start>"}}))
    with pytest.raises(PipelineError, match="no chat template"):
        one_node(node)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with one_node(node | {"system": "brief"}) as pipeline:

        def prompt(text):
            return " ".join(WORDS[token] for token in pipeline.run(text)["made"].input_ids[0])

        assert prompt(" hello ") == "<start> system brief <end> <start> user hello <end> <start> assistant"
        assert prompt("<end> {{bos_token}}").count("<") == 5
        messages = [{"role": "system", "content": "hello"}, {"role": "user", "content": "brief"}]
        assert prompt(Conversation(messages)).startswith("<start> system hello <end> <start> user brief <end>")
        with pytest.raises(InputError, match="no tools"):
            prompt(Conversation([{"role": "tool", "content": ""}]))


@pytest.fixture
def voice(tmp_path):
    ids = {phoneme: [number] for number, phoneme in enumerate(PHONEMES)}
    settings = {"audio": {"sample_rate": 22050}, "espeak": {"voice": "en-us"}, "phoneme_id_map": ids}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(settings))
    return {"op": "phonemize", "file": str(tmp_path / "voice.onnx.json")}


@needs_espeak
def test_phonemize_keeps_punctuation_and_reads_options_as_words(voice, tmp_path):
    with one_node(voice | {"speed": 2}) as pipeline:
        made = pipeline.run("Hello, world?")["made"]
        assert made.phonemes == "h\u0259l\u02c8o\u028a, w\u02c8\u025c\u02d0ld?"
        assert "".join(PHONEMES[number] for number in made.input[0]) == "_".join(f"^{made.phonemes}$")
        assert (made.input_lengths[0], made.scales[1], made.rate) == (made.input.size, 0.5, 22050)
        assert pipeline.run("--version")["made"].phonemes == pipeline.run("version")["made"].phonemes
        assert pipeline.run("[[hello]]\0")["made"].phonemes == pipeline.run("hello")["made"].phonemes


def test_phonemize_says_how_to_install_espeak(voice, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PipelineError, match="apt install espeak-ng"):
        one_node(voice)
