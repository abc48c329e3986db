"""Run by an interpreter that has PyTorch. Each argument is a folder of `model/` and `pixels.npy`; adds `torch.npz`."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file


def import_timm():
    """timm imports torchvision and Pillow, though its ResNets use neither."""
    stubs = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".models", ".models.feature_extraction")
    sys.modules.update({f"torchvision{name}": MagicMock() for name in (*stubs, ".datasets")})
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
    sys.modules.setdefault("PIL", MagicMock(__version__="12.0"))
    import timm
    from transformers.models.timm_backbone import modeling_timm_backbone

    # transformers counts timm as missing when those two are.
    vars(modeling_timm_backbone).update(timm=timm, requires_backends=lambda *_: None)
    return timm


def outputs(source, pixels):
    config = json.loads((source / "config.json").read_text())
    if "architecture" in config:
        weights = load_file(source / "model.safetensors")
        channels = [len(weights[f"layer{stage}.0.conv1.weight"]) for stage in range(1, 5)]
        model = timm.create_model(config["architecture"], num_classes=config["num_classes"], channels=channels)
        model.load_state_dict(weights)
        return {"logits": model.eval()(pixels)}
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(source, output_loading_info=True)
    assert not [key for key in report["missing_keys"] if "num_batches_tracked" not in key], report
    return model.eval()(pixel_values=pixels)


# Loaded before the stubs, so that transformers does not take them for the real torchvision.
_ = transformers.DetrForObjectDetection, transformers.ViTForImageClassification, transformers.Dinov2Model
timm = import_timm()
for folder in map(Path, sys.argv[1:]):
    with torch.no_grad():
        results = outputs(folder / "model", torch.from_numpy(np.load(folder / "pixels.npy")))
    np.savez(folder / "torch.npz", **{name: value.numpy() for name, value in results.items() if torch.is_tensor(value)})
