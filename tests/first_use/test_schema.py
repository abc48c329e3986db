"""The JSON Schema agrees with `check`."""

import json

import pytest
from jsonschema import Draft202012Validator

from support.data import ROOT
from support.newcomer import tightrope
from tightrope.loading.files import builtins
from tightrope.loading.yaml_file import parse_value, read_yaml

FILES = [*builtins().values(), *sorted((ROOT / "samples").rglob("*.yaml"))]
GOOD = """{
  memory: 1.5GiB, inputs: {photo: image, x: {type: tensor, shape: [1, -1, "?", null]}},
  models: {a: a.onnx, b: {path: b.onnx, batch: 4, shapes: {x: [1, 32..64, [8, 16]]}}},
  devices: {cpu: {threads: 2}}, state: {h: {initial: h.npy, next: x}},
  nodes: {
    small: {op: resize, in: photo, size: {like: a}, filter: bicubic, when: "x.0 > 1", else: {value: 1}},
    own: {op: "mine.py:Mine", anything: 1},
    loop: {for_each: x, as: row, nodes: {best: {op: top_k, k: 2, labels: [0, 1]}}, outputs: best},
    call: {op: python, call: "f.py:f", memory: 8MiB, returns: text, with: {n: 1}},
    other: {op: pipeline, file: classify, set: {nodes.best.k: 1}}},
  outputs: [loop]}"""


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(tightrope("schema").stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_it_accepts_every_built_in_and_sample(validator, file):
    validator.validate(read_yaml(file).data)


def test_it_accepts_short_and_long_forms(validator):
    validator.validate(parse_value(GOOD))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("outputs: [loop]", "output: [loop]"),
        ("1.5GiB", "1.5 gigs"),
        ("photo: image", "photo: imge"),
        ("batch: 4", "bach: 4"),
        ("threads: 2", "threads: two"),
        ("next: x", "nxt: x"),
        ("op: resize", "op: resise"),
        ("op: resize", "opp: resize"),
        ("bicubic", "cubic"),
        ("like: a", "liek: a"),
        ("when:", "wen:"),
        ("k: 2", "kk: 2"),
        ("k: 2", "k: 0"),
        ("as: row", "ass: row"),
        ("with:", "arguments:"),
        ("file: classify, ", ""),
    ],
)
def test_it_rejects_typos(validator, right, wrong):
    assert GOOD.count(right) == 1
    assert not validator.is_valid(parse_value(GOOD.replace(right, wrong)))
