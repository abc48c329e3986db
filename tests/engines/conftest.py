import gc
import importlib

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


@pytest.fixture
def board(fakes):
    board = importlib.import_module("hbm_runtime").board
    board.capacity, board.loads, board.runs = 1 << 30, 0, []
    yield board
    assert not board.loaded


@pytest.fixture
def lite(fakes):
    seen = importlib.import_module("mindspore_lite").seen
    seen.builds, seen.groups, seen.reads = [], [], 0
    yield seen
    gc.collect()
    assert not seen.models and not seen.tensors
