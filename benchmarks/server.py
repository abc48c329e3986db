"""A bounded load run on loopback: many clients, some bad requests, one budget.

    python benchmarks/server.py PHOTO_FOLDER [--protocol grpc]

It starts `tightrope serve`, sends requests with NVIDIA's tritonclient, and compares each answer with what `map` gives
for the same photo under the same budget. It prints one line of JSON, and exits with 1 if an answer is wrong, a refusal
is unclear or the peak passes the budget. The clients share the machine's cores with the server. Linux only.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tightrope.schemas.units import MiB, parse_size

# Each kind of bad request, and what its refusal must say.
FAULTS = {
    "cut off": "cut off|damaged",
    "no image": "not an image",
    "a path": "not an image",
    "wrong input": "has no input",
    "wrong type": "must be BYTES",
    "wrong pipeline": "no pipeline",
    "oversized": "at most|larger than max",
}
WARM_UP = 8


class Request(NamedTuple):
    """One request to send. `fault` is a key of FAULTS if it is to be a bad one."""

    number: int
    pipeline: str
    photo: Path
    fault: str | None


def plan_requests(names, photos, count):
    """Spread requests over the pipelines and the photos, and make every tenth one bad."""
    faults = list(FAULTS)
    return [
        Request(
            number,
            names[(number + number // 10) % len(names)],
            photos[number // len(names) % len(photos)],
            faults[number // 10 % len(faults)] if number % 10 == 9 else None,
        )
        for number in range(count)
    ]


def by_map(sources, memory, requests):
    """Give `map`'s answers by request number, and the seconds taken. Each pipeline maps all its items in one go."""
    from tightrope import Pipeline, Runtime

    answers, seconds = {}, 0.0
    with Runtime(memory, whole_process=True, set_aside=8 * MiB) as runtime:
        pipelines = {Path(source).stem: Pipeline.load(source, runtime=runtime) for source in sources}
        for name, pipeline in pipelines.items():
            own = [request for request in requests if request.pipeline == name]
            list(pipeline.map([request.photo for request in own[:WARM_UP]]))
            started = time.perf_counter()
            for request, result in zip(own, pipeline.map([request.photo for request in own]), strict=True):
                answers[request.number] = result.to_dict()
            seconds += time.perf_counter() - started
    return answers, seconds


@contextmanager
def serving(sources, memory, protocol):
    """Start the server, and give its process, its address and the size of the largest request."""
    command = [Path(sys.executable).with_name("tightrope"), "serve", *sources, "--memory", memory, "--port", "0"]
    if protocol == "grpc":
        command += ["--grpc-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor() as reader:
        try:
            log = ""
            while not (address := re.search(rf"{protocol}://(\S+)", log)):
                line = process.stderr.readline()
                if not line:
                    sys.exit(f"the server did not start:\n{log}")
                log += line
            reader.submit(sys.stderr.writelines, process.stderr)
            yield process, address[1], parse_size(re.search(r"may have up to (\S+)", log)[1])
        finally:
            process.terminate()


def agrees(given, expected):
    if isinstance(expected, dict):
        return (
            isinstance(given, dict)
            and list(given) == list(expected)
            and agrees([*given.values()], [*expected.values()])
        )
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(agrees, given, expected))
    if isinstance(expected, float):  # Another number of threads rounds differently.
        return isinstance(given, float) and math.isclose(given, expected, rel_tol=1e-3, abs_tol=1e-4)
    return given == expected


