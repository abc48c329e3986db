"""The budget from an empty cache, for models that nobody has measured. Peaks are read from outside the process."""

import itertools
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from PIL import Image

from support.command import lines_of, named_budget, tightrope, written
from support.graphs import Net, one_model, plain, saved
from support.memory import MiB

pytestmark = pytest.mark.slow


@pytest.fixture
def first_run(tmp_path):
    """Runs a pipeline from an empty cache, and asserts that it stayed inside its budget without a warning."""
    caches = itertools.count()

    def run(spec, item, budget, *flags):
        arguments = ["run", written(spec, tmp_path / "p.yaml"), item, "--json", "--memory", budget, *flags]
        done = tightrope(*arguments, cache=tmp_path / f"cache{next(caches)}", interval=0.002)
        assert done.peak_together <= budget
        assert "may pass the budget" not in done.stderr
        return done

    return run


@pytest.fixture
def answers_or_names_a_budget(first_run, tmp_path):
    """Asserts onnxruntime's answer, at the given budget or at a close one that the refusal names. Gives that budget."""

    def check(proto, x, budget):
        spec = one_model(saved(proto, tmp_path / "m.onnx"))
        np.save(tmp_path / "x.npy", x)
        done = first_run(spec, tmp_path / "x.npy", budget)
        if done.status:
            budget = named_budget(done.stdout + done.stderr)
            done = first_run(spec, tmp_path / "x.npy", budget)
            assert done.status == 0, done.stdout + done.stderr
            assert budget <= 1.25 * done.peak_together
        wanted = plain(proto, {"x": x})["y"]
        np.testing.assert_allclose(lines_of(done)[0]["outputs"]["y"], wanted, rtol=1e-3, atol=1e-4)
        return budget

    return check


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_a_model_of_fixed_size_that_is_too_large_to_probe(answers_or_names_a_budget):
    net = Net()
    x = net.conv(net.add("Relu", net.conv(net.add("Relu", net.conv("x", 3, 64)), 64, 64, (1, 1))), 64, 64, (1, 1))
    proto = net.finish(x, {"x": [1, 3, 1024, 1024]}, [2, 3])
    # Each layer makes 256 MiB. Only the last one's must exist whole, for the mean that follows it.
    assert 256 * MiB < answers_or_names_a_budget(proto, noise(1, 3, 1024, 1024), 256 * MiB) < 384 * MiB


def test_a_layer_that_looks_at_everything_is_refused_inside_the_budget(answers_or_names_a_budget):
    net = Net()
    x = net.add("CumSum", net.conv("x", 3, 32), net.constant(2))
    proto = net.finish(x, {"x": [1, 3, 1024, 768]}, [2, 3])
    assert answers_or_names_a_budget(proto, noise(1, 3, 1024, 768), 192 * MiB) > 192 * MiB


def test_attention_whose_scores_are_larger_than_the_budget(answers_or_names_a_budget):
    net = Net()
    proto = net.finish(net.attention("x", 96, 12), {"x": [1, 2000, 96]}, [1])
    assert answers_or_names_a_budget(proto, noise(1, 2000, 96), 144 * MiB) == 144 * MiB


def test_weights_that_come_from_constant_folding(first_run, tmp_path):
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
    np.save(tmp_path / "x.npy", x := noise(1, 3, 224, 224))
    done = first_run(one_model(path), tmp_path / "x.npy", 176 * MiB)
    (wanted,) = plain(path, {"gpu_0/data_0": x}).values()
    np.testing.assert_allclose(lines_of(done)[0]["outputs"]["y"], wanted, rtol=1e-3)


def test_a_layer_too_large_to_optimise_in_the_budget_runs_as_it_is(answers_or_names_a_budget):
    net = Net()
    x = net.add("Conv", "x", net.weight(4096, 2048, 1, 1, fan_in=2048), group=2)  # A grouped layer is never divided.
    proto = net.finish(x, {"x": [1, 4096, 2, 2]}, [2, 3])
    assert answers_or_names_a_budget(proto, noise(1, 4096, 2, 2), 160 * MiB) == 160 * MiB


