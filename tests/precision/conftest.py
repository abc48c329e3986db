import os
from importlib.util import find_spec

import pytest


@pytest.fixture
def openvino():
    """The module, imported as Tightrope does it, without telemetry."""
    if not find_spec("openvino") and not os.environ.get("TIGHTROPE_TEST_ALL"):
        pytest.skip("the openvino extra is not installed")
    from tightrope.runtime.backends.openvino.engine import ov

    return ov()
