"""What each edit in runtime/backends/ort/rewrites gains by itself, on the built-in pipelines' models.

Usage: python benchmarks/rewrites.py [--only resnet50 detr vit dinov2] [--seconds 10]

Each model is prepared cut, with no edit and with each edit alone. The pipelines then take turns on one thread,
and the gain is the median ratio of neighbouring runs. An edit is worth keeping at 3% or more.

segment_boundaries needs onnxruntime's blocked layout, so x86 with AVX2 or later. products needs AVX-512.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

from tightrope import Pipeline
from tightrope.runtime import cache
from tightrope.runtime.backends.identity import cpu_identity

NEEDS = {"segment_boundaries": "AVX2", "products": "AVX512F"}
# The model, its input's height and width, and the edits that find something to change in it.
MODELS = {
    "resnet50": ("hf://timm/resnet50.a1_in1k", (224, 224), ["segment_boundaries"]),
    "detr": ("hf://facebook/detr-resnet-50", (480, 640), ["segment_boundaries", "products"]),
    "vit": ("hf://google/vit-base-patch16-224", (224, 224), ["products"]),
    "dinov2": ("hf://facebook/dinov2-small", (224, 224), ["products"]),
}


def load(reference, shape, edits, scratch):
    """Prepare a model with only these edits. Children do the preparing, and they import sitecustomize first."""
    (scratch / "sitecustomize.py").write_text(
        f"from tightrope.runtime.backends.ort.rewrites import tuning\ntuning.EDITS.intersection_update({edits!r})\n"
    )
    shutil.rmtree(scratch / "__pycache__", ignore_errors=True)
    # A segment's key says how it was edited, but the entry that lists a model's segments does not.
    shutil.rmtree(cache.folder_of("models", "any").parent, ignore_errors=True)
    spec = {
        "inputs": {"x": {"type": "tensor", "shape": shape}},
        "models": {"m": {"path": reference, "variant": "cut"}},
        "nodes": {"y": {"op": "infer", "model": "m"}},
    }
    return Pipeline(spec, threads=1)


def segment_count():
    return sum(entry.kind == "segments" for entry in cache.entries())


def seconds_of(pipeline, x):
    started = time.perf_counter()
    pipeline.run(x)
    return time.perf_counter() - started


def compare(plain, edited, x, seconds):
    """Give the two times for each round. The order alternates, so that neither always finds the caches warm."""
    for pipeline in (plain, edited):
        pipeline.run(x)
    rounds, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(rounds) < 6:
        order = (plain, edited) if len(rounds) % 2 else (edited, plain)
        times = {pipeline: seconds_of(pipeline, x) for pipeline in order}
        rounds.append((times[plain], times[edited]))
    return rounds


def measure(name, seconds, scratch):
    reference, sides, edits = MODELS[name]
    x = np.random.default_rng(0).standard_normal((1, 3, *sides), np.float32)
    for edit in edits:
        if NEEDS[edit] not in cpu_identity():
            print(f"{name:9} {edit:19} does not apply: this CPU has no {NEEDS[edit]}", flush=True)
            continue
        with load(reference, x.shape, [], scratch) as plain:
            before = segment_count()
            with load(reference, x.shape, [edit], scratch) as edited:
                if segment_count() == before:
                    print(f"{name:9} {edit:19} changes nothing in this model", flush=True)
                    continue
                rounds = compare(plain, edited, x, seconds)
        low, gain, high = statistics.quantiles(without / with_edit - 1 for without, with_edit in rounds)
        milliseconds = 1000 * statistics.median(without for without, _ in rounds)
        print(
            f"{name:9} {edit:19} {gain:+.1%} (quartiles {low:+.1%} to {high:+.1%}; "
            f"{len(rounds)} rounds; {milliseconds:.0f} ms without it)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=10, help="how long to time each edit on each model")
    arguments = parser.parse_args()
    cache.cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache.cache_root()) as scratch:
        os.environ["TIGHTROPE_CACHE"] = scratch
        sys.path.insert(0, scratch)
        for name in arguments.only:
            measure(name, arguments.seconds, Path(scratch))


if __name__ == "__main__":
    main()
