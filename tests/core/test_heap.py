import subprocess
import sys

import pytest

from support.memory import MiB


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_giving_the_heap_back_does_not_raise_the_peak():
    # The second array comes from the thread's heap, which numpy thereby marks for huge pages.
    script = """
import pathlib, threading, numpy as np
from tightrope.runtime.system.memory import trim_heap, resident_bytes, status_bytes
def lane():
    for _ in range(2):
        np.ones(30 << 20, np.uint8)
    trim_heap()
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    trim_heap()
    print(status_bytes("VmHWM") - before)
threading.Thread(target=lane).start()
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 8 * MiB
