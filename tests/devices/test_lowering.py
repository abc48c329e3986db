"""Small ops run on the device, and agree with their host selves."""

import numpy as np
import onnx
import pytest

from support.chains import WIDTH, X, chain, copies_in
from support.graphs import one_model, plain, scale
from tightrope import ImageType, InputError, Pipeline, TensorType
from tightrope.nodes.ops.cast import Cast
from tightrope.nodes.ops.mean import Mean
from tightrope.nodes.ops.normalize import Normalize
from tightrope.nodes.ops.softmax import Softmax
from tightrope.runtime.planning.lower import as_text
from tightrope.schemas.values import Frame, Image, type_of

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (5, 7, 3), np.uint8)
PICTURE = Image(PIXELS, Frame.of_original(5, 7))
P, Q = RANDOM.standard_normal((2, 2, 6, 1), np.float32)


@pytest.mark.parametrize(
    ("op", "values"),
    [
        (Normalize(), [PICTURE]),
        (Normalize(mean=(0.1, 0.5, 0.9), std=(1, 2, 3), channels="bgr"), [PICTURE]),
        (Normalize(scale=1, mean=127.5, layout="nhwc", dtype="float16"), [PICTURE]),
        (Cast(dtype="float16"), [P]),
        (Cast(dtype="float32"), [PIXELS]),
        (Softmax(), [P]),
        (Softmax(axis=0), [P.astype(np.float16)]),
        (Mean(), [P, Q]),
        (Mean(weights=(0, 3, 1)), [P * np.inf, Q, P.astype(np.float16)]),
        (Mean(axis=-2), [P]),
    ],
)
def test_a_lowered_op_computes_what_the_op_does(op, values):
    lowered, expected = op.lower(*map(type_of, values)), op.run(*values)
    fed = [lowered.before.run(*values)] if lowered.before else values
    got = plain(onnx.parser.parse_model(as_text(lowered)), dict(zip(lowered.inputs, fed, strict=True)))["y"]
    assert type_of(got) == type_of(expected)
    np.testing.assert_allclose(got, expected, atol=1e-3 if got.dtype == np.float16 else 1e-6)


def test_what_a_device_would_get_wrong_stays_on_the_host():
    varying = TensorType("float32", (4, None))
    assert Normalize(dtype="int8").lower(ImageType()) is None
    assert Cast(dtype="int32").lower(varying) is None
    assert Softmax().lower(varying) is None
    assert Mean().lower(varying, varying) is None


def test_pixels_go_up_as_bytes(device):
    spec = one_model(scale(shape=(1, 3, None, None))) | {"inputs": {"x": "image"}}
    normalize = Normalize(mean=(0.485, 0.456, 0.406), std=0.2, channels="bgr")
    spec["nodes"] = {"rgb": {"op": "decode"}, "pixels": {"op": normalize}, **spec["nodes"]}
    with Pipeline(spec, device=device) as pipeline:
        np.testing.assert_allclose(pipeline.run(PIXELS)["y"], 2 * normalize.run(PICTURE), atol=1e-5)
        assert pipeline.stats().bytes_to_device == PIXELS.nbytes
        assert list(pipeline.plan().models) == ["m"]  # The op would be listed if any of it fell back.


def test_ops_between_two_models_force_no_copy(device):
    between = {
        "shares": {"op": "softmax"},
        "half": {"op": "cast", "dtype": "float16"},
        "both": {"op": "mean", "in": ["a", "half"], "weights": [1, 3]},
    }
    with Pipeline(chain(between=between), device="cpu") as pipeline:
        expected = pipeline.run(X)["b"]
    with Pipeline(chain(between=between), device=device) as pipeline:
        np.testing.assert_allclose(pipeline.run(X)["b"], expected, atol=1e-4)
        assert len(copies_in(pipeline)) == pipeline.stats().copies == 2
        assert list(pipeline.plan().models) == ["a", "b"]


def test_ranking_on_the_device_keeps_ties_infinities_labels_and_errors(device):
    spec = one_model(scale(shape=(1, WIDTH)))
    spec["nodes"]["best"] = {"op": "top_k", "k": 4, "labels": [f"class {index}" for index in range(WIDTH)]}
    scores = np.full((1, WIDTH), -np.inf, np.float32)
    scores[0, [300, 9, 70]] = 1, 1, 2
    with Pipeline(spec, device=device) as pipeline:
        best = [(each.label, each.score) for each in pipeline.run(scores)["best"]]
        assert best == [("class 70", 4), ("class 9", 2), ("class 300", 2), ("class 0", -np.inf)]
        scores[0, 400] = np.nan
        with pytest.raises(InputError, match="NaN"):
            pipeline.run(scores)


def test_skipped_nodes_and_loops_on_the_device(device):
    spec = chain(last={"op": "top_k", "k": 5, "softmax": True})
    spec["inputs"] = {"rows": {"type": "tensor", "shape": [None, 1, WIDTH], "dtype": "float32"}}
    nodes = spec["nodes"]
    nodes["again"] = {"op": "infer", "model": "a", "in": "b", "when": "best.0.index == 21", "else": "a"}
    spec["nodes"] = {"each": {"for_each": "rows", "nodes": nodes}}
    answers = []
    for where in ("cpu", device):
        with Pipeline(spec, device=where) as pipeline:
            answers.append(pipeline.run(np.stack([X, -X]))["each"])
    np.testing.assert_allclose(*answers, atol=1e-4)
