"""A two-model chain with large tensors: Tightrope beside the usual script, on the best device that there is.

The usual script normalises in numpy, calls `session.run` twice and ranks in numpy, so every tensor crosses the bus.
"""

import argparse
import os
import statistics
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tightrope import Pipeline
from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.backends.ort.device.providers import provider_for
from tightrope.runtime.backends.ort.engine import cpu_session, ort

CHANNELS, CLASSES, MEAN, STD = 16, 100, 0.45, 0.225


def models(side):
    """Build two models. The first gives a map of features as large as the picture, and the second classifies that."""
    random = np.random.default_rng(0)

    def build(nodes, given, made, **shapes):
        weights = [
            numpy_helper.from_array(random.standard_normal(shape, np.float32) / 4, name)
            for name, shape in shapes.items()
        ]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, given)
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, made)
        graph = helper.make_graph(nodes, "chain", [x], [y], weights)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()

    node, features = helper.make_node, [1, CHANNELS, side, side]
    first = [node("Conv", ["x", "w"], ["c"], pads=[1] * 4), node("Relu", ["c"], ["y"])]
    second = [
        node("Conv", ["x", "w"], ["c"], strides=[4, 4]),
        node("Relu", ["c"], ["r"]),
        node("ReduceMean", ["r"], ["m"], axes=[2, 3], keepdims=0),
        node("MatMul", ["m", "head"], ["y"]),
    ]
    return (
        build(first, [1, 3, side, side], features, w=(CHANNELS, 3, 3, 3)),
        build(second, features, [1, CLASSES], w=(32, CHANNELS, 4, 4), head=(32, CLASSES)),
    )


def usual_script(chain, device):
    def session(model):
        options = ort().SessionOptions()
        if device == "cpu":
            return cpu_session(model, options)
        # The engine's own defaults, where Tightrope's are more frugal.
        defaults = {"storageBufferCacheMode": "bucket"} if device == "webgpu" else {}
        if device.startswith("cuda"):
            defaults = {"arena_extend_strategy": "kNextPowerOfTwo", "cudnn_conv_use_max_workspace": 1}
        return provider_for(device).session(model, options, defaults)

    first, second = map(session, chain)

    def one(picture):
        x = np.ascontiguousarray(((picture.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)[None])
        (scores,) = second.run(None, {"x": first.run(None, {"x": x})[0]})
        return np.argsort(-scores[0])[:5].tolist()

    return one


def tightrope(chain, device):
    nodes = {
        "rgb": {"op": "decode"},
        "pixels": {"op": "normalize", "mean": MEAN, "std": STD},
        "features": {"op": "infer", "model": "first"},
        "scores": {"op": "infer", "model": "second"},
        "best": {"op": "top_k"},
    }
    named = dict(zip(("first", "second"), chain, strict=True))
    pipeline = Pipeline({"inputs": {"picture": "image"}, "models": named, "nodes": nodes}, device=device)
    return lambda picture: [guess.index for guess in pipeline.run(picture)["best"]]


def measure(contender, device, side, items):
    """Give the median milliseconds that an item takes, and the answers."""
    one, random = contender(models(side), device), np.random.default_rng(1)
    seconds, answers = [], []
    for index in range(3 + items):
        picture = random.integers(0, 256, (side, side, 3), np.uint8) // np.uint8(1 + index % 4)
        started = time.perf_counter()
        answers.append(one(picture))
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[3:]), answers


def main():
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the first accelerator, or else the CPU")
    parser.add_argument("--side", type=int, default=1024, help="of the square picture")
    parser.add_argument("--items", type=int, default=20)
    asked = parser.parse_args()
    present = {found.name: found for found in OrtBackend.devices()}
    device = asked.device or next((name for name in present if name != "cpu"), "cpu")
    figures = []
    for contender in (usual_script, tightrope):  # Each in a new process, since the first session sets a device up.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            figures.append(pool.submit(measure, contender, device, asked.side, asked.items).result())
    (usual, expected), (ours, answers) = figures
    print(f"{device}, {asked.side}x{asked.side} pictures, {4 * CHANNELS * asked.side**2 >> 20} MiB between the models")
    print(f"usual script {usual:.1f} ms an item; Tightrope {ours:.1f} ms; {usual / ours:.2f}x")
    print(f"the same top five for {sum(a == b for a, b in zip(answers, expected, strict=True))} of {len(answers)}")
    if device in present and present[device].is_software:
        print("this is a software adapter, so the times say nothing about a GPU")


if __name__ == "__main__":
    main()
