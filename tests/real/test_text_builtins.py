"""The built-ins for text, inside their budget, against what transformers 5.27 computes with the same models."""

import pytest

from support.memory import MiB
from tightrope import Pipeline

SHORT = "My name is Wolfgang and I live in Berlin."
NEWS = "Angela Merkel visited Siemens in München, then flew to New York City for the Olympic Games."

pytestmark = pytest.mark.slow


def outputs_in_budget(run_cli, *arguments):
    lines, done = run_cli(*arguments, "--memory", "192MiB")
    assert done.peak_together <= 192 * MiB
    return [line["outputs"] for line in lines]


def test_embed_text(run_cli):
    short, cut = (outputs["vector"][0] for outputs in outputs_in_budget(run_cli, "embed-text", SHORT, NEWS * 40))
    assert len(short) == 384
    assert short[:4] == pytest.approx([0.004122, -0.003795, 0.059997, 0.030220], abs=1e-4)
    assert cut[:4] == pytest.approx([0.124254, 0.067171, 0.054709, -0.029723], abs=1e-4)


def test_rerank(run_cli):
    scores = [
        outputs_in_budget(run_cli, "rerank", "Where does Wolfgang live?", "--input", f"passage={passage}")[0]["score"]
        for passage in (SHORT, NEWS * 40)
    ]
    assert scores == pytest.approx([7.15237, -8.45241], abs=1e-3)


def test_entities(run_cli):
    short, news, _ = outputs_in_budget(run_cli, "entities", SHORT, NEWS, NEWS * 20)
    assert short["entities"] == [
        {"text": "Wolfgang", "label": "PER", "start": 11, "end": 19, "score": pytest.approx(0.99913, abs=1e-3)},
        {"text": "Berlin", "label": "LOC", "start": 34, "end": 40, "score": pytest.approx(0.99953, abs=1e-3)},
    ]
    names = ["Angela Merkel", "Siemens", "München", "New York City", "Olympic Games"]
    assert [entity["text"] for entity in news["entities"]] == names
    with Pipeline.load("entities", memory="1GiB", set={"nodes.entities.whole_words": False}) as pipeline:
        simple = pipeline.run(NEWS)["entities"]
    assert [entity.start for entity in simple] == [0, 22, 33, 35, 55, 77]
    assert [entity.score for entity in simple] == pytest.approx(
        [0.99269, 0.98816, 0.93286, 0.99342, 0.99952, 0.99293], abs=1e-3
    )
