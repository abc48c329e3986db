import onnxruntime
import pytest

from support.command import lines_of, tightrope
from support.data import ROOT
from support.graphs import one_model, scale
from support.memory import MiB
from tightrope import EngineError, Pipeline


def test_ensemble_from_an_empty_cache():
    assert onnxruntime.__version__.startswith("1.23.")
    done = tightrope("run", "ensemble", ROOT / "samples/coffee.jpg", "--json", "--memory", "192MiB", interval=0.01)
    assert done.status == 0, done.stderr
    print(f"peak {done.peak // MiB} MiB, and {done.peak_together // MiB} with the children")
    assert lines_of(done)[0]["outputs"]["best"][0]["label"] == "espresso"
    assert done.peak_together <= 192 * MiB


def test_a_plugin_asks_for_a_newer_release():
    with pytest.raises(EngineError, match=r"onnxruntime 1\.23\.\d+ cannot keep tensors on a plugin's device"):
        Pipeline(one_model(scale(), device="webgpu"))
