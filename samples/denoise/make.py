"""Write smoother.onnx beside this file. It moves each pixel towards those of its neighbours that are like it."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

MODEL = """
<ir_version: 9, opset_import: ["": 17]>
smoother (float[1, 3, height, width] picture) => (float[1, 3, height, width] smoother, float[1] change) {
    padded = Pad <mode = "edge"> (picture, border)
    differences = Conv <group = 3> (padded, neighbours)
    squares = Mul(differences, differences)
    exponents = Mul(squares, sharpness)
    likeness = Exp(exponents)
    flows = Mul(differences, likeness)
    moves = Conv <group = 3> (flows, rate)
    smoother = Add(picture, moves)
    sizes = Abs(moves)
    change = ReduceMean <axes = [1, 2, 3], keepdims = 0> (sizes)
}
"""
EDGE = 0.12  # A difference much larger than this is an edge, and is kept.

neighbours = np.zeros((4, 1, 3, 3), np.float32)
neighbours[:, 0, 1, 1] = -1
neighbours[range(4), 0, [0, 1, 1, 2], [1, 0, 2, 1]] = 1
weights = {
    "border": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "neighbours": np.tile(neighbours, (3, 1, 1, 1)),
    "sharpness": np.array(-1 / EDGE**2, np.float32),
    "rate": np.full((3, 4, 1, 1), 0.15, np.float32),
}
model = onnx.parser.parse_model(MODEL)
model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
onnx.save(model, Path(__file__).with_name("smoother.onnx"))
