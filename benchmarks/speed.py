"""Time `classify` and `ensemble` beside their peers, then `ocr` beside RapidOCR.

Usage: python benchmarks/speed.py DATA [--rounds 3] [--picture docs/speed.svg]

DATA holds imagenet/ (photos named by synset, and synsets.txt), scenes/ (other photos, to calibrate on) and ocr/.
Every contender runs in a process of its own, once a round, in turn. All run the same ONNX files.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
RESNET, VIT = "hf://timm/resnet50.a1_in1k", "hf://google/vit-base-patch16-224"
MODELS = {"classify": [RESNET], "ensemble": [RESNET, VIT]}
PHOTOS = {"classify": 100, "ensemble": 40}
FP32_PEERS = ("usual script", "tuned script", "OpenVINO fp32")
LATENCY_PHOTOS = 7
GEMM = """
import time, numpy
a, seconds = numpy.ones((3000, 3000), numpy.float32), []
for _ in range(8):
    started = time.perf_counter(); a @ a; seconds.append(time.perf_counter() - started)
print(2 * 3000**3 / min(seconds))
"""


def contenders(data):
    """Give the function in contenders.py, and its options, for each row of the report."""
    fastest = {"memory": "256MiB", "precision": "fastest", "calibrate": str(data / "scenes")}
    return {
        "usual script": ("usual", {}),
        "Tightrope": ("tightrope", {}),
        "tuned script": ("tuned", {}),
        "Tightrope 192MiB": ("tightrope", {"memory": "192MiB"}),
        "OpenVINO fp32": ("openvino", {"precision": "f32"}),
        "Tightrope 160MiB": ("tightrope", {"memory": "160MiB"}),
        "OpenVINO bf16": ("openvino", {"precision": "bf16"}),
        "Tightrope fastest 256MiB": ("tightrope", fastest),
        "load, run, drop": ("by_hand", {}),
        "Tightrope 128MiB": ("tightrope", {"memory": "128MiB"}),
    }


def run(job):
    command = [sys.executable, HERE / "contenders.py", json.dumps(job | {"started": time.time()})]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def operations(path):
    """Count the floating-point operations in the model's convolutions and matrix products, for one photo."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 224, 224), strict=True):
        dim.dim_value = size
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {tensor.name: [dim.dim_value or 1 for dim in tensor.type.tensor_type.shape.dim] for tensor in values}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}

    def products_an_output(node):
        if node.op_type == "Conv":
            return math.prod(shapes[node.input[1]][1:])
        return shapes[node.input[0]][-1]

    heavy = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    return sum(2 * math.prod(shapes[node.output[0]]) * products_an_output(node) for node in heavy)


def matrix_limit():
    """Measure the operations a second that plain matrix multiplication reaches on this machine."""
    # These variables hold OpenBLAS to an older kernel on some machines.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    return float(subprocess.check_output([sys.executable, "-c", GEMM], env=environment))


def measure(pipeline, models, chosen, photos, rounds, scratch):
    """Run the contenders in turn, round after round, and give each one's figures for every round."""
    rounds_of = defaultdict(list)
    for number in range(rounds + 1):
        for name, (contender, options) in chosen.items():
            job = {
                "pipeline": pipeline,
                "models": models,
                "contender": contender,
                "options": options,
                "scratch": scratch,
            }
            if number == 0:  # Fills the caches.
                run(job | {"mode": "latency", "photos": photos[:1]})
                continue
            few = contender == "by_hand"
            figures = run(job | {"mode": "throughput", "photos": photos[: 4 if few else None]})
            figures |= run(job | {"mode": "latency", "photos": photos[: 2 if few else LATENCY_PHOTOS]})
            rounds_of[name].append(figures)
            print(f"{pipeline} round {number}: {name} {figures | {'answers': None}}", file=sys.stderr)
    return rounds_of


def median_of(rounds, key):
    return statistics.median(figures[key] for figures in rounds)


