"""Drawn graphs of local operators give in strips of any length what onnxruntime gives for the whole.

Real strips need tensors of many megabytes, so this drives the cutter and the strip runner on small ones by themselves.
"""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.graphs import Net, model, node, plain, saved
from tightrope.runtime.backends.ort.shapes import infer_tensors
from tightrope.runtime.execution.strips import StripRun
from tightrope.runtime.onnx.inspect import type_of_output
from tightrope.runtime.onnx.pieces import Cutter
from tightrope.runtime.onnx.strips import edits, stretches
from tightrope.schemas.facts import ModelFile, Segment
from tightrope.schemas.types import TensorType

CHANNELS = 4


def window(draw, net, x):
    kernel, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 2))
    pads = [draw(st.integers(0, kernel - 1)), 0, draw(st.integers(0, kernel - 1)), 0]
    padding = draw(st.sampled_from([{"pads": pads}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]))
    op = draw(st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
    if "auto_pad" in padding:
        stride, dilation = min(stride, kernel), 1
    common = {"strides": [stride, 1], "kernel_shape": [kernel, 1], **padding}
    if op == "Conv":
        return net.add(op, x, net.weight(CHANNELS, CHANNELS, kernel, 1, fan_in=4), dilations=[dilation, 1], **common)
    return net.add(op, x, ceil_mode=int("pads" in padding and stride <= kernel and draw(st.booleans())), **common)


def transposed(draw, net, x):
    kernel, stride = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    pads = [draw(st.integers(0, kernel // 2)), 0, draw(st.integers(0, kernel // 2)), 0]
    added = [draw(st.integers(0, stride - 1)), 0]
    weight = net.weight(CHANNELS, CHANNELS, kernel, 1, fan_in=4)
    return net.add("ConvTranspose", x, weight, strides=[stride, 1], pads=pads, output_padding=added)


def resized(draw, net, x):
    scales = net.constant(np.float32([1, 1, draw(st.sampled_from([1, 2, 3, 1.5])), 1]))
    mode = draw(st.sampled_from(["nearest", "linear", "cubic"]))
    positions = draw(st.sampled_from(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]))
    return net.add("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=positions)


def padded(draw, net, x):
    pads = [0, 0, draw(st.integers(0, 3)), 0, 0, 0, draw(st.integers(0, 3)), 0]
    return net.add("Pad", x, net.constant(pads), mode=draw(st.sampled_from(["constant", "reflect", "edge"])))


def shuffled(draw, net, x):
    return net.conv(net.add("DepthToSpace", x, blocksize=2), 1, CHANNELS, (1, 1), strides=[1, 2])


def residual(draw, net, x):
    return net.add("Add", x, net.add("Tanh", net.conv(x, CHANNELS, CHANNELS)))


def gated(draw, net, x):
    return net.add("Mul", x, net.add("Sigmoid", net.add("GlobalAveragePool", x)))


def halves(draw, net, x):
    net.nodes.append(node("Split", [x], [left := f"{x}left", right := f"{x}right"], axis=1))
    return net.add("Concat", net.conv(right, 2, 2), left, axis=1)


def normalised(draw, net, x):
    groups = draw(st.sampled_from([2, CHANNELS]))
    grouped = net.add("Reshape", x, net.constant([0, groups, -1]))
    scale, bias = net.weight(groups, fan_in=1), net.weight(groups, fan_in=1)
    return net.add("Reshape", net.add("InstanceNormalization", grouped, scale, bias), net.add("Shape", x))


def attention(draw, net, x):
    scores = net.add("Softmax", net.add("MatMul", x, net.add("Transpose", x, perm=[0, 1, 3, 2])))
    return net.add("MatMul", scores, x)


def along_an_axis(draw, net, x):
    axis = draw(st.integers(1, 3))
    return net.add("Sub", net.add("Softmax", x, axis=axis), net.add("ReduceMax", x, axes=[axis]))


LAYERS = [window, window, transposed, resized, padded, shuffled, residual, gated, halves, normalised, along_an_axis]


class PlainEngine:
    """Runs each strip in a plain session, and gives every strip the same work."""

    def __init__(self, session, work):
        self.session, self.work, self.runs = session, work, 0

    def ample_work(self, batch, wanted):
        return self.work

    def outputs_for(self, inputs):
        self.runs += 1
        return self.session.run(None, dict(zip((each.name for each in self.session.get_inputs()), inputs, strict=True)))

    def run(self, batch, segment, weights):
        return self.outputs_for([batch.tensors[name] for name in segment.inputs])

    def run_on(self, inputs, caller, *_):
        return caller.copy_out(self.outputs_for(inputs))


def in_strips(proto, x, work, folder):
    """Gives the model's output, and the most strips that a segment took. Its height is 400 when it is cut."""
    cutter = Cutter(ModelFile("m", saved(proto, folder / "m.onnx"), folder), 1 << 20)

    def sample(height):
        return infer_tensors(cutter.skeleton.model, [TensorType("float32", (1, CHANNELS, height, 3))], {})

    cutter.split_norms(sample(400))
    cutter.use_strips([sample(400), sample(800)])
    tensors, types, most_runs = {"x": x}, dict(cutter.input_types), 0
    batch = SimpleNamespace(
        tensors=tensors, allocate=lambda shapes, dtypes: [np.full(shape, np.nan, dtypes[0]) for shape in shapes]
    )
    claim = SimpleNamespace(reserve=lambda nbytes, wait: None, release=lambda nbytes: None)
    for span in cutter.spans():
        engine = PlainEngine(onnxruntime.InferenceSession(cutter.piece(span, types).write(folder)), work)
        segment = Segment("", span.inputs, span.outputs, 0, strips=span.strips)
        outputs = (
            StripRun(engine, claim, batch, segment, None).run(1000, 0)
            if span.strips
            else engine.run(batch, segment, None)
        )
        tensors.update(zip(span.outputs, outputs, strict=True))
        types.update(zip(span.outputs, map(type_of_output, engine.session.get_outputs()), strict=True))
        most_runs = max(most_runs, engine.runs)
    return tensors["y"], most_runs


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(stretches, "LARGE_BYTES", 256)
    monkeypatch.setattr(edits, "LARGE_BYTES", 256)


def finished(net, last):
    net.nodes.append(node("Neg", [last], ["y"]))
    return model(net.nodes, {"x": [1, CHANNELS, "height", 3]}, {"y": None}, net.weights)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.integers(300, 700), st.sampled_from([1, 90, 400]))
def test_drawn_layers_give_the_same_in_strips(tmp_path, data, height, work):
    net, last = Net(), "x"
    for layer in data.draw(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4)):
        last = layer(data.draw, net, last)
    proto, x = finished(net, last), net.random.standard_normal((1, CHANNELS, height, 3), np.float32)
    got, most_strips = in_strips(proto, x, work, tmp_path)
    np.testing.assert_allclose(got, plain(proto, {"x": x})["y"], rtol=1e-3, atol=2e-3)
    assert most_strips > 1


def test_attention_runs_in_blocks_of_queries(tmp_path):
    net = Net()
    proto = finished(net, attention(None, net, net.conv("x", CHANNELS, CHANNELS)))
    x = net.random.standard_normal((1, CHANNELS, 333, 3), np.float32)
    got, most_strips = in_strips(proto, x, 50, tmp_path)
    np.testing.assert_allclose(got, plain(proto, {"x": x})["y"], rtol=1e-4, atol=1e-5)
    assert most_strips > 2
