"""Model files for the fake vendor runtimes, and the interpreter that has the real MindSpore Lite."""

import json
import os
import zipfile

import pytest

from support.data import ROOT

FAKES = ROOT / "tests" / "engines" / "fakes"
MINDSPORE_PYTHON = os.environ.get("TIGHTROPE_TEST_MINDSPORE_PYTHON", "")

needs_mindspore = pytest.mark.skipif(
    not MINDSPORE_PYTHON and not os.environ.get("TIGHTROPE_TEST_ALL"),
    reason="no MindSpore Lite; source .ci/mindspore.sh",
)


def om(proto, path, work=100_000, batches=(), sizes=(), free=False, yuv=False):
    graph = proto.SerializeToString()
    header = {"work": work, "weights": len(graph), "batches": batches, "sizes": sizes, "free": free, "yuv": yuv}
    path.write_bytes(b"OMOM" + json.dumps(header).encode() + b"\n" + graph)
    return path


def hbm(models, path, **notes):
    """`notes` gives, by model, its `cores` and each output's quantisation."""
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("notes", json.dumps({name: notes.get(name, {}) for name in models}))
        for name, proto in models.items():
            packed.writestr(name, proto.SerializeToString())
    return path


def mindir(proto, path):
    path.write_bytes(b"\n" + proto.SerializeToString())
    return path


def chain(**models):
    """A pipeline that passes its tensor through these models in turn, and gives `y`."""
    nodes = {f"after_{name}": {"op": "infer", "model": name} for name in models}
    return {"inputs": {"x": "tensor"}, "models": models, "nodes": nodes, "outputs": {"y": list(nodes)[-1]}}
