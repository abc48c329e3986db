"""Run single ONNX models inside a budget, beside plain onnxruntime: answers, speed and peak memory.

Usage: python benchmarks/models.py FOLDER NAME:MIB... [--rounds 3]

FOLDER holds NAME.onnx and an input for it, NAME.npy; benchmarks/export_models.py writes such a folder. The first
output is compared. Every run is a process of its own, watched from outside, and Tightrope's first has an empty cache.
With `--rounds 0` nothing is timed.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.memory import MiB, watch

TIMED_RUNS = 7  # The first two or three still touch fresh pages.
OURS = """
from tightrope import BudgetError, Pipeline, Runtime
nodes = {"y": {"op": "infer", "model": "m", "in": "x"}}
spec = {"inputs": {"x": "tensor"}, "models": {"m": model}, "nodes": nodes, "outputs": {"y": "y" + output}}
try:
    pipeline = Pipeline(spec, runtime=Runtime(int(budget), whole_process=True))
    run = lambda: pipeline.run(x)["y"]
    numpy.save(answer, run())
except BudgetError as error:
    sys.exit(str(error))
"""
THEIRS = """
import onnxruntime
session = onnxruntime.InferenceSession(model)
run = lambda: session.run([session.get_outputs()[0].name], {session.get_inputs()[0].name: x})[0]
numpy.save(answer, run())
"""
SCRIPT = """
import sys, timeit, numpy
model, given, answer, output, budget, runs = sys.argv[1:]
x = numpy.load(given)
{}
print(timeit.repeat(run, number=1, repeat=int(runs)))
"""


def first_output(model):
    """Give what follows a node's name in a reference to the model's first output."""
    import onnx

    outputs = onnx.load(model, load_external_data=False).graph.output
    return f".{outputs[0].name}" if len(outputs) > 1 else ""


def compare(folder, name, budget, rounds, scratch):
    """Give the cells of one row of the report."""
    model = folder / f"{name}.onnx"
    environment = os.environ | {"TIGHTROPE_CACHE": str(scratch / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    output = first_output(model)

    def run(contender, answer, runs):
        arguments = [model, folder / f"{name}.npy", scratch / answer, output, budget, runs]
        # Frequent readings would take time from the timed runs. The process's own peak is the kernel's figure anyway.
        command = [sys.executable, "-c", SCRIPT.format(contender), *arguments]
        return watch(command, interval=0.05 if runs else 0.004, env=environment)

    first = run(OURS, "ours.npy", 0)
    if first.status:
        return [f"{first.peak_together / MiB:.0f}", first.stderr.strip()]
    ours, theirs = [first], [run(THEIRS, "theirs.npy", 0)]
    got, wanted = np.load(scratch / "ours.npy"), np.load(scratch / "theirs.npy")
    difference = np.abs(got - wanted).max() / np.abs(wanted).max()
    ratios = []
    for _ in range(rounds):
        ours.append(run(OURS, "ours.npy", TIMED_RUNS))
        theirs.append(run(THEIRS, "theirs.npy", TIMED_RUNS))
        our_seconds, their_seconds = (statistics.median(json.loads(runs[-1].stdout)) for runs in (ours, theirs))
        ratios.append(their_seconds / our_seconds)
    peaks = [f"{max(done.peak_together for done in runs) / MiB:.0f}" for runs in (ours, theirs)]
    return [*peaks, f"{statistics.median(ratios):.2f}" if ratios else "", f"{difference:.0e}", f"{first.seconds:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", metavar="NAME:MIB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | Budget, MiB | Peak | onnxruntime's peak | Share of its speed | Difference | First run, s |")
    print("|---" * 7 + "|")
    for entry in arguments.models:
        name, mebibytes = entry.split(":")
        with tempfile.TemporaryDirectory() as scratch:
            cells = compare(arguments.folder, name, int(mebibytes) * MiB, arguments.rounds, Path(scratch))
        print(f"| {' | '.join([name, mebibytes, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