class Client:
    """One of tritonclient's clients, which judges the answers that it gets."""

    def __init__(self, protocol, address, largest, seconds):
        self.triton = importlib.import_module(f"tritonclient.{protocol}")
        patience = {"connection_timeout": seconds, "network_timeout": seconds} if protocol == "http" else {}
        self.client = self.triton.InferenceServerClient(address, **patience)
        self.options = {"client_timeout": seconds} if protocol == "grpc" else {}
        self.largest = largest
        self.input_names = {}

    def input_name(self, pipeline):
        if pipeline not in self.input_names:
            about = self.client.get_model_metadata(pipeline)
            self.input_names[pipeline] = about["inputs"][0]["name"] if isinstance(about, dict) else about.inputs[0].name
        return self.input_names[pipeline]

    def tensor(self, request):
        name = "no_such_input" if request.fault == "wrong input" else self.input_name(request.pipeline)
        data = request.photo.read_bytes()
        if request.fault == "wrong type":
            return self.triton.InferInput(name, [8], "FP32").set_data_from_numpy(np.zeros(8, np.float32))
        if request.fault == "oversized":
            data = bytes(self.largest + 1)
        bad = {"cut off": data[: len(data) * 6 // 10], "no image": b"a note" * 99, "a path": bytes(request.photo)}
        array = np.array([bad.get(request.fault, data)], object)
        return self.triton.InferInput(name, [1], "BYTES").set_data_from_numpy(array)

    def verdict(self, request, expected):
        """Send a request, and say whether its answer was right, refused as it should be, busy or wrong."""
        pipeline = "no_such_pipeline" if request.fault == "wrong pipeline" else request.pipeline
        try:
            answer = self.client.infer(pipeline, [self.tensor(request)], request_id=str(request.number), **self.options)
        except self.triton.InferenceServerException as refusal:
            if "the server is busy" in refusal.message():
                return "busy"
            if request.fault and re.search(FAULTS[request.fault], refusal.message()):
                return "refused"
            print(request, refusal, file=sys.stderr)
            return "wrong"
        response = answer.get_response()
        is_own = (response["id"] if isinstance(response, dict) else response.id) == str(request.number)
        arrays = {name: answer.as_numpy(name) for name in expected or ()}
        given = {
            name: json.loads(array[0]) if array.dtype == object else array.tolist() for name, array in arrays.items()
        }
        if is_own and not request.fault and agrees(given, expected):
            return "right"
        print(request, given, expected, file=sys.stderr)
        return "wrong"


def send_all(requests, answers, clients, seconds, connect):
    """Count the requests that met each verdict. Those that the time did not allow are `unsent`."""
    waiting, deadline = iter(requests), time.perf_counter() + seconds

    def work(_):
        client = connect()
        verdicts = Counter(
            client.verdict(request, answers.get(request.number)) if time.perf_counter() < deadline else "unsent"
            for request in waiting
        )
        client.client.close()
        return verdicts

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(work, range(clients)), Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--pipelines", nargs="+", default=["classify", "embed"], help="each with one image input")
    parser.add_argument("--memory", default="384MiB")
    parser.add_argument("--protocol", choices=["http", "grpc"], default="http")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=1800, help="send nothing after this long")
    options = parser.parse_args()
    photos = sorted(path.resolve() for path in options.photos.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        parser.error(f"{options.photos} holds no JPEG files")
    requests = plan_requests([Path(source).stem for source in options.pipelines], photos, options.requests)
    good = [request for request in requests if not request.fault]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        answers, map_seconds = child.submit(by_map, options.pipelines, options.memory, good).result()
    importlib.import_module(f"tritonclient.{options.protocol}")
    with serving(options.pipelines, options.memory, options.protocol) as (process, address, largest):

        def connect():
            return Client(options.protocol, address, largest, options.seconds)

        warm_up = good[: WARM_UP * len(options.pipelines)]
        send_all(warm_up, answers, options.clients, options.seconds, connect)
        started = time.perf_counter()
        verdicts = send_all(requests, answers, options.clients, options.seconds, connect)
        seconds = time.perf_counter() - started
        peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])

    rate, map_rate = verdicts["right"] / seconds, len(good) / map_seconds
    report = {
        **{name: verdicts[name] for name in ("right", "refused", "busy", "wrong", "unsent")},
        "peak_mib": round(peak / MiB, 1),
        "budget_mib": round(parse_size(options.memory) / MiB, 1),
        "items_per_second": round(rate, 2),
        "map_items_per_second": round(map_rate, 2),
        "ratio": round(rate / map_rate, 3),
    }
    print(json.dumps(report))
    sys.exit(1 if verdicts["wrong"] or verdicts["unsent"] or peak > parse_size(options.memory) else 0)


if __name__ == "__main__":
    main()
