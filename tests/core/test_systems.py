"""What differs between systems, as far as it can be shown on this one. The scripts in .ci/platforms run the others."""

import ctypes
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from support.command import TIGHTROPE, lines_of, tightrope, written
from support.graphs import layers, one_model, plain, saved
from support.memory import MiB, watch
from tightrope.runtime.system import linux, macos
from tightrope.runtime.system.cpu import cpu_identity

X = np.ones((1, 512), np.float32)


@pytest.fixture
def run(tmp_path):
    np.save(tmp_path / "x.npy", X)
    pipeline = written(one_model(saved(layers(4, 512), tmp_path / "m.onnx")), tmp_path / "p.yaml")
    return ["run", pipeline, tmp_path / "x.npy", "--json"]


def is_right(done):
    return np.allclose(lines_of(done)[0]["outputs"]["y"], plain(layers(4, 512), {"x": X})["y"], atol=1e-5)


def test_the_lowest_limit_of_a_container_counts(tmp_path, monkeypatch):
    (tmp_path / "service/job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/service/job\n")
    (tmp_path / "service/job/memory.max").write_text(f"{300 * MiB}\n")
    (tmp_path / "service/job/memory.high").write_text("max\n")
    monkeypatch.setattr(linux, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(linux, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert linux.usable_bytes() == 300 * MiB
    (tmp_path / "service/memory.high").write_text(f"{200 * MiB}\n")
    assert linux.usable_bytes() == 200 * MiB


# Every process that finds this first sees only the sizes that gVisor has in /proc/self/status.
LIKE_GVISOR = """
import pathlib
read_bytes = pathlib.Path.read_bytes

def fewer_lines(path):
    content = read_bytes(path)
    if str(path) != "/proc/self/status":
        return content
    return b"".join(line for line in content.splitlines(True) if line.startswith((b"VmSize", b"VmRSS", b"VmData")))

pathlib.Path.read_bytes = fewer_lines
"""


@pytest.mark.slow
def test_a_first_run_where_the_kernel_gives_no_finer_figures(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_GVISOR)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TIGHTROPE_CACHE": str(tmp_path / "cache")}
    done = watch([TIGHTROPE, *run, "--memory", "192MiB"], env=environment)
    assert done.status == 0 and is_right(done), done.stderr
    assert done.peak_together <= 192 * MiB


@pytest.mark.slow
@pytest.mark.skipif("X86_V3" not in cpu_identity(), reason="it stands for another CPU by hiding AVX2 from numpy")
def test_a_cache_from_another_cpu_is_refused_with_that_cause_or_built_again(run, tmp_path):
    cache = tmp_path / "cache"
    assert is_right(tightrope(*run, cache=cache))
    older = os.environ | {"TIGHTROPE_CACHE": str(cache), "NPY_DISABLE_CPU_FEATURES": "X86_V3"}

    def forbid_writing():  # Permissions would not stop root.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    refused = subprocess.run([TIGHTROPE, *run], env=older, capture_output=True, text=True, preexec_fn=forbid_writing)
    assert refused.returncode == 2 and "another kind of CPU (only that one has" in refused.stderr, refused.stderr
    rebuilt = watch([TIGHTROPE, *run], env=older)
    assert is_right(rebuilt) and "preparing" in rebuilt.stderr


def test_macos_gets_its_own_module_and_a_caveat():
    script = "import sys, psutil; sys.platform = 'darwin'; from tightrope.runtime.system import memory; "
    script += "print(memory.resident_bytes.__module__, memory.BUDGET_CAVEAT)"
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.startswith("tightrope.runtime.system.macos the budget is not proven on macOS")


def test_the_footprint_is_read_from_its_place_in_rusage_info_v4(monkeypatch):
    class Library:
        def proc_pid_rusage(self, pid, flavour, usage):
            assert (pid, flavour) == (os.getpid(), 4)
            fields = ctypes.cast(usage, ctypes.POINTER(ctypes.c_uint64))
            # The offsets in bytes of ri_resident_size, ri_phys_footprint and ri_lifetime_max_phys_footprint.
            fields[64 // 8], fields[72 // 8], fields[240 // 8] = 1, 2, 3

    monkeypatch.setattr(macos, "_system", Library)
    assert (macos.resident_bytes(), macos.status_bytes("VmHWM")) == (2, 3)
