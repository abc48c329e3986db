"""Time the `ocr` built-in beside RapidOCR, which runs the same three models.

Usage: python benchmarks/ocr.py FOLDER [--memory 256MiB] [--rounds 5]

FOLDER holds pictures, and reference.json with the lines in each. Every contender runs in a process of its own, once a
round. It loads its models and reads one picture before the clock starts; `whole` is the process from start to end.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
MODELS = {
    "det": "PP-OCRv6_det_small.onnx",
    "cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "rec": "PP-OCRv6_rec_small.onnx",
}
SHORT_SIDE, MAX_PIXELS, MAX_SCALE = 736, 330_000, 2  # The built-in's limits on the detector's input.


def model_settings():
    folder = Path(distribution("rapidocr").locate_file("rapidocr/models"))
    return {f"models.{name}": str(folder / file) for name, file in MODELS.items()}


def character_f1(found, wanted):
    """Score the characters found against those wanted, given a list of lines for each picture.

    Order and white space do not count.
    """
    same = total = 0
    for pair in zip(found, wanted, strict=True):
        ours, theirs = (Counter("".join("".join(lines).split())) for lines in pair)
        same += (ours & theirs).total()
        total += ours.total() + theirs.total()
    return 2 * same / total if total else 1.0


def tightrope(memory):
    from tightrope import Pipeline, Runtime

    pipeline = Pipeline.load("ocr", set=model_settings(), runtime=Runtime(memory, whole_process=True))
    return lambda paths: [[line.text for line in result["lines"]] for result in pipeline.map(paths)]


def rapidocr(memory):
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    return lambda paths: [list(getattr(engine(path), "txts", None) or ()) for path in paths]


def rapidocr_limited(memory):
    """Run RapidOCR with the built-in's limit on area. It has no setting for one, so its resizing is replaced."""
    import cv2
    from rapidocr.ch_ppocr_det.utils import DetPreProcess

    def resize(_, picture):
        height, width = picture.shape[:2]
        scale = min(SHORT_SIDE / min(height, width), math.sqrt(MAX_PIXELS / (height * width)), MAX_SCALE)
        return cv2.resize(picture, [32 * max(1, round(side * scale / 32)) for side in (width, height)])

    DetPreProcess.resize = resize
    return rapidocr(memory)


CONTENDERS = {function.__name__: function for function in (tightrope, rapidocr, rapidocr_limited)}


def contend(name, memory, paths):
    """Time one contender in this process, and print its figures as JSON."""
    read = CONTENDERS[name](memory)
    read(paths[:1])
    started, cpu_started = time.perf_counter(), time.process_time()
    lines = read(paths)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    status = Path("/proc/self/status").read_text().splitlines()
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    print(json.dumps({"seconds": seconds, "cpu": cpu, "peak": peak, "lines": lines}))


def in_child(name):
    """Run one contender in a new process, and give its figures."""
    started = time.perf_counter()
    command = [sys.executable, __file__, *sys.argv[1:], "--only", name]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return figures | {"whole": time.perf_counter() - started}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (file := options.folder / "reference.json").is_file():
        parser.error(f"there is no {file}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    reference = json.loads(file.read_text(encoding="utf-8-sig"))
    if options.only:
        contend(options.only, options.memory, [str(options.folder / name) for name in reference])
        return

    in_child("tightrope")  # Prepares the models, if this is their first use.
    rounds = [{name: in_child(name) for name in CONTENDERS} for _ in range(options.rounds)]
    print(f"{len(reference)} pictures, {len(os.sched_getaffinity(0))} cores, medians of {options.rounds} rounds")
    print(f"{'':18}{'seconds':>8}{'cpu':>7}{'whole':>7}{'peak MiB':>10}{'F1':>7}   times Tightrope's seconds")
    for name in CONTENDERS:
        runs = [figures[name] for figures in rounds]
        seconds, cpu, whole = (statistics.median(run[key] for run in runs) for key in ("seconds", "cpu", "whole"))
        peak, f1 = max(run["peak"] for run in runs), character_f1(runs[0]["lines"], reference.values())
        ratios = [figures[name]["seconds"] / figures["tightrope"]["seconds"] for figures in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:18}{seconds:8.2f}{cpu:7.2f}{whole:7.2f}{peak:10.0f}{f1:7.3f}   {spread}")


if __name__ == "__main__":
    main()
