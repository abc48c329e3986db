"""Masks are as large as the photo, whatever the model's size, and are saved and drawn inside the budget."""

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from support import graphs
from support.command import lines_of, named_budget, tightrope, written
from support.graphs import node
from support.memory import MiB

OBJECTS = 10


def segmenter():
    """It finds one object of each class, and each fills the picture."""
    table = np.zeros((1, 4 + OBJECTS + 1, 84), np.float32)
    table[0, :4], table[0, -1] = [[32], [32], [64], [64]], 1
    table[0, 4:-1, :OBJECTS] = np.eye(OBJECTS)
    weights = {"table": table, "prototypes": np.ones((1, 1, 16, 16), np.float32)}
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in weights]
    outputs = {f"{name}_out": list(values.shape) for name, values in weights.items()}
    model = graphs.model(nodes, {"x": [1, 3, 64, 64]}, outputs, weights)
    helper.set_model_props(model, {"task": "segment"})
    return model


@pytest.mark.slow
def test_masks_that_do_not_fit_are_refused_with_a_budget_that_works(tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.jpg")
    nodes = {
        "rgb": {"op": "decode", "max_side": 256},
        "small": {"op": "letterbox", "size": 64},
        "pixels": {"op": "normalize"},
        "raw": {"op": "infer", "model": "m"},
        "found": {"op": "detections", "format": "yolov8"},
    }
    spec = {
        "inputs": {"photo": "image"},
        "models": {"m": graphs.saved(segmenter(), tmp_path / "m.onnx")},
        "nodes": nodes,
    }
    run = ["run", written(spec, tmp_path / "p.yaml"), tmp_path / "large.jpg", "--json", "--save", tmp_path / "saved"]
    refused = tightrope(*run, "--memory", "176MiB")
    assert (refused.status, refused.peak_together <= 176 * MiB) == (1, True)
    budget = named_budget(refused.stdout)
    done = tightrope(*run, "--memory", budget)
    assert (done.status, done.peak_together <= budget) == (0, True), done.stdout
    found = lines_of(done)[0]["outputs"]["found"]
    assert len(found) == OBJECTS
    assert np.array_equal(Image.open(found[-1]["mask"]), np.ones((3000, 4000), bool))
    drawn = tightrope(*run, "--draw", tmp_path / "drawn", "--memory", budget + 96 * MiB)
    assert (drawn.status, drawn.peak_together <= budget + 96 * MiB) == (0, True), drawn.stderr