def test_a_model_with_free_sides_on_a_small_photo(first_run, tmp_path):
    net = Net()
    x = net.conv(net.add("Relu", net.conv(net.add("Relu", net.conv("x", 3, 64)), 64, 64)), 64, 48)
    proto = net.finish(net.add("DepthToSpace", x, blocksize=4), {"x": [1, 3, "h", "w"]}, [2, 3])
    spec = one_model(saved(proto, tmp_path / "m.onnx")) | {"inputs": {"photo": "image"}}
    spec["nodes"] = {"rgb": {"op": "decode"}, "x": {"op": "normalize", "mean": 0, "std": 1}, **spec["nodes"]}
    Image.new("RGB", (64, 64), "white").save(tmp_path / "small.png")
    done = first_run(spec, tmp_path / "small.png", 256 * MiB)
    wanted = plain(proto, {"x": np.ones((1, 3, 64, 64), np.float32)})["y"]
    np.testing.assert_allclose(lines_of(done)[0]["outputs"]["y"], wanted, atol=1e-4)


def test_a_kernel_that_is_longer_than_the_usual_probe(answers_or_names_a_budget):
    net = Net()
    proto = net.finish(net.add("Abs", net.conv("x", 1, 256, (400,), pads=[0, 0])), {"x": [1, 1, "t"]}, [2])
    assert answers_or_names_a_budget(proto, noise(1, 1, 16_000), 144 * MiB) == 144 * MiB


def test_a_voice_whose_length_input_decides_its_memory(first_run, tmp_path):
    """As in Piper, a transposed convolution keeps its packed weights in the work block's arena."""
    net = Net()
    frames = net.add("Concat", net.constant([1, 64]), net.add("Mul", "input_lengths", net.constant([64])), axis=0)
    x = net.add("Expand", net.add("ReduceMean", "x"), frames)
    x = net.add("ConvTranspose", x, net.weight(64, 64, 16, fan_in=64), strides=[8])
    proto = net.finish(net.add("Sin", x), {"x": [1, "ids"], "input_lengths": (TensorProto.INT64, [1])}, [2])
    (tmp_path / "count.py").write_text("import numpy\ndef of(x):\n    return numpy.array([x.shape[1]])\n")
    spec = one_model(saved(proto, tmp_path / "m.onnx"))
    spec["nodes"] = {
        "count": {"op": "python", "call": "count.py:of"},
        "y": {"op": "infer", "model": "m", "in": {"x": "x", "input_lengths": "count"}},
    }
    np.save(tmp_path / "x.npy", ids := noise(1, 666))
    refused = first_run(spec, tmp_path / "x.npy", 144 * MiB)
    budget = named_budget(lines_of(refused)[0]["error"])
    done = first_run(spec, tmp_path / "x.npy", budget)
    assert budget <= 1.25 * done.peak_together
    wanted = plain(proto, {"x": ids, "input_lengths": np.array([666])})["y"]
    np.testing.assert_allclose(lines_of(done)[0]["outputs"]["y"], wanted, atol=1e-3)


def drawn_picture_model(choose, net):
    height, width = choose.randrange(40, 56) * 16, choose.randrange(40, 56) * 16
    channels = choose.choice([24, 32, 48])
    x = skip = net.conv("x", 3, channels)
    for kind in choose.sample(["residual", "gate", "down and up", "concat", "pool"], 3):
        if kind == "residual":
            x = net.add("Add", x, net.add("Relu", net.conv(x, channels, channels, (1, 1))))
        elif kind == "gate":
            x = net.add("Mul", x, net.add("Sigmoid", net.add("GlobalAveragePool", x)))
        elif kind == "down and up":
            x = net.conv(x, channels, channels, strides=[2, 2])
            x = net.add("ConvTranspose", x, net.weight(channels, channels, 2, 2, fan_in=channels), strides=[2, 2])
        elif kind == "concat":
            x = net.conv(net.add("Concat", x, skip, axis=1), 2 * channels, channels, (1, 1))
        else:
            x = net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    sides = choose.choice([[height, width], ["h", "w"]])
    return net.finish(x, {"x": [1, 3, *sides]}, [2, 3]), noise(1, 3, height, width)


def drawn_sequence_model(choose, net):
    tokens, width = choose.randrange(1500, 2000), choose.choice([64, 96])
    x = "x"
    for _ in range(choose.choice([1, 2])):
        x = net.attention(x, width, 8)
        x = net.dense(net.add("Tanh", net.dense(x, width, 4 * width)), 4 * width, width)
    return net.finish(x, {"x": ["batch", "tokens", width]}, [1]), noise(1, tokens, width)


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_model_runs_at_the_budget_that_is_named(seed, answers_or_names_a_budget):
    draw = drawn_sequence_model if seed % 3 == 2 else drawn_picture_model
    answers_or_names_a_budget(*draw(random.Random(seed), Net(seed)), 144 * MiB)
