"""Label files as model authors ship them give the names, or a refusal that names the layout."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.ops import allocated, bound
from tightrope import Pipeline, PipelineError
from tightrope.nodes.labels.files import read_labels
from tightrope.nodes.labels.names import Names
from tightrope.nodes.ops.detections import Detections
from tightrope.nodes.ops.top_k import TopK

NAMES = ["dog", "no", "café, small"]
FALLING = np.array([[3, 2, 1]], np.float32)


def lines(form, start=0, names=NAMES):
    return "".join(form.format(i=index, n=name) + "\n" for index, name in enumerate(names, start))


def pipeline_with(labels, **more):
    best = {"op": "top_k", "labels": labels, **more}
    return Pipeline({"inputs": {"x": {"type": "tensor", "shape": [1, 3]}}, "nodes": {"best": best}})


def labels_from(path, text, **more):
    path.write_bytes(text.encode())
    with pipeline_with(path, **more) as pipeline:
        return [choice.label for choice in pipeline.run(FALLING).best]


LAYOUTS = {
    "list.yaml": lines("- {n}"),
    "list.txt": "---\n" + lines("- {n}"),
    "dataset.yaml": "path: ../coco  # root\nnc: 3\nnames:\n" + lines("  {i}: {n}") + "download: |\n  import x\n",
    "old-dataset.yml": f"nc: 3\nnames: {NAMES}\n",
    "dataset.txt": "nc: 3\nnames:\n" + lines("  - {n}"),
    "paddle.yml": "Post:\n  Topk:\n    label_list:\n" + lines("    - {n}"),
    "names.json": json.dumps({"names": NAMES}),
    "inverse.json": json.dumps({name: NAMES.index(name) for name in sorted(NAMES)}),
    "from-one.json": json.dumps(dict(enumerate(NAMES, 1))),
    "synsets.json": json.dumps({f"n0144076{index}": name for index, name in enumerate(NAMES)}),
    "coco.json": json.dumps({"categories": [{"id": id, "name": n} for id, n in zip((1, 2, 5), NAMES, strict=True)]}),
    "json.txt": json.dumps(NAMES, indent=1),
    "dict.txt": "{" + lines(" {i}: {n!r},") + "}",
    "classes.py": f"# The classes\nCLASSES = {tuple(NAMES)}\n",
    "quoted.txt": lines('"{n}",'),
    "synset.txt": lines("n0144076{i} {n}"),
    "spaced.txt": lines("{i}  {n}"),
    "colon.txt": lines("{i}:{n}"),
    "dotted.txt": lines("{i}. {n}", 1),
    "shuffled.txt": "".join(sorted(lines("{i}: {n}").splitlines(True), reverse=True)),
    "numbered-synsets.txt": lines("{i} n0144076{i} {n}"),
    "trailing.txt": lines("{n} {i}"),
    "tabs.txt": lines("{i}\t{n}"),
    "comments.txt": "# The classes\n" + lines("{n}"),
    "yamnet.csv": "index,mid,display_name\n" + lines('{i},/m/09x{i}r,"{n}"'),
    "open-images.csv": lines('/m/01{i}k,"{n}"'),
    "excel.csv": "\ufeffsep=;\r\nClass Name;Class ID;\r\n" + lines("{n};{i};\r") + ";;\r\n",
    "pandas.csv": ",label\n" + lines('{i},"{n}"'),
    "column.csv": "name\n" + lines('"{n}"'),
    "row.csv": 'dog,no,"café, small"\n',
    "table.txt": "id,name\n" + lines('{i},"{n}"'),
    "map.pbtxt": lines('item {{\n  name: "/m/{i}"\n  id: {i}\n  display_name: "{n}"\n  keypoints {{ id: 0 }}\n}}', 1),
    "map.prototxt": lines("item {{ name: '{n}' label: {i} }}  # a comment").replace("é", r"\303\251"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_names(tmp_path, name):
    assert labels_from(tmp_path / name, LAYOUTS[name]) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["class 0", "class 1", "class 2"],
        ["10 euro note", "20 cent coin", "50 mph"],
        ["0-2", "3-9", "10-19"],
        ["1:1", "4:3", "16:9"],
        ["0.5", "1.0", "1.5"],
        ["0", "1", "2"],
        ["[PAD]", "[UNK]", "#"],
        ["<unk>", "-", "{"],
        ["Boeing 747", "Airbus 320", "Cessna 172"],
        ["name", "date", "total"],
    ],
    ids=lambda names: names[0],
)
def test_names_that_look_like_a_layout_stay_as_they_are(tmp_path, names):
    assert labels_from(tmp_path / "labels.txt", "\n".join(names)) == names


def test_accents_that_are_stored_apart_are_joined_to_their_letters(tmp_path):
    assert labels_from(tmp_path / "labels.txt", "cafe\u0301\nthe\u0301\nlait") == ["caf\xe9", "th\xe9", "lait"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "0 dog\n1 cat\ncow\n", "a number and a name on most lines, but not on 'cow'"),
        ("a.txt", "0: dog\n1: cat\n1: cow\n", "two names for class 1"),
        ("a.txt", "64 128 64 dog\n0 0 0 cat\n9 9 9 cow\n", "table of colours"),
        ("a.txt", "n02119789 1 fox\nn02100735 2 dog\nn02110185 3 cat\n", "a synset, a number and a name"),
        ("a.txt", "{0: 'dog',\n 1: 'cat',\n 2: 'cow'", "neither as JSON nor as Python"),
        ("a.txt", "<?xml version='1.0'?>\n<a>\n</a>", "markup"),
        ("a.csv", "dog,animal\ncat,animal\noak,tree\n", "row of headings"),
        ("a.csv", "0,dog\n1,cat, small\n2,cow\n", "is a table"),
        ("a.yaml", "train: a\nval: b\ntest: c\n", "a mapping with the keys train, val, test"),
        ("a.yaml", "names: [dog, cat\n", "not valid YAML"),
        ("a.json", '{"0": "dog", "1": "cat", "1": "cow", "2": "ox"}', "twice"),
        ("a.pbtxt", "item {\n id: 1\n name: 'dog'", "label map that is cut off"),
        ("a.data", "classes = 3\ntrain = a.txt\nnames = a.names", "settings"),
    ],
    ids=lambda value: value[:12],
)
def test_other_layouts_are_refused_by_name(tmp_path, name, text, cause):
    with pytest.raises(PipelineError, match=f"{name} .*{cause}"):
        labels_from(tmp_path / name, text)


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.txt", "0 face", ["face"]),
        ("a.csv", "0,face", ["face"]),
        ("a.txt", "0 n/a\n1 n/a\n2 n/a\n3 dog", ["n/a", "n/a", "n/a", "dog"]),
        ("a.csv", '0,"tabby\ncat"\n1,hot\xa0dog', ["tabby cat", "hot dog"]),
    ],
)
def test_one_class_placeholders_and_pasted_spaces(tmp_path, name, text, names):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert list(read_labels(tmp_path / name)) == names


def test_a_first_background_can_be_skipped(tmp_path):
    text = lines("{n}", names=["background", *NAMES])
    with pytest.raises(PipelineError, match=r"3 classes, but a.txt has 4 names.*`skip_labels: 1`.*'background'"):
        labels_from(tmp_path / "a.txt", text)
    assert labels_from(tmp_path / "a.txt", text, skip_labels=1) == NAMES
    with pipeline_with(["background", *NAMES], skip_labels=1) as pipeline:
        assert pipeline.run(FALLING).best[0].label == "dog"


@pytest.mark.parametrize("written", [repr, json.dumps])
def test_an_exporters_metadata_is_the_default(written):
    assert [
        best.label for best in bound(TopK(), metadata={"names": written(dict(enumerate(NAMES)))}).run(FALLING)
    ] == NAMES
    assert bound(TopK(), metadata={"names": "something else"}).run(FALLING)[0].label == "0"


@pytest.mark.parametrize(("scores", "index"), [([0, 0.9, 0, 0], 1), ([0.9, 0, 0], 0)])
def test_numbers_from_one_suit_a_detector_with_or_without_a_background(tmp_path, scores, index):
    (tmp_path / "a.txt").write_text(lines("{i} {n}", 1), encoding="utf-8")
    op = bound(Detections(format="boxes", labels="a.txt"), tmp_path)
    (found,) = op.run(np.float32([[[0, 0, 9, 9]]]), np.float32([[scores]]))
    assert (found.index, found.label) == (index, "dog")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text()))
def test_packed_names_are_the_names(names):
    assert list(Names.of(names)) == names
    assert list(Names.of(names).without_blanks) == [name for name in names if name]


MANY = [f"é{index}\U0001f415" for index in range(2000)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(dict(enumerate(MANY)), ensure_ascii=False)),
        ("a.json", json.dumps([{"id": index, "name": name} for index, name in enumerate(MANY)])),
        ("a.txt", repr(dict(enumerate(MANY)))),
        ("a.yaml", lines("- {n}", names=MANY[:500])),
        ("a.pbtxt", lines("item {{ id: {i} name: '{n}' }}", names=MANY)),
        ("a.txt", lines("{n}", names=MANY * 10)),
    ],
    ids=["json", "records", "python", "yaml", "pbtxt", "lines"],
)
def test_reading_takes_no_more_than_the_room_that_it_asks_for(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    asked = []
    read_labels(tmp_path / name, lambda nbytes, _: asked.append(nbytes))
    assert allocated(read_labels, tmp_path / name) <= max(asked) + (256 << 10)
