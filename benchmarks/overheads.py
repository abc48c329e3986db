"""Tightrope's own costs: a call, planning, and storage that is slow.

Usage: python benchmarks/overheads.py PHOTOS [--only storage call planning]
"""

import argparse
import os
import statistics
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

from tightrope import Pipeline, Runtime
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.model import CpuModel

NEGATE = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 17]> g (float[1, 4] x) => (float[1, 4] y) {y = Neg(x)}'
)


def seconds(function, times=1):
    """Give the mean time of a call."""
    started = time.perf_counter()
    for _ in range(times):
        function()
    return (time.perf_counter() - started) / times


def chain(count):
    """Give a pipeline of this many trivial nodes."""
    kinds = [{"op": "infer", "model": "m"}, {"op": "softmax"}]
    return {"inputs": {"x": "tensor"}, "models": {"m": NEGATE}, "nodes": {f"n{i}": kinds[i % 2] for i in range(count)}}


def call(_):
    """Measure what `run` adds to the engine's own call."""
    x = np.ones((1, 4), np.float32)
    session = onnxruntime.InferenceSession(NEGATE.SerializeToString())
    with Pipeline(chain(1)) as pipeline:
        pairs = [
            (seconds(lambda: pipeline.run(x), 500), seconds(lambda: session.run(None, {"x": x}), 500))
            for _ in range(15)
        ]
    added = statistics.median(ours - theirs for ours, theirs in pairs)
    print(f"run on a trivial model adds {added * 1e6:.0f} microseconds to the engine's own call")


def planning(_):
    """Measure how the time to check and plan grows with the number of nodes."""

    def median_seconds(count):
        return statistics.median(seconds(lambda: Pipeline(chain(count)).close()) for _ in range(5))

    small, large = median_seconds(100), median_seconds(1000)
    print(f"checking and planning: {small:.3f} s for 100 nodes, {large:.3f} s for 1,000 ({large / small:.1f} times)")


def storage(photos):
    """Measure `map` when every load reads the disk, by dropping each unloaded segment's file from the page cache."""
    unload = CpuModel.unload

    def unload_and_evict(model):
        unload(model)
        with (model._source / "model.bin").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read_bytes():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    def rate(unloader):
        CpuModel.unload = unloader
        with Runtime("192MiB", whole_process=True) as runtime:
            pipeline = Pipeline.load("ensemble", runtime=runtime)
            list(pipeline.map(photos[:8]))
            before = read_bytes()
            return len(photos) / seconds(lambda: list(pipeline.map(photos))), read_bytes() - before

    assert mapping.can_drop_pages()
    pairs = [(rate(unload_and_evict), rate(unload)) for _ in range(2)]
    ratio = statistics.median(slow[0] / warm[0] for slow, warm in pairs)
    read = pairs[0][0][1] / 2**20 / len(photos)
    print(f"with weights evicted after each use, map keeps {ratio:.2f} of its speed, reading {read:.0f} MiB a photo")


MEASUREMENTS = {"storage": storage, "call": call, "planning": planning}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    arguments = parser.parse_args()
    for name in arguments.only:
        MEASUREMENTS[name](sorted(arguments.photos.glob("*.JPEG"))[:40])
