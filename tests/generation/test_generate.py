"""`generate` gives plain onnxruntime's tokens for every layout of export, and refuses what it cannot run."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.decoders import CONTEXT, START, VOCABULARY, PlainDecoder, export
from tightrope import InputError, Pipeline, PipelineError
from tightrope.nodes.generation.sampling import choose

pytestmark = pytest.mark.slow

PROMPT = [5, 17, 40, 8]


def spec_of(model, **node):
    return {
        "inputs": {"ids": {"type": "tensor", "dtype": "int64", "shape": [1, None]}},
        "models": {"m": model},
        "nodes": {"tokens": {"op": "generate", "model": "m", "max_tokens": 20, **node}},
        "partial": ["tokens"],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("decoder"), "decoder")


@pytest.fixture(scope="module")
def pipeline(folder):
    with Pipeline(spec_of(folder), threads=1) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ("decoder", "cut"),
        ("merged decoder", "whole"),
        ("genai", "whole"),
        ("genai", "cut"),
        ("merged", "whole"),
        ("separate", "whole"),
    ],
)
def test_every_layout_gives_plain_onnxruntimes_tokens(tmp_path, layout, variant):
    plain = PlainDecoder(export(tmp_path, layout))
    with Pipeline(spec_of({"path": tmp_path, "variant": variant}), threads=1) as pipeline:

        @settings(max_examples=12)
        @given(st.integers(1, 150), st.integers(0, 1000))  # Long prompts are fed over several turns.
        def check(length, seed):
            ids = np.random.default_rng(seed).integers(VOCABULARY, size=(1, length))
            prompt = [START] if plain.encoder else ids[0].tolist()
            assert pipeline.run(ids).tokens == plain.greedy(prompt, 20, {"input_ids": ids})

        check()
        if plain.encoder:  # Only the weights that make the cross-attention's keys and values are left in that part.
            weights = {name: model.weight_bytes for name, model in pipeline.plan().models.items()}
            assert weights["m.cross"] < weights["m"] / 2


def test_the_generation_config_stops_and_suppresses(tmp_path, folder):
    plain = PlainDecoder(folder)
    free = plain.greedy(PROMPT, 20)
    rules = {"suppressed": [free[2]], "suppressed_first": [free[0]]}
    restricted = plain.greedy(PROMPT, 20, **rules)
    end = next(token for index, token in enumerate(restricted) if index > 3 and token not in restricted[:index])
    config = {"eos_token_id": [end], "suppress_tokens": [free[2]], "begin_suppress_tokens": [free[0]]}
    with Pipeline(spec_of(export(tmp_path, "decoder", **config)), threads=1) as pipeline:
        *_, last = pipeline.events([PROMPT])
    assert last.result.tokens == restricted[: restricted.index(end)] != free[: restricted.index(end)]
    assert not last.usage[0].reached_limit


def test_a_changed_generation_config_is_seen_and_changes_the_fingerprint(tmp_path):
    with Pipeline(spec_of(export(tmp_path, "decoder")), threads=1) as pipeline:
        tokens, before = pipeline.run([PROMPT]).tokens, pipeline.fingerprint()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[0]}))
    with Pipeline(spec_of(tmp_path), threads=1) as pipeline:
        assert pipeline.run([PROMPT]).tokens == []
        assert pipeline.fingerprint() != before


def test_stop_tokens_of_the_node_end_the_answer(folder, pipeline):
    tokens = pipeline.run([PROMPT]).tokens
    with Pipeline(spec_of(folder, stop=tokens[6]), threads=1) as stopping:
        assert stopping.run([PROMPT]).tokens == tokens[: tokens.index(tokens[6])]


def test_an_item_may_lower_max_tokens_but_not_raise_it(pipeline):
    tokens = pipeline.run([PROMPT]).tokens
    *pieces, last = pipeline.events([PROMPT], sampling={"max_tokens": 3})
    assert [piece.value for piece in pieces] == last.result.tokens == tokens[:3]
    (usage,) = last.usage
    assert (usage.node, usage.prompt_tokens, usage.new_tokens, usage.reached_limit) == ("tokens", 4, 3, True)
    assert pipeline.run([PROMPT], sampling={"max_tokens": 500}).tokens == tokens


def test_a_seed_repeats_its_draws(pipeline):
    def drawn(**sampling):
        return pipeline.run([PROMPT], sampling={"temperature": 1.5, **sampling}).tokens

    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)
    assert drawn() != drawn()
    assert drawn(top_p=1e-6) == pipeline.run([PROMPT]).tokens


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.15, 0.5, 0.05, 0.3]), (1, 0.7, [0, 0.625, 0, 0.375]), (0.5, 1, [0.062, 0.685, 0.007, 0.247])],
)
def test_draws_follow_the_probabilities(temperature, top_p, expected):
    scores = np.append(np.log([0.15, 0.5, 0.05, 0.3]), -np.inf).astype(np.float32)
    counts = Counter(choose(scores, temperature, top_p, 0, position) for position in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == set(np.flatnonzero(expected))


def test_an_answer_ends_with_the_context(pipeline):
    assert len(pipeline.run(np.ones((1, CONTEXT - 3), np.int64)).tokens) == 3


@pytest.mark.parametrize(
    ("ids", "sampling", "message"),
    [
        ([[1] * 300], None, f"the prompt has 300 tokens, and the model's context holds {CONTEXT}"),
        ([[]], None, "no tokens"),
        ([[1, VOCABULARY]], None, f"the token {VOCABULARY}, but the model's are 0 to {VOCABULARY - 1}"),
        ([[-1]], None, "the token -1"),
        ([PROMPT], {"temperature": -1}, "sampling.temperature"),
        ([PROMPT], {"top_k": 3}, "top_k"),
    ],
)
def test_a_bad_item_fails_alone(pipeline, ids, sampling, message):
    with pytest.raises(InputError, match=message):
        pipeline.run(np.array(ids, np.int64), sampling=sampling)
    assert len(pipeline.run([PROMPT]).tokens) == 20


def test_generate_runs_inside_a_loop(folder, pipeline):
    spec = spec_of(folder)
    spec["inputs"]["ids"]["shape"] = [None, 4]
    spec["nodes"] = {"tokens": {"for_each": "ids", "nodes": {"answer": spec["nodes"]["tokens"]}}}
    prompts = [PROMPT, PROMPT[::-1], PROMPT]
    with Pipeline(spec, threads=1) as looping:
        *pieces, last = looping.events(prompts)
        drawn = looping.run(prompts, sampling={"temperature": 2}).tokens
    assert drawn[0] != drawn[2]
    assert [piece.value for piece in pieces] == last.result.tokens == [pipeline.run([ids]).tokens for ids in prompts]
    assert last.usage[0].new_tokens == 60


def test_a_prompt_replaces_the_first_tokens_of_a_model_with_an_encoder(tmp_path):
    plain, ids = PlainDecoder(export(tmp_path, "merged")), np.array([PROMPT])
    with Pipeline(spec_of(tmp_path, **{"in": {"input": "ids", "prompt": {"value": [7, 9]}}}), threads=1) as pipeline:
        assert pipeline.run(ids).tokens == plain.greedy([7, 9], 20, {"input_ids": ids})


def test_what_cannot_generate_is_refused_with_advice(tmp_path, folder):
    with pytest.raises(PipelineError, match=r"takes no `past_key_values`.*optimum-cli"):
        Pipeline(spec_of(export(tmp_path / "plain", "no past")))
    (export(tmp_path / "half", "merged") / "encoder_model.onnx").unlink()
    with pytest.raises(PipelineError, match=r"no encoder_model\.onnx"):
        Pipeline(spec_of(tmp_path / "half"))
    with pytest.raises(PipelineError, match="put a `tokenize` node before it"):
        Pipeline(spec_of(folder) | {"inputs": {"ids": "text"}})
    with pytest.raises(PipelineError, match="max_tokens") as refusal:
        Pipeline(spec_of(folder, max_tokens=0))
    assert len(refusal.value.problems) == 1
