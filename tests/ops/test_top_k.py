import json

import numpy as np
import pytest

from support.ops import allocated, bound
from tightrope.nodes.base import Mismatch
from tightrope.nodes.ops.top_k import TopK
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, ImageType, RecordType, TensorType

NAMES = ["tabby, tabby cat", "café", "null"]
FALLING = np.array([[3, 2, 1]], np.float32)


def labels(op, scores=FALLING):
    return [each.label for each in op.run(scores)]


@pytest.mark.parametrize("shape", [(3,), (1, 3), (1, 3, 1, 1)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "int8"])
def test_any_row_is_ranked_and_k_is_clipped(shape, dtype):
    best = TopK().run(np.array([0, 7, 2], dtype).reshape(shape))
    assert json.dumps([each.to_dict() for each in best]) == json.dumps(
        [{"index": index, "label": str(index), "score": score} for index, score in [(1, 7.0), (2, 2.0), (0, 0.0)]]
    )


def test_softmax_only_when_asked():
    assert TopK().run(np.array([0.9, 0.1]))[0].score == 0.9
    assert TopK(k=1, softmax=True).run(np.log([3.0, 1.0]) + 1000)[0].score == pytest.approx(0.75)


def test_ties_go_to_the_lower_index():
    scores = np.zeros(1000)
    scores[700] = 1
    assert [each.index for each in TopK(k=4).run(scores)] == [700, 0, 1, 2]


def test_nan_fails_the_item():
    with pytest.raises(InputError, match="NaN"):
        TopK().run(np.array([1, np.nan]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(NAMES)),
        ("a.txt", "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n \r\n"),
        ("a.txt", "\r".join(NAMES)),
        ("a.txt", "\n" + " \n\n".join(NAMES)),
        ("a.json", "\ufeff" + json.dumps(NAMES)),
        ("a.JSON", json.dumps({"hidden_size": 3, "id2label": {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}})),
        ("a.json", json.dumps({index: ["n01", name] for index, name in enumerate(NAMES)})),
    ],
)
def test_label_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert labels(bound(TopK(labels=name), tmp_path)) == NAMES


def test_a_blank_line_can_stand_for_a_class(tmp_path):
    (tmp_path / "a.txt").write_text("cat\n\ndog\n")
    assert labels(bound(TopK(labels="a.txt"), tmp_path)) == ["cat", "1", "dog"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cat".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"\n\n", "no names"),
        ("a.txt", None, "No such file"),
        ("a.json", b'["cat",', "not valid JSON"),
        pytest.param("a.json", b"[" * 100_000, "not valid JSON", id="deep"),
        ("a.json", b'{"cat": "dog"}', "id2label"),
        ("a.json", b'{"99999999999": "cat"}', "id2label"),
    ],
)
def test_bad_label_files_are_named(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        bound(TopK(labels=name), tmp_path)


def test_a_count_mismatch_gives_both_counts():
    op = TopK(labels=list(range(1001)))
    with pytest.raises(Mismatch, match=r"1000 classes.*1001 names"):
        op.contract(TensorType("float32", (None, 1000)))
    with pytest.raises(Mismatch, match=r"3 classes.*1001 names"):
        op.run(FALLING)


def test_the_models_labels_are_the_default_where_they_fit():
    assert labels(bound(TopK(), labels=tuple(NAMES))) == NAMES
    assert labels(bound(TopK(labels=["a", "b", "c"]), labels=tuple(NAMES))) == ["a", "b", "c"]
    assert labels(bound(TopK(), labels=("a", "b"))) == ["0", "1", "2"]


@pytest.mark.parametrize("vague", [UNKNOWN, TensorType(), TensorType("float32", (None, None))])
def test_vague_types_give_the_fields(vague):
    assert list(TopK(labels=NAMES).contract(vague).output.element.fields) == ["index", "label", "score"]


@pytest.mark.parametrize(
    ("given", "advice"),
    [(TensorType("float32", (2, 9)), "one row"), (ImageType(), "a tensor"), (RecordType({"y": UNKNOWN}), "NODE.y")],
)
def test_what_cannot_be_ranked(given, advice):
    with pytest.raises(Mismatch, match=advice):
        TopK().contract(given)


@pytest.mark.parametrize("k", [5, 49_999, 50_000])
def test_cost_covers_the_run(k):
    op, scores = TopK(k=k, softmax=True), np.zeros(50_000, np.float16)
    assert allocated(op.run, scores) <= op.cost(scores)
