import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.ops import allocated, bound
from tightrope.nodes.base import Mismatch
from tightrope.nodes.ops.ctc_decode import CtcDecode
from tightrope.nodes.ops.text_boxes import TextBoxes
from tightrope.nodes.ops.tokenize import Tokenize
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, TensorType, TextType
from tightrope.schemas.values import Frame


def probability_map(*boxes):
    chances = np.zeros((1, 1, 200, 300), np.float32)
    for x1, y1, x2, y2, chance in boxes:
        chances[..., y1:y2, x1:x2] = chance
    return chances


def test_a_line_is_grown_and_placed_in_the_original():
    frame = Frame(200, 300, 400, 600, np.diag([2.0, 2, 1]))
    (line,) = TextBoxes().run(probability_map((50, 40, 140, 50, 1)), frame)
    margin = 1.6 * 900 / 200
    x1, y1, x2, y2 = 2 * np.array([50 - margin, 40 - margin, 140 + margin, 50 + margin])
    assert_allclose(line.quad, [[x1, y1], [x2, y1], [x2, y2], [x1, y2]], atol=1e-3)
    assert_allclose(line.box, [x1, y1, x2, y2], atol=1e-3)
    assert line.score == pytest.approx(900 / (91 * 11))


@pytest.mark.parametrize("degrees", [-40, -10, 10, 40])
@pytest.mark.parametrize("size", [(120, 16), (16, 120)])
def test_a_slanted_quad_starts_at_its_top_left(degrees, size):
    chances = probability_map()
    cv2.fillConvexPoly(chances[0, 0], np.rint(cv2.boxPoints(((150, 100), size, degrees))).astype(np.int32), 1)
    (line,) = TextBoxes(grow=0).run(chances)
    along = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    assert_allclose(np.subtract(line.quad[1], line.quad[0]), along * size[0], atol=4)
    assert_allclose(np.subtract(line.quad[3], line.quad[0]), along[::-1] * (-1, 1) * size[1], atol=4)


def test_lines_come_in_reading_order_without_faint_or_thin_ones():
    lines = [(10, 24, 90, 34, 0.8), (150, 20, 250, 30, 1), (5, 60, 90, 70, 0.9)]
    chances = probability_map(*lines, (10, 100, 90, 110, 0.4), (10, 150, 90, 152, 1))
    assert_allclose([each.box for each in TextBoxes(grow=0).run(chances)], np.array(lines)[:, :4], atol=1e-3)
    assert [round(each.box[0]) for each in TextBoxes(grow=0, max=2).run(chances)] == [150, 5]


def test_a_hole_is_not_a_line_but_an_island_is():
    assert len(TextBoxes().run(probability_map((10, 10, 90, 50, 1), (40, 20, 45, 25, 0.29)))) == 1
    ringed = probability_map((5, 5, 295, 195, 1), (10, 10, 290, 190, 0), (50, 50, 150, 60, 1))
    assert [round(each.box[0]) for each in TextBoxes(grow=0).run(ringed)] == [50]


def test_empty_full_and_broken_maps():
    assert TextBoxes().run(probability_map()) == []
    assert TextBoxes().run(probability_map((0, 0, 90, 90, 0.4))) == []
    assert [each.box for each in TextBoxes().run(probability_map() + 1)] == [[0, 0, 300, 200]]
    with pytest.raises(InputError, match="NaN"):
        TextBoxes().run(probability_map((0, 0, 1, 1, np.nan)))
    with pytest.raises(Mismatch, match="probability map"):
        TextBoxes().contract(TensorType("float32", (1, 3, None, None)))


def test_thousands_of_specks_stay_inside_the_cost():
    chances = np.tile(np.pad(np.ones((4, 4), np.float32), (0, 2)), (80, 80))
    op = TextBoxes(max=50)
    assert len(op.run(chances)) == 50
    assert allocated(op.run, chances) <= op.cost(chances)


