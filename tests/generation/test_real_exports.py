"""Published exports give plain onnxruntime's tokens inside their budget, and the denoising sample works."""

import json
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import graphs
from support.command import lines_of, tightrope, written
from support.data import ROOT
from support.decoders import PlainDecoder
from support.memory import MiB
from tightrope import Pipeline

pytestmark = pytest.mark.slow

# A folder made by `optimum-cli export onnx --model google/flan-t5-small FOLDER`, which needs PyTorch.
FLAN = os.environ.get("TIGHTROPE_FLAN_EXPORT")


def tokens_within(budget, spec, item, folder):
    done = tightrope("run", written(spec, folder / "p.yaml"), item, "--json", f"--memory={budget}MiB")
    assert done.status == 0, done.stderr
    assert done.peak_together <= budget * MiB
    return lines_of(done)[0]["outputs"]["tokens"]


def test_whisper_as_published(tmp_path):
    from huggingface_hub import hf_hub_download

    files = ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "generation_config.json")
    encoder, _, config_file = (Path(hf_hub_download("Xenova/whisper-tiny", file)) for file in files)
    config = json.loads(config_file.read_text())
    features = np.random.default_rng(0).uniform(-0.5, 1, (1, 80, 3000)).astype(np.float32)
    np.save(tmp_path / "features.npy", features)
    prompt = [50258, 50259, 50359, 50363, 472, 11, 732, 11, 1045, 11]  # English, no timestamps, "one, two, three,".
    node = {"op": "generate", "model": "m", "max_tokens": 12, "in": {"input": "features", "prompt": {"value": prompt}}}
    spec = {
        "inputs": {"features": {"type": "tensor", "shape": [1, 80, 3000]}},
        "models": {"m": "hf://Xenova/whisper-tiny"},
        "nodes": {"tokens": node},
    }
    rules = {"suppressed": config["suppress_tokens"], "suppressed_first": config["begin_suppress_tokens"]}
    expected = PlainDecoder(encoder.parent).greedy(prompt, 12, {"input_features": features}, stop=[50257], **rules)
    assert len(expected) > 1
    assert tokens_within(224, spec, tmp_path / "features.npy", tmp_path) == expected


@pytest.mark.skipif(not FLAN, reason="TIGHTROPE_FLAN_EXPORT names no export of flan-t5-small")
@pytest.mark.parametrize("decoder", ["decoder_model_merged.onnx", "decoder_with_past_model.onnx"])
def test_flan_t5_as_optimum_exports_it(tmp_path, decoder):
    text = "translate English to German: The house is wonderful and the garden is full of flowers."
    spec = {"inputs": {"text": "text"}, "nodes": {"ids": {"op": "tokenize", "file": f"{FLAN}/tokenizer.json"}}}
    with Pipeline(spec) as pipeline:
        ids = pipeline.run(text).ids
    expected = PlainDecoder(Path(FLAN)).greedy(
        [0], 40, {name: ids[name] for name in ("input_ids", "attention_mask")}, stop=[1]
    )
    spec["models"] = {"m": f"{FLAN}/{decoder}"}
    spec["nodes"]["tokens"] = {"op": "generate", "model": "m", "max_tokens": 40}
    assert tokens_within(224, spec, text, tmp_path) == expected


def test_the_sample_denoises_as_a_plain_loop_does(tmp_path):
    sample = shutil.copytree(ROOT / "samples/denoise", tmp_path / "denoise")
    runpy.run_path(str(sample / "make.py"))
    clean = np.asarray(Image.open(ROOT / "samples/coffee.jpg").reduce(4))
    noisy = np.clip(clean + np.random.default_rng(0).normal(0, 12, clean.shape), 0, 255).astype(np.uint8)
    with Pipeline.load(sample / "denoise.yaml") as pipeline:
        result = pipeline.run(noisy)

    pixels, changes = (noisy / np.float32(255)).transpose(2, 0, 1)[None], [1]
    while changes[-1] >= 0.002:
        made = graphs.plain(sample / "smoother.onnx", {"picture": pixels})
        pixels = made["smoother"]
        changes.append(made["change"][0])
    assert 2 < result.last_turn == len(changes) - 2
    assert np.abs(result.picture - 255 * pixels[0].transpose(1, 2, 0)).max() < 0.6
    assert np.abs(result.picture - clean.astype(int)).mean() < 0.8 * np.abs(noisy - clean.astype(int)).mean()
