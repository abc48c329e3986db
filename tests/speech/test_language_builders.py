"""Whisper and the Llama family, built from safetensors, against transformers."""

import os
import subprocess

import numpy as np
import onnxruntime
import pytest

from support import checkpoints, language_checkpoints
from support.data import ROOT
from tightrope.nodes.ops.log_mel import LogMel
from tightrope.runtime.models.builders import decoders
from tightrope.runtime.models.hub import build_local, fetch_file
from tightrope.schemas.errors import PipelineError

TORCH_PYTHON = os.environ.get("TIGHTROPE_TORCH_PYTHON")
TOKENS = np.array([[3, 41, 7, 7, 19, 28, 2, 33, 12, 45, 9]])
FEATURES = np.random.RandomState(0).uniform(-1, 1, (1, 8, 20)).astype(np.float32)
PUBLISHED = ("openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
# The last three scores after the last token, as PyTorch computes them for the tiny checkpoints.
FROM_TORCH = {
    "whisper": [-2.79399, -0.55884, -2.62445],
    "llama": [-5.29971, -2.25839, 0.02883],
    "llama3": [1.1962, -1.02212, -0.40766],
    "stretched": [1.19091, -1.07449, -0.08916],
    "mistral": [0.95784, -2.04265, -0.40986],
    "qwen2": [1.33997, -1.35706, 0.32996],
    "qwen3": [1.03471, -1.27885, -0.49937],
}


def build_tiny(folder, family, **changes):
    config, tensors = language_checkpoints.whisper() if family == "whisper" else language_checkpoints.llama(family)
    (folder / "model").mkdir(parents=True)
    for name, content in checkpoints.checkpoint_files(config | changes, tensors).items():
        (folder / "model" / name).write_bytes(content)
    return build(folder)


def build(folder):
    (folder / "built").mkdir()
    return build_local(folder / "model", folder / "built").path


def run(session, feed):
    names = [output.name for output in session.get_outputs()]
    return dict(
        zip(names, session.run(names, {given.name: feed[given.name] for given in session.get_inputs()}), strict=True)
    )


def scores_after(path, ends, features=FEATURES):
    """Feed the tokens up to each of `ends` in turn, and give the scores after each turn."""
    decoder, encoder = onnxruntime.InferenceSession(path), path.with_name("encoder_model.onnx")
    pasts = (given for given in decoder.get_inputs() if "past_length" in given.shape)
    feed = {past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts}
    if encoder.exists():
        feed |= run(onnxruntime.InferenceSession(encoder), {"input_features": features})
    scores = []
    for start, end in zip([0, *ends], ends, strict=False):
        feed |= {"input_ids": TOKENS[:, start:end], "position_ids": np.arange(start, end)[None]}
        made = run(decoder, feed | {"attention_mask": np.ones((1, end), np.int64)})
        feed |= {name.replace("present", "past_key_values"): value for name, value in made.items()}
        scores.append(made["logits"][0, 0])
    return np.array(scores)


@pytest.mark.parametrize("family", FROM_TORCH)
def test_gives_what_pytorch_gave_however_the_tokens_are_fed(tmp_path, family):
    path = build_tiny(tmp_path, family)
    for ends in ([11], [3, 9, 10, 11], range(1, 12)):
        np.testing.assert_allclose(scores_after(path, ends)[-1, -3:], FROM_TORCH[family], atol=1e-4)


@pytest.mark.parametrize("family", ["whisper", "qwen2"])
def test_dividing_large_layers_changes_nothing(tmp_path, family, monkeypatch):
    monkeypatch.setattr(decoders, "_MOST_WEIGHT_BYTES", 3000)
    np.testing.assert_allclose(scores_after(build_tiny(tmp_path, family), [11])[0, -3:], FROM_TORCH[family], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}}, "(?s)rope_type = 'yarn'.*optimum-cli"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"head_dim": 24}, "heads of size 24"),
        ("llama", {"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("whisper", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, family, changes, message):
    with pytest.raises(PipelineError, match=message):
        build_tiny(tmp_path, family, **changes)


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON, reason="TIGHTROPE_TORCH_PYTHON names no Python with torch and transformers")
def test_agrees_with_pytorch(tmp_path):
    samples = np.sin(np.arange(50_000) ** 1.5 / 300).astype(np.float32)
    mel = LogMel().run(samples)
    for family in FROM_TORCH:
        build_tiny(tmp_path / family, family)
        np.savez(tmp_path / family / "inputs.npz", tokens=TOKENS, features=FEATURES)
    for name in PUBLISHED:
        (tmp_path / name).mkdir(parents=True)
        fetch_file(f"hf://{name}/config.json")
        (tmp_path / name / "model").symlink_to(fetch_file(f"hf://{name}/model.safetensors").parent)
        build(tmp_path / name)
        sound = {"samples": samples} if "whisper" in name else {}
        np.savez(tmp_path / name / "inputs.npz", tokens=TOKENS, features=mel, **sound)
    names = [*FROM_TORCH, *PUBLISHED]
    script = ROOT / "tests/support/torch_decoders.py"
    subprocess.run([TORCH_PYTHON, script, *(tmp_path / name for name in names)], check=True)

    errors, ends = {}, np.array([3, 9, 10, 11])
    for name in names:
        with np.load(tmp_path / name / "torch.npz") as expected:
            scores = scores_after(tmp_path / name / "built/model.onnx", ends, mel if name in PUBLISHED else FEATURES)
            errors[name] = np.abs(scores - expected["logits"][ends - 1]).max()
            print(
                f"{name}: {errors[name]:.1e}, ending in {expected['logits'][-1, -3:].astype(float).round(5).tolist()}"
            )
            if "features" in expected:
                errors["log_mel"] = np.abs(mel - expected["features"]).max()
                print(f"log_mel: {errors['log_mel']:.1e}")
    assert all(error < 1e-3 for error in errors.values()), errors
