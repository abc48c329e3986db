"""What a new user has: the installed command, a small image model and a photo."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto

from support import graphs
from support.graphs import node

PROGRAM = Path(sys.executable).with_name("tightrope")


def tightrope(*arguments, status=0):
    done = subprocess.run([PROGRAM, *arguments], capture_output=True, encoding="utf-8", timeout=600, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def colour_model(shape=(1, 3, 32, 32), dtype=TensorProto.FLOAT, name="image", softmax=False):
    """A classifier whose three classes are red, green and blue."""
    nodes = [
        node("Cast", [name], ["levels"], to=TensorProto.FLOAT),
        node("ReduceMean", ["levels"], ["means"], axes=[2, 3] if shape[1] == 3 else [1, 2], keepdims=0),
        node("Softmax" if softmax else "Neg", ["means"], ["middle"]),
        node("Identity" if softmax else "Neg", ["middle"], ["scores"]),
    ]
    return graphs.model(nodes, {name: (dtype, list(shape))}, {"scores": [shape[0], 3]})


def green_photo(path):
    from PIL import Image

    Image.fromarray(np.full((48, 64, 3), (20, 220, 40), np.uint8)).save(path)
    return path
