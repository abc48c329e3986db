"""Models' files are replaced, and the cache is cleared, under pipelines that are loading or running."""

import os
import subprocess
import sys
import threading
from importlib.util import find_spec

import numpy as np
import pytest

from support.command import tightrope, written
from support.graphs import layers, one_model, plain, saved, scale
from tightrope import Pipeline, PipelineError, Runtime, signature
from tightrope.runtime import cache

X = np.ones((1, 64), np.float32)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer_of(seed):
    return plain(layers(2, 64, seed), {"x": X})["y"]


def answers_as(pipeline, seed):
    return np.allclose(pipeline.run(X)["y"], answer_of(seed), atol=1e-5)


def install(seed, folder, how, *, sidecar=False):
    (staging := folder / f"staging{seed}").mkdir(exist_ok=True)
    saved(layers(2, 64, seed), staging / "m.onnx", save_as_external_data=sidecar, location="w.bin")
    for file in sorted(staging.iterdir()):
        if how == "rename":
            file.replace(folder / file.name)
        else:
            (folder / file.name).write_bytes(file.read_bytes())
            file.unlink()
    return folder / "m.onnx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "sidecar", "settings"),
    [("rename", False, {}), ("in place", True, {}), ("in place", True, {"python": sys.executable})],
)
def test_each_version_of_a_file_gives_its_own_answers(tmp_path, how, sidecar, settings):
    spec = one_model(install(1, tmp_path, how, sidecar=sidecar), **settings)
    with Runtime() as runtime:
        old = Pipeline(spec, runtime=runtime)
        install(2, tmp_path, how, sidecar=sidecar)
        old.plan()
        new = Pipeline(spec, runtime=runtime)
        runtime.trim()
        assert answers_as(old, 1) and answers_as(new, 2)
    install(1, tmp_path, how, sidecar=sidecar)
    with Pipeline(spec) as again:
        assert answers_as(again, 1)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["signatures", "snapshots", "segments"])
def test_a_file_that_changes_while_it_loads_poisons_nothing(tmp_path, own_cache, stage):
    spec, loaded = one_model(install(1, tmp_path, "in place"), variant="cut"), threading.Event()

    def replace_at_that_stage():
        while not list(own_cache.glob(f"*/{stage}")) and not loaded.wait(0.0005):
            pass
        install(2, tmp_path, "in place")

    writer = threading.Thread(target=replace_at_that_stage)
    writer.start()
    try:
        with Pipeline(spec) as pipeline:
            assert answers_as(pipeline, 1) or answers_as(pipeline, 2)
    finally:
        loaded.set()
        writer.join()
    for seed in (2, 1):
        install(seed, tmp_path, "in place")
        with Pipeline(spec) as pipeline:
            assert answers_as(pipeline, seed)


def test_reading_a_signature_copies_nothing(tmp_path, own_cache):
    assert list(signature(install(1, tmp_path, "rename")).inputs) == ["x"]
    assert not list(own_cache.rglob("m.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"variant": "cut"}, {"precision": "int8"}, {"engine": "openvino"}])
def test_clearing_the_cache_spares_what_is_in_use(tmp_path, own_cache, settings):
    if "engine" in settings and not find_spec("openvino"):
        pytest.skip("the openvino extra is not installed")
    with cache.building("bytes", "0" * 32, "unused") as draft:
        (draft / "model").write_bytes(b"unused")
    Runtime().close()
    with Runtime() as runtime:
        pipeline = Pipeline(one_model(install(1, tmp_path, "rename"), **settings), runtime=runtime)
        (tmp_path / "m.onnx").unlink()
        for _ in range(2):  # Before any session has opened, and then when they must open again.
            cleared = tightrope("cache", "clear")
            assert cleared.status == 0 and "that running pipelines use" in cleared.stdout
            np.testing.assert_allclose(pipeline.run(X)["y"], answer_of(1), atol=0.1)
            runtime.trim()
        pipeline.plan()
        assert "unused" not in tightrope("cache", "list").stdout
    assert "kept" not in tightrope("cache", "clear").stdout
    assert not list(own_cache.rglob("seal.json"))


@pytest.mark.slow
def test_a_first_load_survives_a_cache_that_is_cleared_all_the_time(tmp_path):
    script = "import time\nfrom tightrope.runtime import cache\nwhile True:\n    cache.clear()\n    time.sleep(0.1)"
    with subprocess.Popen([sys.executable, "-c", script]) as clearer:
        try:
            with Pipeline(one_model(install(1, tmp_path, "rename"), variant="cut")) as pipeline:
                assert answers_as(pipeline, 1)
            assert clearer.poll() is None
        finally:
            clearer.kill()


@pytest.mark.slow
def test_entries_of_another_version_are_never_used_and_can_be_cleared(tmp_path, own_cache):
    spec = one_model(install(1, tmp_path, "rename"))
    Pipeline(spec).close()
    (current,) = own_cache.glob("v*")
    older = current.rename(own_cache / "v1")
    (notes := older / "my" / "notes").mkdir(parents=True)
    with Pipeline(spec) as pipeline:
        assert answers_as(pipeline, 1)
    assert list(current.glob("segments/*/model.onnx"))
    assert "another version" in tightrope("cache", "list").stdout
    tightrope("cache", "clear")
    assert not list(own_cache.rglob("seal.json")) and notes.is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("given", [None, "~/cache"])
def test_a_user_with_no_home_is_told_to_name_a_cache(tmp_path, given):
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = lambda uid: {}[uid]\n")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": "1"}
    if given:
        environment["TIGHTROPE_CACHE"] = given
    pipeline = written(one_model(saved(scale(), tmp_path / "m.onnx")), tmp_path / "p.yaml")
    for arguments in (["prepare", pipeline], ["cache", "list"]):
        command = [sys.executable, "-c", "from tightrope.cli import main; main()", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 2 and "set TIGHTROPE_CACHE" in done.stderr and "Traceback" not in done.stderr


def test_a_path_in_the_home_of_no_one_is_a_missing_file():
    with pytest.raises(PipelineError, match="there is no file"):
        Pipeline(one_model("~no-such-user/m.onnx"))
