"""The builder for the BERT family, and what `init` writes for its heads."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support import checkpoints, graphs
from tightrope import Pipeline, PipelineError
from tightrope.authoring.models import open_model
from tightrope.authoring.starter import starter
from tightrope.runtime.models.hub import build_local

FEED = {
    "input_ids": np.array([[2, 5, 9, 3, 11, 3], [2, 7, 3, 8, 1, 1]]),
    "attention_mask": np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]),
    "token_type_ids": np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]]),
}
# What transformers 5.27 computes for the second text: the first three values, of its fourth token where there are many.
FROM_TRANSFORMERS = {
    "BertModel": [1.64093, 1.10437, 0.25786],
    "BertForSequenceClassification": [-0.25758, -0.1466, 2.10074],
    "BertForTokenClassification": [0.69898, 0.43463, -0.05992],
    "RobertaModel": [1.27742, 0.51692, 0.95949],
    "RobertaForMaskedLM": [-2.46677, 0.06883, 0.05857],
    "RobertaForSequenceClassification": [0.21785, -0.72369, 1.56645],
    "XLMRobertaForTokenClassification": [-0.96421, 1.9184, 0.59821],
    "DistilBertModel": [1.84239, 0.76632, -0.6984],
    "DistilBertForSequenceClassification": [1.32043, 1.09503, 0.23817],
    "DistilBertForTokenClassification": [-0.57584, 1.07992, 2.27155],
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "##s", "sat"]


def saved(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    for name, content in checkpoints.checkpoint_files(config, tensors).items():
        (folder / name).write_bytes(content)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def started(folder):
    return Pipeline(starter(*open_model(str(folder))).to_dict())


@pytest.mark.parametrize("architecture", FROM_TRANSFORMERS)
def test_gives_what_transformers_gave_padded_or_not(tmp_path, architecture):
    path = build_local(saved(tmp_path / "model", *checkpoints.bert(architecture)), tmp_path).path
    names = list(FEED)[: 3 if architecture.startswith("Bert") else 2]
    for part in (np.s_[:, :], np.s_[1:, :4]):
        (output,) = graphs.plain(path, {name: FEED[name][part] for name in names}).values()
        values = output[-1, 3] if output.ndim == 3 else output[-1]
        assert_allclose(values[:3], FROM_TRANSFORMERS[architecture], atol=1e-4)


@pytest.mark.parametrize("change", [{"position_embedding_type": "relative_key"}, {"hidden_act": "relu"}])
def test_a_variant_that_would_be_built_wrongly_is_refused(tmp_path, change):
    config, tensors = checkpoints.bert("BertModel")
    with pytest.raises(PipelineError, match=next(iter(change))):
        build_local(saved(tmp_path / "model", config | change, tensors), tmp_path)


@pytest.mark.slow
def test_init_pools_as_sentence_transformers_says_and_keeps_to_the_positions(tmp_path):
    saved(tmp_path, *checkpoints.bert("RobertaModel"))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    draft = starter(*open_model(str(tmp_path)))
    assert not draft.has_guesses
    with Pipeline(draft.to_dict() | {"outputs": ["raw", "vector"]}) as pipeline:
        result = pipeline.run("a cat sat " * 50)
    assert result["raw"].shape == (1, 10, checkpoints.WIDTH)
    assert_allclose(result["vector"], result["raw"][:, 0] / np.linalg.norm(result["raw"][:, 0]), atol=1e-6)


@pytest.mark.slow
def test_init_gives_a_model_with_one_logit_a_pair(tmp_path):
    config, tensors = checkpoints.bert("BertForSequenceClassification")
    tensors.linear("classifier", 1, checkpoints.WIDTH)
    pipeline = started(saved(tmp_path, config | {"id2label": {"0": "LABEL_0"}}, tensors))
    with pipeline:
        scores = {pipeline.run({"query": "a cat", "passage": text})["best"][0].score for text in ("sat", "cats")}
    assert len(scores) == 2


@pytest.mark.slow
def test_init_finds_entities_with_a_head_for_tokens(tmp_path):
    config, tensors = checkpoints.bert("DistilBertForTokenClassification")
    tensors["classifier.bias"][:] = [0, 0, 100]
    pipeline = started(saved(tmp_path, config | {"id2label": {"0": "O", "1": "I-PET", "2": "B-PET"}}, tensors))
    with pipeline:
        entities = pipeline.run("A  Cats")["entities"]
    assert [(entity.text, entity.label, entity.start) for entity in entities] == [("A", "PET", 0), ("Cats", "PET", 3)]
