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


class Net:
    """Builds a graph a node at a time, with random weights. Its output is small, so that it prints quickly."""

    def __init__(self, seed=0):
        self.nodes, self.weights, self.random = [], {}, np.random.default_rng(seed)

    def add(self, op, *inputs, **attributes):
        self.nodes.append(node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value)
        return name

    def weight(self, *shape, fan_in):
        return self.constant(self.random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5))

    def conv(self, x, before, after, kernel=(3, 3), **attributes):
        weight = self.weight(after, before, *kernel, fan_in=before * np.prod(kernel))
        return self.add("Conv", x, weight, **{"pads": [size // 2 for size in kernel] * 2} | attributes)

    def dense(self, x, before, after):
        return self.add("MatMul", x, self.weight(before, after, fan_in=before))

    def attention(self, x, width, heads):
        def by_head(order):
            split = self.add("Reshape", self.dense(x, width, width), self.constant([0, 0, heads, width // heads]))
            return self.add("Transpose", split, perm=order)

        scores = self.add("Softmax", self.add("MatMul", by_head([0, 2, 1, 3]), by_head([0, 2, 3, 1])))
        mixed = self.add("Transpose", self.add("MatMul", scores, by_head([0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self.add("Add", x, self.add("Reshape", mixed, self.constant([0, 0, width])))

    def finish(self, last, inputs, axes):
        self.nodes.append(node("ReduceMean", [last], ["y"], axes=axes, keepdims=0))
        return model(self.nodes, inputs, {"y": None}, self.weights)
