"""What version 0.1.0 offered still works, and the files that it wrote still open.

surface.json and the results files in job/ were made by that release. Never edit them to make a test pass.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import released_jobs, surface
from support.servers import PROGRAM, Server, need, npy
from tightrope import BudgetError, Pipeline, PipelineError, signature

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
FINGERPRINTS = {
    "colour.yaml": "fb9f14be9eb3315b7357604b309e7d44",
    "nested.yaml": "404218591a453063068eb102d262aaf1",
    "count.yaml": "0fe381d4baa0d616aa8a7ee58885e3d2",
    "join.yaml": "8cab3a8763f07912a521f14fcaf1d46a",
    "scale.yaml": "d54e60a5821fc9ba4f013d8c33fd11b1",
}
REMAINING_LINES = {
    "photos.jsonl": [
        {"input": "photos/d.png", "outputs": {"best": [{"index": 2, "label": "blue", "score": 1.0}]}},
        {"input": "photos/e.png", "outputs": {"best": [{"index": 0, "label": "red", "score": 1.0}]}},
    ],
    "frames.jsonl": [
        {"input": "clip.avi", "frame": 6, "time": 6 / 30, "outputs": {"out": [4.0]}},
        {"input": "clip.avi", "frame": 8, "time": 8 / 30, "outputs": {"out": [5.0]}},
    ],
    "words.jsonl": [{"input": "four", "outputs": {"out": "four!", "a": "four"}}],
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    shutil.copytree(HERE / "job", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    released_jobs.write_inputs()
    return tmp_path


def split_parameters(text):
    """Give those that may be passed by position, and the rest."""
    parameters = text.split(", ") if text else []
    first_star = next((index for index, name in enumerate(parameters) if name.startswith("*")), len(parameters))
    rest = [re.sub(r"^(\*+).+", r"\1any", name) for name in parameters[first_star:] if name != "*"]
    return parameters[:first_star], rest


def accepts_every_released_call(released, current):
    (old_positional, old_rest), (new_positional, new_rest) = split_parameters(released), split_parameters(current)

    def is_kept(old, new):
        return new == old or new.startswith(f"{old}=")

    kept_in_order = len(new_positional) >= len(old_positional) and all(map(is_kept, old_positional, new_positional))
    others = [*new_positional[len(old_positional) :], *new_rest]
    kept_by_name = all(any(is_kept(old, new) for new in others) for old in old_rest)
    added_are_optional = all("=" in new or new.startswith("*") or new in old_rest for new in others)
    return kept_in_order and kept_by_name and added_are_optional


@pytest.mark.parametrize(
    ("current", "verdict"),
    [
        ("a, b=1, *, c=2", True),
        ("a=0, b=1, d=3, *, e=4, c=2", True),
        ("b=1, *, c=2", False),
        ("a, b=2, *, c=2", False),
        ("a, *, b=1, c=2", False),
        ("a, b=1, *, c=2, d", False),
        ("a, b=1", False),
    ],
)
def test_the_comparison_of_signatures(current, verdict):
    assert accepts_every_released_call("a, b=1, *, c=2", current) is verdict


def test_names_and_signatures():
    current = surface.python_names()
    assert not RELEASED["python"].keys() - current.keys()
    changed = {
        name: (released, current[name])
        for name, released in RELEASED["python"].items()
        if released is not None and (current[name] is None or not accepts_every_released_call(released, current[name]))
    }
    assert not changed
    assert not set(surface.abstract_methods()) - set(RELEASED["abstract"])


def test_commands_and_flags():
    assert not set(RELEASED["flags"]) - set(surface.flags())


def test_pipeline_keys():
    assert not set(RELEASED["keys"]) - set(surface.pipeline_keys())


def missing_from(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def test_the_objects_that_calls_give_back(job):
    with Pipeline.load("colour.yaml") as pipeline, pipeline.stream() as stream:
        assert not missing_from(stream, "run map submit arun empty close")
        future = pipeline.submit("photos/a.png", tag=7)
        assert (future.result()["best"][0].label, future.tag) == ("red", 7)
        stats, plan = pipeline.stats(), pipeline.plan()
    assert not missing_from(stats, "items failed loads unloads seconds peak_bytes")
    assert not missing_from(stats, "bytes_to_device bytes_to_host copies load_seconds")
    fields = "name budget_bytes peak_bytes smallest_bytes fixed_bytes lanes threads window swaps dominant models steps"
    assert not missing_from(plan, f"{fields} largest_image_pixels nodes summary to_html to_mermaid")
    described = plan.to_dict()
    assert set(fields.split()) <= described.keys()
    model_keys = "engine device reason precision segments weight_bytes work_bytes notes"
    assert set(model_keys.split()) <= described["models"]["mean"].keys()
    step_keys = "name kind place depth detail need_bytes resident_bytes weight_bytes loads unloads"
    assert set(step_keys.split()) <= described["steps"][0].keys()
    assert not missing_from(signature("mean.onnx"), "inputs outputs weight_bytes")
    assert not missing_from(BudgetError("too small", 5), "smallest_bytes place")
    assert not missing_from(PipelineError("wrong"), "problems")


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_an_unchanged_pipeline_keeps_its_fingerprint(job, name):
    with Pipeline.load(name) as pipeline:
        assert pipeline.fingerprint() == FINGERPRINTS[name]


@pytest.mark.slow
def test_a_built_in_keeps_its_fingerprint():
    with Pipeline.load("classify") as pipeline:
        assert pipeline.fingerprint() == "c7b1698cf1a3bde6719a1bfb68d68c64"


@pytest.mark.parametrize("name", released_jobs.JOBS)
def test_a_job_left_half_done_resumes(job, name):
    whole_lines = Path(name).read_bytes().splitlines(keepends=True)[:-1]  # The last was torn.
    command = [PROGRAM, "run", *released_jobs.JOBS[name], "--output", name, "--resume"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == (1 if name == "photos.jsonl" else 0), done.stderr  # The empty photo failed back then.
    lines = Path(name).read_bytes().splitlines(keepends=True)
    assert lines[: len(whole_lines)] == whole_lines
    assert [json.loads(line) for line in lines[len(whole_lines) :]] == REMAINING_LINES[name]


def test_routes(job):
    need("starlette")
    triton = need("tritonclient.grpc")
    x = np.zeros((1, 3), np.float32)
    with Server(job, "scale.yaml", "--grpc-port", 0, "--memory", "512MiB") as server:
        for path in ("/v2", "/v2/health/live", "/v2/health/ready", "/openapi.json"):
            assert server.call(path).status == 200, path
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [0, 0, 0]}]}
        for model in ("/v2/models/scale", "/v2/models/scale/versions/1"):
            assert server.call(model).json["name"] == "scale"
            assert server.call(f"{model}/ready").json == {"name": "scale", "ready": True}
            assert server.call(f"{model}/infer", request).json["outputs"][0]["data"] == pytest.approx([1 / 3] * 3)
        uploaded = server.call("/run/scale?priority=1&timeout=60000000", npy(x)).json
        assert uploaded["outputs"]["shares"][0] == pytest.approx([1 / 3] * 3)

        metrics = server.call("/metrics").body.decode()
        series = "requests_total request_seconds requests_under_way streams request_memory_bytes budget_bytes"
        for name in (*series.split(), "request_memory_limit_bytes", "model_loads_total", "step_seconds_total"):
            assert f"# TYPE tightrope_{name} " in metrics

        with triton.InferenceServerClient(server.grpc) as client:
            assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("scale")
            assert client.get_server_metadata().name == "tightrope"
            assert client.get_model_metadata("scale").name == "scale"
            tensor = triton.InferInput("x", [1, 3], "FP32").set_data_from_numpy(x)
            assert client.infer("scale", [tensor]).as_numpy("shares")[0] == pytest.approx([1 / 3] * 3)
