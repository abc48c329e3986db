import os
from functools import cache

import pytest

from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.preparing.devices import devices_of


@cache
def present():
    return {each.name for each in devices_of(OrtBackend)}


def required(name):
    if name not in present():
        if name == "webgpu" and os.environ.get("TIGHTROPE_TEST_ALL"):
            pytest.fail("there is no WebGPU device; source .ci/webgpu.sh")
        pytest.skip(f"there is no {name} here")
    return name


@pytest.fixture(params=["webgpu", "cuda:0"])
def device(request):
    return required(request.param)


@pytest.fixture
def webgpu():
    return required("webgpu")


@pytest.fixture
def cuda():
    return required("cuda:0")


@pytest.fixture
def absent():
    return lambda name: pytest.skip(f"{name} is here") if name in present() else name
