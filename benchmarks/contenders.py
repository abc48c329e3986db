"""One contender, in a process of its own: JPEG file to top-1. It prints its figures as JSON.

It is run by speed.py, with one argument: the job, as JSON.
"""

import json
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CORES = len(os.sched_getaffinity(0))


def preprocess(path, models):
    """Make the tensors that the built-in pipelines do, in the way that people write it."""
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


def script(models, runners, workers=1):
    """Give two functions that classify with these runners: one for a photo, and one for a list of photos."""
    import numpy as np

    def softmax(logits):
        powers = np.exp(logits - logits.max())
        return powers / powers.sum()

    def one(path):
        tensors = preprocess(path, models)
        votes = [softmax(run(tensor)[0]) for run, tensor in zip(runners, tensors, strict=True)]
        return int(sum(votes).argmax())

    def many(paths):
        return map(one, paths) if workers == 1 else ThreadPoolExecutor(workers).map(one, paths)

    return one, many


def ort_runner(path, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda tensor: session.run(None, {"pixel_values": tensor})[0]


def usual(job):
    """Keep every session open, and run one photo at a time on all cores."""
    return script(job["models"], [ort_runner(path, CORES) for path in job["models"]])


def by_hand(job):
    """Save memory by opening and dropping each session for each photo."""
    return script(job["models"], [lambda tensor, path=path: ort_runner(path, CORES)(tensor) for path in job["models"]])


def tuned(job):
    """Keep every session open, and run a photo on each core."""
    return script(job["models"], [ort_runner(path, 1) for path in job["models"]], CORES)


def openvino(job, precision):
    """Run on OpenVINO, with a stream for each core when throughput is measured."""
    sys.modules["openvino.tools.ovc"] = None  # Its converter reports being imported, over the network.
    import openvino as ov

    streams = CORES if job["mode"] == "throughput" else 1
    settings = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": streams, "CACHE_DIR": job["scratch"]}
    core = ov.Core()
    ov.Type.f32.to_dtype()  # Two threads that make this first call together deadlock.

    def runner(path):
        model, own = core.read_model(path), threading.local()
        model.reshape([1, 3, 224, 224])
        compiled = core.compile_model(model, "CPU", settings)

        def run(tensor):
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            return own.request.infer([tensor], share_inputs=True)[0]

        return run

    return script(job["models"], [runner(path) for path in job["models"]], streams)


def tightrope(job, memory=None, **options):
    from tightrope import Pipeline, Runtime

    pipeline = Pipeline.load(job["pipeline"], runtime=Runtime(memory, whole_process=True), **options)
    return (
        lambda path: pipeline.run(path)["best"][0].index,
        lambda paths: (result["best"][0].index for result in pipeline.map(paths)),
    )


def peak_mib():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def timed(function, *arguments):
    """Give a function's result, and the seconds that it took."""
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


CONTENDERS = {function.__name__: function for function in (usual, by_hand, tuned, openvino, tightrope)}


def main(job):
    one, many = CONTENDERS[job["contender"]](job, **job["options"])
    photos = job["photos"]
    if job["mode"] == "throughput":
        list(many(photos[: 3 * CORES]))
        answers, seconds = timed(lambda: list(many(photos)))
        return {"per_second": len(photos) / seconds, "peak_mib": peak_mib(), "answers": answers}
    one(photos[0])
    first = time.time() - job["started"]
    return {"first_seconds": first, "latency_ms": 1000 * statistics.median(timed(one, photo)[1] for photo in photos)}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
