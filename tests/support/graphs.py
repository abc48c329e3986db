"""Small ONNX models, made on the spot."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def model(nodes, inputs, outputs, weights=None, dtype=TensorProto.FLOAT, opset=17):
    """`inputs` and `outputs` map names to shapes, or to (element type, shape)."""

    def declared(tensors):
        typed = {name: each if isinstance(each, tuple) else (dtype, each) for name, each in tensors.items()}
        return [helper.make_tensor_value_info(name, *each) for name, each in typed.items()]

    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", declared(inputs), declared(outputs), constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def scale(factor=2.0, shape=(1, 4)):
    """y = factor * x"""
    return model([node("Mul", ["x", "k"], ["y"])], {"x": list(shape)}, {"y": list(shape)}, {"k": np.float32(factor)})


def layers(count, width, seed=0, rows=1):
    """`count` layers of y = tanh(x @ W), each with 4 * width**2 bytes of weights."""
    random = np.random.default_rng(seed)
    names = ["x", *(f"h{index}" for index in range(count - 1)), "y"]
    weights = {
        f"w{i}": random.standard_normal((width, width), np.float32) * np.float32(width**-0.5) for i in range(count)
    }
    nodes = [
        each
        for i in range(count)
        for each in (node("MatMul", [names[i], f"w{i}"], [f"m{i}"]), node("Tanh", [f"m{i}"], [names[i + 1]]))
    ]
    return model(nodes, {"x": [rows, width]}, {"y": [rows, width]}, weights)


def saved(proto, path, **options):
    onnx.save(proto, path, **options)
    return path


def plain(source, feed):
    """What onnxruntime gives by itself, by output name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    given = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def one_model(source, **settings):
    """A pipeline that feeds its tensor `x` to the model and gives `y`."""
    key = "data" if isinstance(source, bytes | onnx.ModelProto) else "path"
    return {
        "inputs": {"x": "tensor"},
        "models": {"m": {key: source, **settings}},
        "nodes": {"y": {"op": "infer", "model": "m"}},
    }
