"""The pipeline of chain.yaml, written in Python. Run split.py first.

Usage: python chain.py PHOTO...
"""

import sys
from pathlib import Path

from tightrope import Pipeline

HERE = Path(__file__).parent
SPEC = {
    "inputs": {"photo": "image"},
    "models": {"trunk": HERE / "trunk.onnx", "head": HERE / "head.onnx"},
    "nodes": {
        "rgb": {"op": "decode", "in": "photo", "max_side": 2048},
        "small": {"op": "resize", "short_side": 235, "filter": "bicubic"},
        "square": {"op": "center_crop", "size": 224},
        "pixels": {"op": "normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        "features": {"op": "infer", "model": "trunk"},
        "logits": {"op": "infer", "model": "head"},
        "best": {"op": "top_k", "k": 5, "softmax": True, "labels": str(HERE / "labels.txt")},
    },
    "outputs": ["best"],
}

if __name__ == "__main__":
    photos = sys.argv[1:]
    with Pipeline(SPEC, memory="192MiB") as pipeline:
        for photo, result in zip(photos, pipeline.map(photos), strict=True):
            best = result["best"][0]
            print(f"{photo}: {best.label} ({best.score:.2f})")
