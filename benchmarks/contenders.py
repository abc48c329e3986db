"""One contender, in a process of its own: JPEG file to top-1. It prints its figures as JSON.

Usage: contenders.py NAME PIPELINE MODELS_JSON PHOTOS_JSON [OPTIONS_JSON]
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CORES = len(os.sched_getaffinity(0))
LATENCY_RUNS = 15


def preprocess(path, models):
    """What the built-in pipelines do, as people write it."""
    import numpy as np
    from PIL import Image

    def tensor(picture, mean, std):
        pixels = (np.asarray(picture, np.float32) / 255 - np.float32(mean)) / np.float32(std)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])

    photo = Image.open(path).convert("RGB")
    scale = 235 / min(photo.size)
    small = photo.resize([max(235, int(side * scale)) for side in photo.size], Image.BICUBIC)
    left, top = (round((side - 224) / 2) for side in small.size)
    tensors = [tensor(small.crop((left, top, left + 224, top + 224)), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    if len(models) > 1:
        tensors.append(tensor(photo.resize((224, 224), Image.BILINEAR), 0.5, 0.5))
    return tensors


def script(models, runners, workers=1, alone=None):
    import numpy as np

    def one(path, runners=runners):
        logits = [run(tensor)[0] for run, tensor in zip(runners, preprocess(path, models), strict=True)]
        return int(sum(np.exp(each - each.max()) / np.exp(each - each.max()).sum() for each in logits).argmax())

    return one, lambda paths: map(one, paths) if workers == 1 else ThreadPoolExecutor(workers).map(one, paths)


def ort_runner(path, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda tensor: session.run(None, {"pixel_values": tensor})[0]


def usual(pipeline, models):
    return script(models, [ort_runner(path, CORES) for path in models])


def by_hand(pipeline, models):
    return script(models, [lambda tensor, path=path: ort_runner(path, CORES)(tensor) for path in models])


def tuned(pipeline, models):
    return script(models, [ort_runner(path, 1) for path in models], CORES)


def tightrope(pipeline, models, memory=None, **options):
    from tightrope import Pipeline, Runtime

    loaded = Pipeline.load(pipeline, runtime=Runtime(memory, whole_process=True), **options)
    return (
        lambda path: loaded.run(path)["best"][0].index,
        lambda paths: (result["best"][0].index for result in loaded.map(paths)),
    )


def peak_mib():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def main(name, pipeline, models, photos, options="{}"):
    photos = json.loads(photos)
    one, many = globals()[name](pipeline, json.loads(models), **json.loads(options))
    list(many(photos[: 2 * CORES]))
    started = time.perf_counter()
    answers = list(many(photos))
    seconds = time.perf_counter() - started
    print(json.dumps({"per_second": len(photos) / seconds, "peak_mib": peak_mib(), "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
