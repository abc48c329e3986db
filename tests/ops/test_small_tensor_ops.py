"""The ops that numpy has too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose

from support.ops import allocated
from tightrope import InputError, Pipeline, PipelineError, TensorType, ops

tensors = arrays.arrays(
    st.sampled_from(["float16", "float32", "int32"]), arrays.array_shapes(max_side=4), elements=st.integers(-99, 99)
)
positions = st.none() | st.integers(-5, 5)


@given(tensors, st.data())
def test_each_agrees_with_numpy_and_with_its_contract(tensor, data):
    axis, keepdims = data.draw(st.integers(-tensor.ndim, tensor.ndim - 1)), data.draw(st.booleans())
    start, stop, step = data.draw(positions), data.draw(positions), data.draw(st.sampled_from([1, 2, -1]))
    order = data.draw(st.permutations(range(tensor.ndim)))
    kept = np.arange(tensor.shape[axis])[start:stop:step]
    cases = [
        (ops.Sigmoid(), 1 / (1 + np.exp(-tensor.astype(float)))),
        (ops.Argmax(axis=axis, keepdims=keepdims), tensor.argmax(axis, keepdims=keepdims)),
        (ops.Argmax(keepdims=keepdims), tensor.argmax(keepdims=keepdims)),
        (ops.Threshold(value=3), tensor > 3),
        (ops.Slice(axis=axis, start=start, stop=stop, step=step), tensor.take(kept, axis)),
        (ops.Transpose(axes=order), tensor.transpose(order)),
        (ops.Transpose(), tensor.T),
        (ops.Reshape(shape=(-1, len(tensor))), tensor.reshape(-1, len(tensor))),
    ]
    for op, expected in cases:
        result = op.run(tensor)
        assert_allclose(result, expected, atol=1e-3)
        assert result.shape == expected.shape
        assert result.flags.c_contiguous
        assert not np.shares_memory(result, tensor)
        assert op.contract(TensorType(tensor.dtype.name, tensor.shape)).output == TensorType(
            result.dtype.name, result.shape
        )


@pytest.mark.parametrize(
    "op", [ops.Sigmoid(), ops.Argmax(axis=0), ops.Threshold(), ops.Slice(), ops.Transpose(), ops.Reshape(shape=[-1])]
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cost_covers_the_run(op, dtype):
    tensor = np.ones((4, 400, 400), dtype)
    assert allocated(op.run, tensor) <= op.cost(tensor)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"op": "argmax", "axis": 2}, r"\[2, 3\] has no axis 2"),
        ({"op": "slice", "step": 0}, "must not be 0"),
        ({"op": "transpose", "axes": [0, 0]}, "each axis from 0 to 1 once"),
        ({"op": "transpose", "axes": [0, 2, 1]}, "with 3 axes"),
        ({"op": "reshape", "shape": [4, -1]}, "6 elements"),
        ({"op": "reshape", "shape": [3]}, "6 elements"),
        ({"op": "reshape", "shape": [-1, -1]}, "one may be -1"),
    ],
)
def test_mistakes_are_found_before_any_item(node, message):
    with pytest.raises(PipelineError, match=message):
        Pipeline({"inputs": {"x": {"type": "tensor", "shape": [2, 3]}}, "nodes": {"y": node}})


@pytest.mark.parametrize("op", [ops.Argmax(), ops.Threshold()])
def test_nan_is_not_taken_for_an_answer(op):
    with pytest.raises(InputError, match="NaN"):
        op.run(np.array([1, np.nan]))
