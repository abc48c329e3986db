"""Time the `transcribe` built-in in int8 beside faster-whisper in int8. Both are greedy, and detect the language.

Usage: python benchmarks/speech.py RECORDING... --peer-python PYTHON [--memory 224MiB] [--threads 2] [--rounds 5]

PYTHON has faster-whisper installed. A recording's words, if a .txt file beside it has them, give the share that is
wrong. Every contender runs in a process of its own, once a round. It loads its model and reads one recording before
the clock starts; `whole` is the process from start to end.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


def word_errors(heard, wanted):
    """Give the words that must be added, dropped or changed, and the number wanted. Case and marks do not count."""
    heard, wanted = (re.findall(r"[\w']+", text.lower().replace("mr.", "mister")) for text in (heard, wanted))
    distances = list(range(len(heard) + 1))
    for count, word in enumerate(wanted, 1):
        above, distances = distances, [count]
        for index, other in enumerate(heard):
            distances.append(min(above[index] + (word != other), above[index + 1] + 1, distances[-1] + 1))
    return distances[-1], len(wanted)


def tightrope(options):
    from tightrope import Pipeline, Runtime

    runtime, settings = Runtime(options.memory, whole_process=True), {"models.whisper": options.model}
    pipeline = Pipeline.load("transcribe", precision="int8", threads=options.threads, set=settings, runtime=runtime)
    return lambda path: pipeline.run(path)["text"]


def faster_whisper(options):
    from faster_whisper import WhisperModel

    model = WhisperModel(options.peer_model, device="cpu", compute_type="int8", cpu_threads=options.threads)

    def transcribe(path):
        segments, _ = model.transcribe(str(path), beam_size=1, temperature=0)
        return "".join(segment.text for segment in segments)

    return transcribe


CONTENDERS = {function.__name__: function for function in (tightrope, faster_whisper)}


def contend(options):
    """Time one contender in this process, and print its figures as JSON."""
    transcribe = CONTENDERS[options.only](options)
    transcribe(min(options.recordings, key=os.path.getsize))
    started, cpu_started = time.perf_counter(), time.process_time()
    texts = list(map(transcribe, options.recordings))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    status = Path("/proc/self/status").read_text().splitlines()
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    print(json.dumps({"seconds": seconds, "cpu": cpu, "peak": peak, "texts": texts}))


def in_child(name, options):
    """Run one contender in a new process, and give its figures."""
    python = sys.executable if name == "tightrope" else options.peer_python
    started = time.perf_counter()
    done = subprocess.run([python, __file__, *sys.argv[1:], "--only", name], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout) | {"whole": time.perf_counter() - started}


def share_wrong(texts, recordings):
    references = [recording.with_suffix(".txt") for recording in recordings]
    pairs = zip(texts, references, strict=True)
    counts = [word_errors(text, reference.read_text()) for text, reference in pairs if reference.is_file()]
    return f"{sum(wrong for wrong, _ in counts) / sum(total for _, total in counts):.1%}" if counts else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--memory", default="224MiB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="hf://openai/whisper-base")
    parser.add_argument("--peer-model", default="base", help="faster-whisper's name for the same model, or a folder")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.only:
        contend(options)
        return
    in_child("tightrope", options)  # It prepares the model.
    rounds = [{name: in_child(name, options) for name in CONTENDERS} for _ in range(options.rounds)]
    print(f"{'':16}{'seconds':>9}{'cpu':>8}{'whole':>8}{'peak MiB':>10}{'words wrong':>13}")
    for name in CONTENDERS:
        runs = [figures[name] for figures in rounds]
        seconds, cpu, whole = (statistics.median(run[key] for run in runs) for key in ("seconds", "cpu", "whole"))
        peak, wrong = max(run["peak"] for run in runs), share_wrong(runs[0]["texts"], options.recordings)
        print(f"{name:16}{seconds:9.2f}{cpu:8.2f}{whole:8.2f}{peak:10.0f}{wrong:>13}")
    ratios = [figures["faster_whisper"]["seconds"] / figures["tightrope"]["seconds"] for figures in rounds]
    print(f"tightrope has {statistics.median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