MEASURE_MAP = """
import re, sys
from pathlib import Path
import numpy as np
from tightrope.nodes.ops.text_boxes import TextBoxes

def kibibytes(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

op, chances = TextBoxes(max=10), np.load(sys.argv[1])
op.warm()
before = kibibytes("VmRSS")
op.run(chances)
print(1024 * (kibibytes("VmHWM") - before) / op.cost(chances))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("tile", [np.eye(4), np.pad([[1]], (0, 2))], ids=["stripes", "specks"])
def test_resident_memory_on_the_worst_maps(tmp_path, tile):
    np.save(tmp_path / "map.npy", np.tile(tile.astype(np.float32), (250, 250)))
    share_of_cost = float(subprocess.check_output([sys.executable, "-c", MEASURE_MAP, tmp_path / "map.npy"]))
    assert 0 < share_of_cost <= 1


def steps(*best, classes=5):
    return np.where(np.eye(classes)[list(best)], 0.75, 0.01).astype(np.float32)[None]


def test_ctc_joins_repeats_and_drops_blanks():
    op = bound(CtcDecode(characters=["a", "b", 7]))
    assert op.run(steps(1, 1, 0, 1, 2, 4, 4, 3, 3, 0)).to_dict() == {"text": "aab 7", "score": 0.75}
    assert op.run(steps(3, 1, classes=4)).text == "7a"
    assert op.run(steps(0, 0)).to_dict() == op.run(steps()).to_dict() == {"text": "", "score": 0}
    logits = np.log([[0.1, 0.6, 0.2, 0.1]]) + 9
    assert bound(CtcDecode(characters=list("abc"), softmax=True)).run(logits).score == pytest.approx(0.6)


def test_ctc_characters_may_be_spaces(tmp_path):
    listed = "a \r\n \r\n\u3000\r\n\u2028\r\n\r\n"
    (tmp_path / "keys.txt").write_bytes(listed.encode("utf-8-sig"))
    for op in (bound(CtcDecode(characters="keys.txt"), tmp_path), bound(CtcDecode(), metadata={"character": listed})):
        assert op.run(steps(1, 2, 3, 4)).text == "a \u3000\u2028"


def test_ctc_faults():
    with pytest.raises(ValueError, match="give `characters`"):
        bound(CtcDecode(), metadata={})
    op = bound(CtcDecode(characters=list("abc")))
    assert list(op.contract(UNKNOWN).output.fields) == ["text", "score"]
    with pytest.raises(Mismatch, match=r"9 classes.*3 characters"):
        op.contract(TensorType("float32", (None, None, 9)))
    with pytest.raises(InputError, match="NaN"):
        op.run(steps(1) * np.nan)


def test_ctc_does_not_copy_the_scores():
    op = bound(CtcDecode(characters=["x"] * 18_000, softmax=True))
    scores = np.zeros((1, 200, 18_002), np.float32)
    scores.flags.writeable = False
    assert allocated(op.run, scores) <= op.cost(scores) < scores.nbytes / 3


@pytest.fixture
def folder(tmp_path):
    vocabulary = {word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "cat", "##s"])}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 3, "pad_type_id": 0, "pad_token": "[PAD]"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "direction": "Right", "stride": 0},
        "padding": padding,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8-sig")
    return tmp_path


def test_tokenize_pads_and_truncates_only_as_asked(folder):
    op = bound(Tokenize(file="tokenizer.json"), folder)
    op.warm()
    tokens = op.run("a cats")
    assert tokens.to_dict() == {
        "input_ids": [[1, 4, 5, 6, 2]],
        "attention_mask": [[1] * 5],
        "token_type_ids": [[0] * 5],
        "offsets": [[[0, 0], [0, 1], [2, 5], [5, 6], [0, 0]]],
    }
    assert {each.dtype.name for each in tokens.values()} == {"int64"}
    shapes = dict.fromkeys(tokens, (1, None)) | {"offsets": (1, None, 2)}
    assert op.contract(TextType()).output.fields == {name: TensorType("int64", shapes[name]) for name in tokens}
    assert op.run("").input_ids.tolist() == [[1, 2]]

    fixed = bound(Tokenize(file="tokenizer.json", max_length=4, multiple=4), folder)
    assert fixed.run("a cats").input_ids.tolist() == [[1, 4, 5, 2]]
    assert fixed.run("a").input_ids.tolist() == [[1, 4, 2, 3]]
    assert fixed.run("a").attention_mask.tolist() == [[1, 1, 1, 0]]
    assert fixed.contract(UNKNOWN).output.fields["input_ids"].shape == (1, 4)


def test_only_the_start_of_a_huge_text_is_read(folder):
    op, huge = bound(Tokenize(file="tokenizer.json"), folder), "a cat " * 2_000_000
    assert op.run(huge).input_ids.tolist() == [[1, *[4, 5] * 255, 2]]
    assert op.cost("a cat") < op.cost(huge) < len(huge)
    with pytest.raises(InputError, match="only 2 tokens"):
        op.run(" " * 100_000 + "a cat")


def test_tokenize_faults(folder, monkeypatch):
    (folder / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"config.json is not a tokenizer"):
        bound(Tokenize(file="config.json"), folder)
    with pytest.raises(ValueError, match="no room"):
        bound(Tokenize(file="tokenizer.json", max_length=2), folder)
    with pytest.raises(InputError, match="Unicode"):
        bound(Tokenize(file="tokenizer.json"), folder).run("caf\udce9")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"tightrope\[text\]"):
        bound(Tokenize(file="tokenizer.json"), folder)
