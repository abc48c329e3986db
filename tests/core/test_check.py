import textwrap

import numpy as np
import pytest
from onnx import TensorProto

from support.graphs import layers, model, node, saved, scale
from tightrope import InputSpec, ModelSpec, NodeSpec, Pipeline, PipelineError, PipelineSpec, signature
from tightrope.loading import load
from tightrope.runtime.build_graph import check


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    saved(scale(shape=(1, 3, 8, 8)), folder / "pixels.onnx")
    saved(layers(1, 64), folder / "wide.onnx", save_as_external_data=True, location="wide.bin")
    half = model([node("Neg", ["x"], ["y"])], {"x": [1, 3, 8, 8]}, {"y": [1, 3, 8, 8]}, dtype=TensorProto.FLOAT16)
    saved(half, folder / "half.onnx")
    return folder


def problems(folder, text):
    (folder / "p.yaml").write_text(textwrap.dedent(text).lstrip())
    with pytest.raises(PipelineError) as refusal:
        check(load(folder / "p.yaml"))
    return [str(each).replace(f"{folder}/", "") for each in refusal.value.problems]


def test_every_problem_comes_at_once_and_none_is_false(folder):
    found = problems(
        folder,
        """
        inputs: {photo: image}
        models: {net: pixels.onnx, gone: pixel.onnx}
        memroy: 1GiB
        nodes:
          rgb: {op: decode, in: foto}
          small: {op: resise, size: [8, 8]}
          square: {op: center_crop, sise: 8}
          pixels: {op: normalize}
          a: {op: infer, model: nett}
          b: {op: infer, model: gone}
          best: {op: top_k}
        outputs: [best.0.lable]
        """,
    )
    wanted = [(2, "'pixels.onnx'"), (3, "'memory'"), (5, "'photo'"), (6, "'resize'"), (7, "'size'"), (9, "'net'")]
    for line, meant in [*wanted, (12, "'label'")]:
        assert any(each.startswith(f"p.yaml:{line}:") and f"did you mean {meant}" in each for each in found), found
    assert {each.split(":")[1] for each in found} == {"2", "3", "5", "6", "7", "9", "12"}


def test_a_mismatch_between_models_names_both_sides(folder):
    (found,) = problems(
        folder,
        """
        inputs: {x: tensor}
        models: {first: pixels.onnx, second: wide.onnx}
        nodes:
          a: {op: infer, model: first}
          b: {op: infer, model: second}
        """,
    )
    assert found == (
        "p.yaml:5: nodes.b: a (p.yaml:4) gives float32 [1, 3, 8, 8], "
        "but input 'x' of model 'second' needs float32 [1, 64]"
    )


@pytest.mark.parametrize(
    ("file", "normalize", "said"),
    [
        ("half.onnx", "", ("float32", "float16", "dtype: float16")),
        ("pixels.onnx", ", layout: nhwc", ("[1, 8, 8, 3]", "layout: nchw")),
    ],
)
def test_a_mismatch_names_the_setting_that_fixes_it(folder, file, normalize, said):
    (found,) = problems(
        folder,
        f"""
        inputs: {{photo: image}}
        models: {{net: {file}}}
        nodes:
          rgb: {{op: decode}}
          small: {{op: resize, size: {{like: net}}}}
          pixels: {{op: normalize{normalize}}}
          out: {{op: infer, model: net}}
        """,
    )
    assert all(each in found for each in said)


def test_each_cycle_is_named_once(folder):
    found = problems(
        folder,
        """
        inputs: {x: tensor}
        nodes:
          a: {op: softmax, in: b}
          b: {op: softmax}
          after: {op: softmax}
          own: {op: softmax, in: own}
        """,
    )
    assert len(found) == 2
    assert found[0].startswith("p.yaml:3:") and "a -> b -> a" in found[0]
    assert found[1].startswith("p.yaml:6:") and "own -> own" in found[1]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("{op: softmax, when: 'x >'}", "nodes.n.when"),
        ("{op: softmax, else: x}", "`else` needs a `when`"),
        ("{op: softmax, keep: x}", "belongs to a `for_each`"),
        ("{for_each: best.0, nodes: {m: {op: softmax}}}", "needs a list"),
        ("{for_each: best, node: {}}", "did you mean 'nodes'"),
        ("{op: softmax, in: best.label}", "best.0.label"),
        ("{op: softmax, in: best.7}", "at most 5"),
        ("{op: crop, in: x}", "nothing is wired to 'box'"),
        ("{op: python, call: 'math:sqrtt'}", "did you mean 'sqrt'"),
        ("{op: python, call: 'textwrap:dedent', with: {tabs: 1}}", "tabs"),
        ("{op: 'math:sqrt'}", "op: python"),
        ("{op: pipeline, file: p.yaml}", "cycle"),
        ("{in: x}", "needs `op` or `for_each`"),
    ],
)
def test_a_bad_node_is_located(folder, written, said):
    found = problems(folder, f"inputs: {{x: tensor}}\nnodes:\n  best: {{op: top_k}}\n  n: {written}\n")
    assert found[0].startswith("p.yaml:4:")
    assert said in found[0]


def test_the_same_pipeline_from_a_file_a_dict_and_objects(folder):
    (folder / "same.yaml").write_text(
        "inputs: {x: tensor}\nmodels: {m: pixels.onnx}\nnodes: {y: {op: infer, model: m}}"
    )
    path = folder / "pixels.onnx"
    data = {"inputs": {"x": "tensor"}, "models": {"m": str(path)}, "nodes": {"y": {"op": "infer", "model": "m"}}}
    objects = PipelineSpec(
        inputs={"x": InputSpec(type="tensor")},
        models={"m": ModelSpec(path=path)},
        nodes={"y": NodeSpec(op="infer", model="m")},
    )
    for spec in (folder / "same.yaml", data, objects):
        with Pipeline.load(spec) as pipeline:
            assert (pipeline.run(np.ones((1, 3, 8, 8), np.float32))["y"] == 2).all()


def test_a_signature_is_readable(folder):
    found = signature(folder / "wide.onnx")
    assert [(name, each.dtype, each.shape, each.nbytes) for name, each in found.inputs.items()] == [
        ("x", "float32", (1, 64), 256)
    ]
    assert (list(found.outputs), found.weight_bytes) == (["y"], 4 * 64 * 64)


def test_a_thousand_nodes_are_planned():
    nodes = {f"n{index}": {"op": "softmax"} for index in range(1000)}
    with Pipeline({"inputs": {"x": {"type": "tensor", "shape": [1, 4]}}, "nodes": nodes}) as pipeline:
        assert pipeline.run([[1.0, 2.0, 3.0, 4.0]])["n999"] == pytest.approx(np.full((1, 4), 0.25))
