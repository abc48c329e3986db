"""The onnx package's own cases for its operators. All that plain onnxruntime gets right, a pipeline gets right."""

import warnings
from functools import cache

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from tightrope import Pipeline
from tightrope.schemas.dtypes import FROM_ONNX

pytestmark = pytest.mark.slow
SHARDS, CASES_IN_A_SHARD = 16, 10


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def feed_of(case):
    weights = {tensor.name for tensor in case.model.graph.initializer}
    names = [value.name for value in case.model.graph.input if value.name not in weights]
    return dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))


def assert_right(case, outputs):
    for got, wanted in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
        assert got.shape == wanted.shape
        if wanted.dtype.kind in "OU":
            assert got.tolist() == wanted.tolist()
        else:
            np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol, strict=True)


def plain_onnxruntime_is_right(case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options, ["CPUExecutionProvider"])
        assert_right(case, session.run(None, feed_of(case)))
    except Exception:
        return False
    return True


@cache
def cases_of_tensors():
    """Give the cases whose inputs and outputs are of the types that docs/limits.md lists, in the order of names."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    types = {*FROM_ONNX, TensorProto.STRING}

    def has_only_tensors(graph):
        return all(value.type.tensor_type.elem_type in types for value in (*graph.input, *graph.output))

    return sorted((case for case in cases if has_only_tensors(case.model.graph)), key=lambda case: case.name)


def through_a_pipeline(case):
    feed = feed_of(case)
    names = [value.name for value in case.model.graph.output]
    spec = {
        "inputs": {f"in{index}": "tensor" for index in range(len(feed) or 1)},
        "models": {"m": {"data": case.model}},
        "nodes": {"y": {"op": "infer", "model": "m", "in": {name: f"in{index}" for index, name in enumerate(feed)}}},
        "outputs": {f"out{index}": f"y.{name}" for index, name in enumerate(names)},
    }
    with Pipeline(spec, threads=1) as pipeline:
        result = pipeline.run({f"in{index}": value for index, value in enumerate(feed.values() or [np.zeros(1)])})
    return [result[f"out{index}"] for index in range(len(names))]


@cache
def spread():
    """Give one case for each of as many operators as there is time for, spread evenly through the alphabet."""
    by_operators = {}
    for case in cases_of_tensors():
        operators = frozenset(node.op_type for node in case.model.graph.node)
        if operators not in by_operators and plain_onnxruntime_is_right(case):
            by_operators[operators] = case
    cases, count = list(by_operators.values()), SHARDS * CASES_IN_A_SHARD
    assert len(cases) >= count
    return [cases[index * len(cases) // count] for index in range(count)]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_pipeline_is_right_wherever_plain_onnxruntime_is(shard):
    for case in spread()[shard::SHARDS]:
        try:
            assert_right(case, through_a_pipeline(case))
        except Exception as error:
            error.add_note(f"in the case {case.name}")
            raise