def report(pipeline, rounds_of, truth, flops, limit):
    print(f"\n{pipeline}: {flops / 1e9:.1f} GFLOP a photo; matrix multiplication reaches {limit / 1e9:.0f} GFLOP/s\n")
    print("| | images/s (range) | of that limit | latency, ms | first result, s | peak, MiB | top-1 |")
    print("|---" * 7 + "|")
    for name, rounds in rounds_of.items():
        rates, answers = [figures["per_second"] for figures in rounds], rounds[0]["answers"]
        cells = (
            f"{statistics.median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})",
            f"{statistics.median(rates) * flops / limit:.0%}",
            f"{median_of(rounds, 'latency_ms'):.0f}",
            f"{median_of(rounds, 'first_seconds'):.2f}",
            f"{max(figures['peak_mib'] for figures in rounds):.0f}",
            f"{sum(a == b for a, b in zip(answers, truth, strict=False))}/{len(answers)}",
        )
        print(f"| {name} | {' | '.join(cells)} |")
    peers = [name for name in FP32_PEERS if name in rounds_of]
    best = max(peers, key=lambda name: median_of(rounds_of[name], "per_second"), default=None)
    print()
    for ours, theirs, key in [
        ("Tightrope", best, "per_second"),
        ("Tightrope 192MiB", best, "per_second"),
        ("Tightrope 192MiB", "usual script", "per_second"),
        ("Tightrope 160MiB", "Tightrope", "per_second"),
        ("Tightrope 128MiB", "Tightrope", "per_second"),
        ("Tightrope fastest 256MiB", "OpenVINO bf16", "per_second"),
        ("Tightrope", "usual script", "latency_ms"),
        ("Tightrope", "usual script", "first_seconds"),
    ]:
        if ours in rounds_of and theirs in rounds_of:
            ratios = [a[key] / b[key] for a, b in zip(rounds_of[ours], rounds_of[theirs], strict=True)]
            print(f"{key}: {ours} / {theirs} = {statistics.median(ratios):.2f}", flush=True)


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tightrope", "font.size": 9}
    figure, axes = plt.subplots(1, len(results), figsize=(5 * len(results), 3.6), layout="constrained", squeeze=False)
    for plot, (pipeline, rounds_of) in zip(axes[0], results.items(), strict=True):
        for (name, rounds), marker in zip(rounds_of.items(), "oossP^^DvX", strict=False):
            colour = "#c2410c" if name.startswith("Tightrope") else "#475569"
            peak = max(figures["peak_mib"] for figures in rounds)
            plot.scatter(peak, median_of(rounds, "per_second"), color=colour, marker=marker, s=36, label=name)
        plot.set(title=pipeline, xlabel="peak resident memory, MiB", ylabel="images a second")
        plot.set_xlim(left=0)
        plot.set_ylim(bottom=0)
        plot.spines[["top", "right"]].set_visible(False)
    handles = sorted(
        zip(*plot.get_legend_handles_labels(), strict=True), key=lambda handle_and_label: handle_and_label[1]
    )
    figure.legend(*zip(*handles, strict=True), loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", type=int, help="instead of 100 for classify and 40 for ensemble")
    parser.add_argument("--pipelines", nargs="+", default=[*MODELS, "ocr"], choices=[*MODELS, "ocr"])
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--picture", type=Path, help="draw speed against memory")
    arguments = parser.parse_args()

    from tightrope.runtime.backends.openvino.engine import has_bf16
    from tightrope.runtime.models.remote import fetch_model

    chosen = contenders(arguments.data)
    if arguments.only:
        chosen = {name: contender for name, contender in chosen.items() if name in arguments.only}
    if "OpenVINO bf16" in chosen and not has_bf16():  # Emulated, it takes hours and flatters every rival.
        del chosen["OpenVINO bf16"]
        print("OpenVINO bf16 is left out, since this CPU has no bf16 instructions.")
    synsets = (arguments.data / "imagenet" / "synsets.txt").read_text().split()
    every = sorted((arguments.data / "imagenet").glob("*.JPEG"))
    results, limit = {}, matrix_limit()
    for pipeline in [name for name in arguments.pipelines if name in MODELS]:
        count = arguments.photos or PHOTOS[pipeline]
        photos = every[:: max(1, len(every) // count)][:count]
        models = [fetch_model(model).path for model in MODELS[pipeline]]
        with tempfile.TemporaryDirectory() as scratch:
            results[pipeline] = measure(pipeline, models, chosen, list(map(str, photos)), arguments.rounds, scratch)
        truth = [synsets.index(photo.name.split("_")[0]) for photo in photos]
        report(pipeline, results[pipeline], truth, sum(map(operations, models)), limit)
    if arguments.picture:
        draw(results, arguments.picture)
    if "ocr" in arguments.pipelines:
        ocr = [sys.executable, HERE / "ocr.py", arguments.data / "ocr", "--rounds", str(arguments.rounds)]
        subprocess.run(ocr, check=True)


if __name__ == "__main__":
    main()
