"""Export common architectures with random weights, each with an input, for benchmarks/models.py.

Usage: python benchmarks/export_models.py FOLDER [NAME...]

It needs torch, torchvision, transformers and onnx, which are not among the project's own dependencies.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn
from torchvision import models


@dataclass
class Architecture:
    """A network, the shape of its input, the axes of that which are left free, and which of its outputs is kept."""

    network: nn.Module
    shape: tuple[int, ...]
    free_axes: tuple[int, ...] = ()
    output: str | None = None


class OneOutput(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        self.network = architecture.network
        self.output = architecture.output

    def forward(self, x):
        result = self.network(x)
        return result[self.output] if self.output else result


class UNet(nn.Module):
    """Two levels of the usual network with skip connections."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 32), self.block(32, 64), self.block(64, 128)])
        self.enlarge = nn.ModuleList([nn.ConvTranspose2d(128, 64, 2, 2), nn.ConvTranspose2d(64, 32, 2, 2)])
        self.up = nn.ModuleList([self.block(128, 64), self.block(64, 32)])
        self.head = nn.Conv2d(32, 2, 1)

    @staticmethod
    def block(before, after):
        return nn.Sequential(conv(before, after), nn.ReLU(), conv(after, after), nn.ReLU())

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def conv(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, padding=1)


def upscaler():
    """Enlarge four times, in the manner of Real-ESRGAN's compact model."""
    network = nn.Sequential(conv(3, 64), nn.PReLU(64))
    for _ in range(8):
        network.extend([conv(64, 64), nn.PReLU(64)])
    network.extend([conv(64, 3 * 4 * 4), nn.PixelShuffle(4)])
    return Architecture(network, (1, 3, 512, 512), (2, 3))


def style_transfer():
    """Shrink and enlarge again, with instance normalisation after every convolution."""
    network = nn.Sequential()
    for before, after, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 64, 1), (64, 32, 1)):
        if before > after:
            network.append(nn.Upsample(scale_factor=2))
        network.extend([conv(before, after, stride), nn.InstanceNorm2d(after, affine=True), nn.ReLU()])
    return Architecture(network.append(conv(32, 3)), (1, 3, 600, 800), (2, 3))


def from_transformers(name, config, *details):
    return Architecture(getattr(transformers, name)(config), *details)


ARCHITECTURES = {
    "upscaler": upscaler,
    "segformer": lambda: from_transformers(
        "SegformerForSemanticSegmentation",
        transformers.SegformerConfig(num_labels=150),
        (1, 3, 512, 512),
        (2, 3),
        "logits",
    ),
    "lraspp": lambda: Architecture(
        models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), (1, 3, 256, 256), (2, 3), "out"
    ),
    "depth": lambda: from_transformers(
        "DepthAnythingForDepthEstimation", transformers.DepthAnythingConfig(), (1, 3, 518, 518), (), "predicted_depth"
    ),
    "wav2vec2": lambda: from_transformers(
        "Wav2Vec2ForCTC", transformers.Wav2Vec2Config(), (1, 160_000), (1,), "logits"
    ),
    "whisper-encoder": lambda: Architecture(
        transformers.WhisperModel(transformers.WhisperConfig()).encoder, (1, 80, 3000), (), "last_hidden_state"
    ),
    "unet": lambda: Architecture(UNet(), (1, 3, 640, 640), (2, 3)),
    "style": style_transfer,
    "deeplab": lambda: Architecture(
        models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None), (1, 3, 720, 960), (2, 3), "out"
    ),
    "convnext": lambda: Architecture(models.convnext_tiny(), (1, 3, 768, 768)),
    "efficientnet": lambda: Architecture(models.efficientnet_b0(), (1, 3, 900, 900), (2, 3)),
    "swin": lambda: Architecture(models.swin_t(), (1, 3, 672, 672)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ARCHITECTURES)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or ARCHITECTURES:
        torch.manual_seed(0)
        architecture = ARCHITECTURES[name]()
        example = torch.rand(architecture.shape)
        np.save(arguments.folder / f"{name}.npy", example.numpy())
        with torch.no_grad():
            torch.onnx.export(
                OneOutput(architecture).eval(),
                (example,),
                arguments.folder / f"{name}.onnx",
                input_names=["x"],
                dynamic_axes={"x": {axis: f"side{axis}" for axis in architecture.free_axes}},
                opset_version=17,
                dynamo=False,
            )


if __name__ == "__main__":
    main()
