"""However a model stores its weights, it gives what plain onnxruntime gives, whole and cut."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.graphs import layers, model, node, one_model, plain, saved
from tightrope import Pipeline, PipelineError, signature
from tightrope.schemas.wire import delimited

WIDTH = 96
X = np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def matrix(seed, name=""):
    values = np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / 10
    return numpy_helper.from_array(values, name)


def chain(nodes, functions=()):
    proto = model(nodes, {"x": [1, WIDTH]}, {"y": [1, WIDTH]})
    proto.functions.extend(functions)
    proto.opset_import.append(OPSETS[1])
    return proto


def function(name, inputs, nodes, **more):
    return helper.make_function("local", name, inputs, ["out"], nodes, OPSETS, **more)


def call(name, inputs, output, **attributes):
    return node(name, inputs, [output], domain="local", **attributes)


def constants_in_functions():
    inner = function(
        "Inner", ["a"], [node("Constant", [], ["w"], value=matrix(1)), node("MatMul", ["a", "w"], ["out"])]
    )
    body = [
        node("Constant", [], ["w"], value=matrix(2)),
        node("MatMul", ["a", "w"], ["b"]),
        call("Inner", ["b"], "out"),
    ]
    return chain([call("Outer", ["x"], "h"), call("Inner", ["h"], "y")], [inner, function("Outer", ["a"], body)])


def attributes_of_functions():
    constant = node("Constant", [], ["w"])
    constant.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    default = [helper.make_attribute("value", matrix(1))]
    layer = function("Layer", ["a"], [constant, node("MatMul", ["a", "w"], ["out"])], attribute_protos=default)
    return chain([call("Layer", ["x"], "h"), call("Layer", ["h"], "y", value=matrix(2))], [layer])


def all_in_one_function():
    whole = function("All", ["a", "v", "w"], [node("MatMul", ["a", "v"], ["b"]), node("MatMul", ["b", "w"], ["out"])])
    proto = chain([call("All", ["x", "w1", "w2"], "y")], [whole])
    proto.graph.initializer.extend([matrix(1, "w1"), matrix(2, "w2")])
    return proto


def weights_in_subgraphs():
    def branch(nodes, weights):
        output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
        return helper.make_graph(nodes, "branch", [], [output], weights)

    first = branch([node("MatMul", ["h", "own"], ["a"])], [matrix(1, "own")])
    second = branch([node("Constant", [], ["c"], value=matrix(2)), node("MatMul", ["h", "c"], ["b"])], [])
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("ReduceSum", ["h"], ["sum"], keepdims=0),
        node("Constant", [], ["zero"], value_float=0.0),
        node("Greater", ["sum", "zero"], ["which"]),
        node("If", ["which"], ["y"], then_branch=first, else_branch=second),
    ]
    proto = chain(nodes)
    proto.graph.initializer.append(matrix(3, "w"))
    return proto


def sparse_weights():
    def sparse(seed, name):
        values = numpy_helper.from_array(np.random.default_rng(seed).standard_normal(900, np.float32), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(900) * 10), [WIDTH, WIDTH])

    proto = chain([node("MatMul", ["x", "v"], ["h"]), node("MatMul", ["h", "w"], ["y"])])
    proto.graph.sparse_initializer.extend([sparse(1, "v"), sparse(2, "w")])
    return proto


def tables_in_attributes():
    keys = numpy_helper.from_array(np.arange(-500, 500))
    values = numpy_helper.from_array(np.linspace(0, 1, 1000, dtype=np.float32))
    default = numpy_helper.from_array(np.zeros(1, np.float32))
    table = {"keys_tensor": keys, "values_tensor": values, "default_tensor": default}
    nodes = [node("Cast", ["x"], ["i"], to=TensorProto.INT64), node("LabelEncoder", ["i"], ["y"], **table)]
    nodes[1].domain = "ai.onnx.ml"
    proto = chain(nodes)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
    return proto


def stale_locations():
    """Older releases of onnx left them behind when a model with a sidecar was loaded and saved as one file."""
    proto = layers(2, WIDTH)
    for weight in proto.graph.initializer:
        weight.external_data.add(key="location", value="gone.bin")
        weight.data_location = TensorProto.DEFAULT
    return proto


def typed_fields():
    proto = layers(2, WIDTH)
    for weight in proto.graph.initializer:
        weight.float_data.extend(numpy_helper.to_array(weight).ravel())
        weight.ClearField("raw_data")
    return proto


def agrees(path, **settings):
    with Pipeline(one_model(path, **settings)) as pipeline:
        for x in (X, -X):
            np.testing.assert_allclose(pipeline.run(x)["y"], plain(path, {"x": x})["y"], atol=1e-4)
        return pipeline.plan().models["m"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "sidecar", "variant", "segments"),
    [
        (constants_in_functions, True, "whole", 1),
        (constants_in_functions, False, "cut", 3),
        (attributes_of_functions, False, "cut", 2),
        (all_in_one_function, True, "cut", 2),
        (weights_in_subgraphs, True, "cut", 2),
        (sparse_weights, False, "cut", 2),
        (tables_in_attributes, False, "whole", 1),
        (stale_locations, False, "whole", 1),
        (typed_fields, False, "cut", 2),
    ],
)
def test_weights_stored_anywhere(tmp_path, make, sidecar, variant, segments):
    path = tmp_path / "m.onnx"
    if sidecar:
        saved(make(), path, save_as_external_data=True, all_tensors_to_one_file=False, convert_attribute=True)
    else:
        path.write_bytes(make().SerializeToString())
    assert agrees(path, variant=variant).segments == segments


def test_a_weight_that_was_written_in_several_parts(tmp_path):
    values = numpy_helper.to_array(matrix(1)).ravel()
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH]).SerializeToString()
    tensor += b"".join(TensorProto(float_data=half).SerializeToString() for half in np.split(values, 2))
    proto = chain([node("MatMul", ["x", "w"], ["y"])])
    graph = proto.graph.SerializeToString() + delimited(5, tensor)
    proto.ClearField("graph")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString() + delimited(7, graph))
    agrees(tmp_path / "m.onnx")


def as_ort_file(proto, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("make", "variant"), [(weights_in_subgraphs, "whole"), (typed_fields, "cut")])
def test_ort_files_run(tmp_path, make, variant):
    report = agrees(as_ort_file(make(), tmp_path / "m.ort"), variant=variant)
    assert report.segments == (2 if variant == "cut" else 1)


def test_an_ort_file_that_is_cut_off_is_refused_as_that_format(tmp_path):
    path = as_ort_file(layers(2, WIDTH), tmp_path / "m.ort")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(PipelineError, match=r"m\.ort is in onnxruntime's \.ort format, but it is damaged or cut off"):
        signature(path)
