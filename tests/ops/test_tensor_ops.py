import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose
from pydantic import ValidationError

from support.ops import allocated
from tightrope.nodes.base import Mismatch
from tightrope.nodes.ops.cast import Cast
from tightrope.nodes.ops.dequantize import Dequantize
from tightrope.nodes.ops.l2_normalize import L2Normalize
from tightrope.nodes.ops.mean import Mean
from tightrope.nodes.ops.mean_pool import MeanPool
from tightrope.nodes.ops.softmax import Softmax
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, TensorType, TextType
from tightrope.schemas.values import Record, type_of

CALLS = [
    (Softmax(), 1),
    (Softmax(axis=0), 1),
    (L2Normalize(), 1),
    (L2Normalize(axis=0), 1),
    (Mean(), 3),
    (Mean(axis=0), 1),
    (MeanPool(), 1),
    (Cast(dtype="int8"), 1),
    (Cast(dtype="uint64"), 1),
    (Cast(dtype="float16"), 1),
    (Dequantize(scale=0.5, zero_point=3), 1),
]


@pytest.mark.parametrize(("op", "count"), CALLS, ids=repr)
@pytest.mark.parametrize("shape", [(1, 500, 600), (300_000, 1, 1)])
def test_contracts_give_the_type_and_cover_the_memory(op, count, shape):
    for dtype in ["int8", "int64"] + ([] if isinstance(op, Dequantize) else ["bool", "float16", "float32", "float64"]):
        values = [np.ones(shape, dtype, order="F")] * count
        values[0].flags.writeable = False
        result = op.run(*values)
        assert type_of(result) == op.contract(*map(type_of, values)).output
        assert result.flags.c_contiguous
        assert not np.shares_memory(result, values[0])
        assert allocated(op.run, *values) <= op.cost(*values), dtype


@pytest.mark.parametrize(("op", "count"), CALLS, ids=repr)
def test_contracts_take_vague_tensors_and_nothing_else(op, count):
    for vague in (UNKNOWN, TensorType(), TensorType("int8", (None, None, None))):
        assert isinstance(op.contract(*[vague] * count).output, TensorType)
    with pytest.raises(Mismatch, match="needs a tensor"):
        op.contract(*[TextType()] * count)


def test_softmax():
    logits = np.log([[1, 3], [1, 1]]) + 5000
    assert_allclose(Softmax().run(logits), [[0.25, 0.75], [0.5, 0.5]])
    assert_allclose(Softmax(axis=0).run(logits), [[0.5, 0.75], [0.5, 0.25]])
    assert_allclose(Softmax().run(logits[0].reshape(1, 2, 1, 1)).ravel(), [0.25, 0.75])
    assert Softmax().run(np.array([0, -np.inf])).tolist() == [1, 0]


def test_mean():
    a, b = np.array([60000, 0], np.float16), np.array([60000, 4], np.float16)
    assert Mean().run(a, b).tolist() == [60000, 2]
    assert Mean(weights=[1, 3]).run(a, b).tolist() == [60000, 3]
    assert Mean(axis=-1).run(np.array([[255, 254]], np.uint8)).tolist() == [254.5]
    assert type_of(Mean(axis=0).run(a)) == TensorType("float16", ())
    merged = Mean().contract(TensorType("float16", (None, 3)), TensorType("float32", (1, None)))
    assert merged.output == TensorType("float32", (1, 3))


def test_l2_normalize():
    vectors = np.array([[3, 4], [0, 0], [3e30, 4e30], [-3e-30, 4e-30]], np.float32)
    assert_allclose(L2Normalize().run(vectors), [[0.6, 0.8], [0, 0], [0.6, 0.8], [-0.6, 0.8]], rtol=1e-6)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.sampled_from(list(DTYPES)).flatmap(
        lambda dtype: arrays.arrays(dtype, st.sampled_from([(), (4,)]), elements={"allow_nan": False})
    ),
    st.sampled_from([name for name in DTYPES if "int" in name]),
)
def test_cast_rounds_and_saturates(tensor, dtype):
    limits = np.iinfo(dtype)
    result = Cast(dtype=dtype).run(tensor)
    assert type_of(result) == TensorType(dtype, tensor.shape)
    assert result.ravel().tolist() == [round(min(max(x, limits.min), limits.max)) for x in tensor.ravel().tolist()]


def test_dequantize():
    values = np.array([[[0, 255], [10, 20]]], np.uint8)
    assert Dequantize(scale=0.5, zero_point=128).run(values).tolist() == [[[-64, 63.5], [-59, -54]]]
    assert Dequantize(scale=[1, 2], zero_point=[0, 10]).run(values).tolist() == [[[0, 255], [0, 20]]]
    assert Dequantize(scale=[1, 2], axis=-1).run(values).tolist() == [[[0, 510], [10, 40]]]


def test_mean_pool_leaves_out_masked_tokens():
    hidden, mask = np.array([[[1, 2], [3, 6], [np.nan, 100]]], np.float32), np.array([[1, 1, 0]])
    assert MeanPool().run(hidden, mask).tolist() == [[2, 4]]
    assert MeanPool().run(hidden, Record(attention_mask=mask)).tolist() == [[2, 4]]
    assert MeanPool().run(hidden[:, :2]).tolist() == [[2, 4]]
    assert MeanPool().run(hidden, 0 * mask).tolist() == [[0, 0]]


@pytest.mark.parametrize("op", [Softmax(), L2Normalize(), Cast(dtype="int8")], ids=repr)
def test_nan_fails_the_item(op):
    with pytest.raises(InputError, match="NaN"):
        op.run(np.array([1, np.nan]))


@pytest.mark.parametrize(
    ("op", "dtype", "shapes", "message"),
    [
        (Softmax(axis=2), "float32", [(1, 3)], "no axis 2"),
        (Mean(), "float32", [(1, 3)], "several tensors"),
        (Mean(), "float32", [(1, 3), (1, 4)], r"\[1, 3\] and float32 \[1, 4\]"),
        (Mean(weights=[1]), "float32", [(3,), (3,)], "1 weights for 2"),
        (Mean(axis=0), "float32", [(3,), (3,)], "one tensor, not 2"),
        (Dequantize(scale=1), "float32", [(3,)], "integers"),
        (Dequantize(scale=[1, 2]), "int8", [(1, 3)], "2 channels.*has 3"),
        (MeanPool(), "float32", [(1, 384)], "hidden states"),
        (MeanPool(), "float32", [(1, 5, 384), (1, 6)], "each token"),
    ],
)
def test_mismatches(op, dtype, shapes, message):
    with pytest.raises(Mismatch, match=message):
        op.contract(*(TensorType(dtype, shape) for shape in shapes))


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (Mean, {"weights": [0, 0]}),
        (Mean, {"weights": [1], "axis": 0}),
        (Dequantize, {"scale": [1, 2], "zero_point": [1, 2, 3]}),
    ],
)
def test_parameters_that_contradict_each_other(kind, parameters):
    with pytest.raises(ValidationError):
        kind(**parameters)
