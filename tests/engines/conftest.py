import gc
import importlib
import json

import pytest

from support.vendors import FAKES


@pytest.fixture(autouse=True)
def passing_cache(tmp_path_factory, monkeypatch):
    """Shared by these tests, but not kept: what a changed driver measures must not come from an earlier run."""
    monkeypatch.setenv("TIGHTROPE_CACHE", str(tmp_path_factory.getbasetemp() / "engines-cache"))


@pytest.fixture
def fakes(monkeypatch):
    monkeypatch.syspath_prepend(FAKES)


@pytest.fixture
def npu(fakes):
    """Afterwards, the device must have refused nothing and hold nothing."""
    device = importlib.import_module("acl").device
    device.reset()
    yield device
    assert [each for each in device.refusals if not each.startswith("query_size")] == []
    assert device.leftovers() == []


class Board:
    """The fake BPU, which is in a worker."""

    def __init__(self, folder, monkeypatch):
        self._log, self._fault, self._monkeypatch = folder / "bpu.log", folder / "bpu.fault", monkeypatch
        monkeypatch.setenv("FAKE_BPU_LOG", str(self._log))
        monkeypatch.setenv("FAKE_BPU_FAULT", str(self._fault))

    def limit_to(self, nbytes):
        self._monkeypatch.setenv("FAKE_BPU_CAPACITY", str(nbytes))

    def refuse_next_task(self):
        self._fault.touch()

    def forget(self):
        self._log.write_text("")

    def events(self, kind):
        return [details for what, *details in map(json.loads, self._log.read_text().splitlines()) if what == kind]


@pytest.fixture
def board(fakes, tmp_path, monkeypatch):
    return Board(tmp_path, monkeypatch)


@pytest.fixture
def lite(fakes):
    seen = importlib.import_module("mindspore_lite").seen
    seen.builds, seen.groups, seen.reads = [], [], 0
    yield seen
    gc.collect()
    assert not seen.models and not seen.tensors
