"""The time that a token takes with room for all weights, beside a plain onnxruntime loop on the same decoder.

Usage: python benchmarks/tokens.py [MODEL] [--prompt 36] [--tokens 64] [--threads 1] [--rounds 5]

MODEL is a repository with safetensors of the Llama family, or an ONNX file of a decoder that takes its past.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from tightrope import Pipeline
from tightrope.runtime.models import remote


def plain_tokens(session, prompt, count):
    """Give each token as the usual script makes it."""
    inputs = {given.name: given for given in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    pasts = [given for name, given in inputs.items() if name.startswith("past")]
    feed = {given.name: np.zeros((1, given.shape[1], 0, given.shape[3]), np.float32) for given in pasts}
    new = prompt
    for total in range(len(prompt), len(prompt) + count):
        feed |= {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in inputs:
            feed["position_ids"] = np.arange(total - len(new), total)[None]
        made = dict(zip(names, session.run(None, feed), strict=True))
        feed |= {given.name: made[given.name.replace("past_key_values", "present")] for given in pasts}
        new = [int(made["logits"][0, -1].argmax())]
        yield new[0]


def timed(tokens):
    """Give the tokens, and the mean seconds for each after the first, which also pays for the prompt."""
    made, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
    return made, (times[-1] - times[0]) / (len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct/model.safetensors")
    for name, default in (("prompt", 36), ("tokens", 64), ("threads", 1), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    file = given.model if Path(given.model).is_file() else remote.fetch_model(given.model).path
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = given.threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    spec = {
        "inputs": {"prompt": "tensor"},
        "models": {"m": given.model},
        "nodes": {"tokens": {"op": "generate", "model": "m", "max_tokens": given.tokens}},
        "partial": ["tokens"],
    }
    prompt = [40 + index % 7 for index in range(given.prompt)]  # A pattern, which a model continues without stopping.
    seconds = {"tightrope": [], "onnxruntime": []}
    with Pipeline(spec, threads=given.threads) as pipeline:
        print(*[line for line in str(pipeline.plan()).splitlines() if "weights" in line or "lanes:" in line], sep="\n")
        pipeline.run(prompt)
        for _ in range(given.rounds):  # They take turns, so that a busy moment hits both.
            ours, spent = timed(event.value for event in pipeline.events(prompt) if event.output)
            seconds["tightrope"].append(spent)
            theirs, spent = timed(plain_tokens(session, prompt, len(ours)))
            seconds["onnxruntime"].append(spent)
    print(f"{len(ours)} tokens, {'the same' if ours == theirs else 'DIFFERENT'}")
    for name, spent in seconds.items():
        print(f"{name}: {1e3 * statistics.median(spent):.2f} ms a token, and {1e3 * min(spent):.2f} at best")


if __name__ == "__main__":
    main()
