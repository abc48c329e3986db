import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image

from support.data import DATA, needs_data
from support.memory import MiB
from support.reading import a4_page, character_f1, model_settings
from tightrope import Pipeline, PipelineError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not find_spec("rapidocr") and not os.environ.get("TIGHTROPE_TEST_ALL"), reason="rapidocr has the models"
    ),
]


@pytest.fixture(scope="module")
def ocr():
    with Pipeline.load("ocr", set=model_settings()) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def in_256_mib(run_cli):
    settings = [f"--set={name}={path}" for name, path in model_settings().items()]
    return lambda path: run_cli("ocr", path, "--memory", "256MiB", *settings)


def texts(outputs):
    return [line["text"] for line in outputs["lines"]]


def test_the_score_counts_characters_in_any_order():
    assert character_f1([["ab c"], ["d"]], [["c", "ba"], ["e"]]) == 0.75


@needs_data
def test_agrees_with_rapidocr_inside_the_budget(in_256_mib):
    reference = json.loads((DATA / "ocr" / "reference.json").read_text(encoding="utf-8"))
    lines, done = in_256_mib(DATA / "ocr")
    read = {Path(line["input"]).name: texts(line["outputs"]) for line in lines}
    assert read.keys() == reference.keys()
    assert character_f1(map(read.get, reference), reference.values()) >= 0.95
    assert done.peak_together <= 256 * MiB


def test_reads_an_a4_page_in_order_inside_the_budget(in_256_mib, tmp_path):
    page, wanted = a4_page()
    page.save(tmp_path / "page.png")
    (line,), done = in_256_mib(tmp_path / "page.png")
    assert character_f1([texts(line["outputs"])], [wanted]) >= 0.98
    assert min(character_f1([[a]], [[b]]) for a, b in zip(texts(line["outputs"]), wanted, strict=True)) > 0.8
    assert done.peak_together <= 256 * MiB


@pytest.mark.parametrize("turn", [Image.ROTATE_90, Image.ROTATE_180, Image.ROTATE_270])
def test_reads_lines_that_are_not_upright(ocr, turn):
    page, wanted = a4_page(dpi=150, most_lines=4)
    top = page.crop((100, 100, page.width - 100, 300))
    assert character_f1([texts(ocr.run(top.transpose(turn)))], [wanted]) >= 0.98


def test_quads_are_in_the_pixels_of_the_original(ocr):
    page, _ = a4_page(most_lines=1)
    left, top, right, bottom = page.convert("L").point(lambda level: 255 - level).getbbox()
    (line,) = ocr.run(page)["lines"]
    corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
    assert line.quad == [pytest.approx(corner, abs=30) for corner in corners]


def test_a_blank_page_loads_only_the_detector():
    with Pipeline.load("ocr", set=model_settings()) as pipeline:
        assert pipeline.run(Image.new("RGB", (200, 100), "white"))["lines"] == []
        assert pipeline.stats().loads == {"det": 1}


def test_says_how_to_give_the_models():
    with pytest.raises(PipelineError, match=r"--set models\.det=FILE"):
        Pipeline.load("ocr")
