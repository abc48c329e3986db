import textwrap
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from tightrope.loading import files, limits, load
from tightrope.loading.yaml_file import parse_value
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.spec import ModelSpec, NodeSpec, PipelineSpec
from tightrope.schemas.validation import problems_from

BASIC = """\
inputs:
  photo: image
models:
  short: short.onnx
  long: {path: long.onnx, batch: 8, shapes: {input.1: [1, 3, 32..64]}}
nodes:
  rgb: {op: decode, in: photo}
  best: {op: top_k, k: 5, mean: [1, 2, 3], labels: café.txt}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    builtin = tmp_path / "installed"
    builtin.mkdir()
    (builtin / "classify.yaml").write_text(BASIC, encoding="utf-8")
    monkeypatch.setattr(files, "_BUILTIN", builtin)
    monkeypatch.chdir(tmp_path)


def write(text, name="p.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text), encoding="utf-8")
    return name


def including(*names, extra=""):
    nodes = "".join(f"  n{i}: {{op: pipeline, file: {name}{extra}}}\n" for i, name in enumerate(names))
    return f"inputs: {{x: image}}\nnodes:\n{nodes}"


def faults(source, overrides=None):
    def gather(document):
        return [*document.problems, *(each for inner in document.includes.values() for each in gather(inner))]

    try:
        return [str(each) for each in gather(load(source, overrides))]
    except PipelineError as error:
        return [str(each) for each in error.problems]


def test_a_file_knows_its_lines(tmp_path):
    document = load(write(BASIC, "sub/mine.yaml"))
    assert (document.name, document.folder, document.problems) == ("mine", tmp_path / "sub", ())
    assert document.locate(("nodes", "best", "k")) == "sub/mine.yaml:8"
    assert document.locate(("models", "short", "path")) == "sub/mine.yaml:4"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    Path("saved.yaml").write_text(BASIC, encoding=encoding, newline=newline)
    assert load("saved.yaml").spec == load(write(BASIC)).spec
    assert load("saved.yaml").locate(("nodes", "best")) == "saved.yaml:8"


def test_another_encoding_is_named():
    Path("p.yaml").write_text(BASIC, encoding="cp1252")
    assert faults("p.yaml") == ["p.yaml:8: this is not UTF-8 text; a pipeline is a YAML file, saved as UTF-8"]


def test_scalars_are_yaml_1_2():
    node = "  n: {a: 1e-3, b: no, c: 2024-01-02, d: 010, e: '5', f: ~, g: true, h: 1:30, i: !!str 7, j: -_, k: {0: x}}"
    assert load(write(BASIC + node)).spec.nodes["n"].parameters == {
        "a": 0.001,
        "b": "no",
        "c": "2024-01-02",
        "d": 10,
        "e": "5",
        "f": None,
        "g": True,
        "h": "1:30",
        "i": "7",
        "j": "-_",
        "k": {0: "x"},
    }


def test_an_override_changes_one_use_of_an_anchor():
    more = "  a: &base {op: resize, size: [1, 2]}\n  b: {filter: area, <<: *base, op: pad}\n  c: *base\n"
    nodes = load(write(BASIC + more), {"nodes.c.size.0": 9}).spec.nodes
    assert (nodes["b"].op, nodes["b"].parameters) == ("pad", {"size": [1, 2], "filter": "area"})
    assert (nodes["a"].parameters["size"], nodes["c"].parameters["size"]) == ([1, 2], [9, 2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BASIC + "  rgb: {op: decode}\n", "p.yaml:9: nodes.rgb: the key 'rgb' is given twice, on line 7 and line 9"),
        (BASIC + "\tmore: {op: decode}\n", "p.yaml:9: YAML does not allow a tab here; indent with spaces"),
        ("inputs:\n  a: image\n\tb: image\n", "p.yaml:3: YAML does not allow a tab here"),
        (BASIC + "  more: {op: decode\n", "flow mapping from line 9"),
        (BASIC + '  more: {labels: "C:\\Users\\me"}\n', "single quotes"),
        (BASIC + "  more: !!python/object:os.system {}\n", "p.yaml:9: the tag"),
        (BASIC + "  more: &me {nodes: *me}\n", "p.yaml:9: the alias *me"),
        (BASIC + "---\n" + BASIC, "p.yaml:10: a second document"),
        ("# nothing\n", "this one is empty"),
        ("- a\n", "not ['a']"),
        (BASIC.replace("nodes:", "node:"), "p.yaml:6: node: unknown key 'node'; did you mean 'nodes'?"),
        (BASIC + "memory: lots\n", "p.yaml:9: memory: 'lots' is not a size"),
        (BASIC + "version: 2\n", "p.yaml:9: version: must be 1, not 2"),
        (BASIC + "  more: decode\n", "p.yaml:9: nodes.more: must be a mapping, not 'decode'"),
        (BASIC + "  more: {in: 3}\n", "nodes.more.in: must be text, a mapping or a list, not 3"),
        (BASIC + "  more: {in: {a: 3}}\n", "nodes.more.in.a: must be text or a mapping, not 3"),
        (BASIC + "  a.b: {op: decode}\n", "p.yaml:9: nodes.a.b: 'a.b' cannot be a name"),
        (BASIC + "  7: {op: decode}\n", "p.yaml:9: nodes.7: the key 7 must be a name"),
    ],
)
def test_one_mistake_gives_one_located_sentence(text, expected):
    (message,) = faults(write(text))
    assert expected in message


def test_every_fault_is_reported_and_the_rest_stays_usable():
    document = load(
        write("""\
        inputs: {photo: imag}
        models:
          a: {path: a.onnx, bacth: 2}
          b: {path: b.onnx, batch: 0}
          c:
        state:
        nodes:
          each:
            for_each: photo
            nodes:
              bad: {op: crop, in: 1}
              good: {op: crop}
        output: [each]
        """)
    )
    assert sorted(int(each.where.split(":")[1]) for each in document.problems) == [1, 3, 4, 11, 13]
    assert document.broken == {("inputs", "photo"), ("models", "b"), ("nodes", "each", "nodes", "bad")}
    assert document.spec.models["a"].path == "a.onnx"
    assert [node.op for node in document.spec.nodes["each"].nodes.values()] == [None, "crop"]


def test_builtins_are_shadowed_by_files_and_not_by_folders():
    Path("classify").mkdir()
    assert load("classify").folder.name == "installed"
    assert load(write(BASIC, "classify.yaml")).folder == Path.cwd()
    assert "did you mean 'classify'?" in faults("clasify")[0]
    assert "is a folder" in faults("installed")[0]
    assert "the built-ins are classify" in faults("x" * 5000)[0]


def test_python_objects_give_the_same_spec_and_are_left_alone():
    data = {"inputs": {"x": "tensor"}, "models": {"m": ModelSpec(data=b"1", batch=2)}, "nodes": {"n": {"k": 1}}}
    spec = PipelineSpec.model_validate(data)
    assert load(data).spec == load(spec).spec == spec
    for source in (data, spec):
        changed = load(source, {"nodes.n.k": 2, "models.m": Path("m.onnx")}).spec
        assert changed.nodes["n"] == NodeSpec(k=2)
        assert changed.models["m"] == ModelSpec(path=Path.cwd() / "m.onnx", batch=2)
    assert data["nodes"]["n"] == spec.nodes["n"].parameters == {"k": 1}


def test_overrides(tmp_path):
    overrides = {
        "models.long": "new.onnx",
        "models.long.shapes.input.1.2": 48,
        "models.long.options.session.disable_prepacking": "1",
        "models.short.batch": 4,
        "inputs.photo.max_pixels": 100,
        "nodes.best.mean.1": 7,
        "nodes.best.labels": "names.txt",
        "nodes.rgb.call": "mine.py:run",
        "devices.cuda:0.options.a": 1,
        "memory.cuda:0": "1KiB",
    }
    document = load(write(BASIC + "memory: 2KiB", "sub/p.yaml"), overrides)
    spec = document.spec
    assert document.problems == ()
    assert spec.models["long"] == ModelSpec(
        path=tmp_path / "new.onnx", batch=8, shapes={"input.1": (1, 3, 48)}, options={"session.disable_prepacking": "1"}
    )
    assert spec.models["short"] == ModelSpec(path="short.onnx", batch=4)
    assert spec.inputs["photo"].max_pixels == 100
    assert spec.nodes["best"].parameters == {"k": 5, "mean": [1, 7, 3], "labels": str(tmp_path / "names.txt")}
    assert spec.nodes["rgb"].parameters == {"call": f"{tmp_path / 'mine.py'}:run"}
    assert (spec.devices["cuda:0"].options, spec.memory) == ({"a": 1}, {"host": 2048, "cuda:0": 1024})
    assert document.locate(("nodes", "best", "labels")) == "--set nodes.best.labels"
    assert document.locate(("nodes", "best", "k")) == "sub/p.yaml:8"
    assert load("classify", {"models.short": "hf://a/b"}).spec.models["short"].path == "hf://a/b"


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("model.short", "did you mean 'models'?"),
        ("models.shrot", "did you mean 'short'?"),
        ("nodes.bets.k", "did you mean 'best'?"),
        ("models.short.bacth", "did you mean 'batch'?"),
        ("nodes.best.mean.3", "a list of 3"),
        ("nodes.best.k.x", "nodes.best.k is 5"),
        ("nodes..k", "not a dotted path"),
        ("models.short.batch", "must be a whole number, not 'x'"),
    ],
)
def test_a_bad_override_is_blamed(key, expected):
    (message,) = faults("classify", {key: "x"})
    assert message.startswith(f"--set {key}: ")
    assert expected in message


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("1e-3", 0.001), ("false", False), ("[1, a]", [1, "a"]), ("'3'", "3"), ("a #1: b", "a #1: b")],
)
def test_values_on_the_command_line(text, value):
    assert parse_value(text) == value


def test_includes_start_from_the_including_file(tmp_path):
    write(BASIC, "sub/inner.yaml")
    outer = including("inner.yaml", "classify.yaml", extra=", set: {models.short: mine.onnx}")
    outer += "  each: {for_each: x, nodes: {deep: {op: pipeline, file: classify}}}\n"
    document = load(write(outer, "sub/outer.yaml"), {"nodes.n1.set.models.short": "typed.onnx"})
    first, second = document.includes["nodes", "n0"], document.includes["nodes", "n1"]
    assert first.spec.models["short"].path == str(tmp_path / "sub" / "mine.onnx")
    assert second.spec.models["short"].path == str(tmp_path / "typed.onnx")
    assert (first.locate(("models", "short")), first.locate(("nodes",))) == ("sub/outer.yaml:3", "sub/inner.yaml:6")
    assert document.includes["nodes", "each", "nodes", "deep"].spec.models["short"].path == "short.onnx"


def test_a_bad_include_breaks_only_its_node():
    write("a: [", "torn.yaml")
    document = load(write(including("gone.yaml", "torn.yaml", "classify, sett: {}", "classify")))
    assert document.broken == {("nodes", "n0"), ("nodes", "n1"), ("nodes", "n2")}
    assert [each.where for each in document.problems] == ["p.yaml:3", "torn.yaml:1", "p.yaml:5"]
    assert list(document.includes) == [("nodes", "n3")]


def test_an_include_cycle_is_located():
    write(including("a.yaml"), "b.yaml")
    assert faults(write(including("b.yaml"), "a.yaml")) == [
        "b.yaml:3: nodes.n0.file: these includes form a cycle: a.yaml -> b.yaml -> a.yaml"
    ]


def test_a_thousand_nodes_load():
    nodes = "".join(f"  n{i}: {{op: softmax}}\n" for i in range(1000))
    assert len(load(write(BASIC + nodes)).spec.nodes) == 1002


@pytest.mark.parametrize(
    "text",
    [
        "#" * (limits.FILE_BYTES + 1),
        "a: " + "[" * 100_000,
        "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
        "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200)),
        "inputs: {x: image}\nnodes: " + "{n: {nodes: " * 40 + "{}" + "}}" * 40,
    ],
    ids=["size", "depth", "aliases", "depth by aliases", "blocks"],
)
def test_limits_on_a_file(text):
    (message,) = faults(write(text))
    assert "the limit" in message


@pytest.mark.parametrize(("width", "depth", "expected"), [(1, 40, "nest too deeply"), (10, 8, "too many nodes")])
def test_limits_on_includes(width, depth, expected):
    write(BASIC, "0.yaml")
    for level in range(depth):
        top = write(including(*[f"{level}.yaml"] * width), f"{level + 1}.yaml")
    (message,) = faults(top)
    assert expected in message


WORDS = st.sampled_from(
    ["inputs", "nodes", "models", "state", "memory", "outputs", "op", "pipeline", "file", "set", "in", "x", "initial"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS | st.integers(0, 1), inner, max_size=3),
    max_leaves=8,
)
STARTS = st.sampled_from(["", "nodes.best.", "models.long.", "inputs.photo.", "nodes.n.", "models.long.shapes."])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(start=STARTS, key=WORDS, value=VALUES)
def test_any_value_anywhere_loads_or_is_explained(start, key, value):
    data = {
        "inputs": {"photo": "image"},
        "models": {"long": "a.onnx"},
        "nodes": {"best": {"op": "top_k"}, "n": {"op": "pipeline", "file": "classify"}},
    }
    for message in faults(data, {start + key: value}):
        assert "Input should" not in message
        assert "function-" not in message


class Like(BaseModel):
    model_config = ConfigDict(extra="forbid")
    like: str


class Parameters(BaseModel):
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | Like = 1
    filter: Literal["bilinear", "bicubic"] | None = None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"size": 0}, "n.size: must be more than 0, not 0"),
        ({"size": "big"}, "n.size: must be a whole number, a list or a mapping, not 'big'"),
        ({"size": [1, 2.5]}, "n.size.1: must be a whole number, not 2.5"),
        ({"size": [1]}, "n.size: [1] has too few entries"),
        ({"size": [1, 2, 3]}, "n.size: takes at most 2 entries, not [1, 2, 3]"),
        ({"size": {"liek": "m"}}, "n.size.liek: unknown key 'liek'; did you mean 'like'?"),
        ({"filter": "cubic"}, "n.filter: must be 'bilinear' or 'bicubic', not 'cubic'; did you mean 'bicubic'?"),
    ],
)
def test_parameters_get_one_sentence(given, expected):
    with pytest.raises(ValidationError) as caught:
        Parameters.model_validate(given)
    assert [str(each) for each in problems_from(caught.value, Parameters, ("n",))] == [expected]
