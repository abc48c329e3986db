"""Run by an interpreter that has PyTorch. Each argument is a folder of `model/` and `inputs.npz`; adds `torch.npz`."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

for folder in map(Path, sys.argv[1:]):
    architecture = json.loads((folder / "model/config.json").read_text())["architectures"][0]
    kind = getattr(transformers, architecture)
    model, report = kind.from_pretrained(folder / "model", dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    given, results = np.load(folder / "inputs.npz"), {}
    inputs = {"input_ids": torch.from_numpy(given["tokens"])}
    if architecture.startswith("Whisper"):
        inputs = {"decoder_input_ids": inputs["input_ids"], "input_features": torch.from_numpy(given["features"])}
    if "samples" in given:
        extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        results["features"] = extractor(given["samples"], sampling_rate=16000, return_tensors="np").input_features
    with torch.no_grad():
        np.savez(folder / "torch.npz", logits=model.eval()(**inputs).logits[0].numpy(), **results)
