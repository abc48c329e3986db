"""A convolutional model with large weights and little to compute, for checks on an emulated CPU."""

import numpy as np

from support.command import lines_of, tightrope, written
from support.graphs import model, node, one_model, plain, saved


class Convolutions:
    """A pipeline, an input and the right answer. Each of the `count` layers has 36 * channels**2 bytes of weights."""

    def __init__(self, folder, count, channels):
        random, shape = np.random.default_rng(0), [1, channels, 3, 3]
        names = ["x", *(f"h{index}" for index in range(count - 1)), "y"]
        weights, nodes = {}, []
        for index in range(count):
            weights[f"w{index}"] = random.standard_normal((channels, channels, 3, 3), np.float32) / channels**0.5 / 2
            nodes.append(node("Conv", [names[index], f"w{index}"], [f"c{index}"], pads=[1] * 4))
            nodes.append(node("Tanh", [f"c{index}"], [names[index + 1]]))
        path = saved(model(nodes, {"x": shape}, {"y": shape}, weights), folder / "model.onnx")
        item = random.standard_normal(shape, np.float32)
        np.save(folder / "x.npy", item)
        self._expected = plain(path, {"x": item})["y"]
        self.pipeline = written(one_model(path, variant="cut"), folder / "pipeline.yaml")
        self.run = ["run", self.pipeline, folder / "x.npy", folder / "x.npy", "--json"]

    def prepare(self, emulated):
        """There is no budget for this, since each child that prepares has an emulator of its own."""
        assert (
            tightrope("check", self.pipeline).status == 0
        )  # Reading the model is the same on any CPU, and quicker here.
        done = emulated("plan", self.pipeline)
        assert done.status == 0, done.stderr

    def check(self, done):
        assert done.status == 0, done.stderr
        answers = [line["outputs"]["y"] for line in lines_of(done)]
        np.testing.assert_allclose(answers, [self._expected] * 2, atol=1e-4)
