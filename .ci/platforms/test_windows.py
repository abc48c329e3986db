import subprocess
import time
from contextlib import suppress

import pytest

from support.command import lines_of
from support.data import ROOT
from support.graphs import layers, saved
from support.memory import MiB, high_water_mark

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def finished(command):
    """Its streams are pipes, since Python does not start under wine with files in their place."""
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_classify_from_an_empty_cache(command, tmp_path, monkeypatch):
    """Wine reads every library whole, some 50 MiB more in each process, so the children that prepare do not fit too."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")  # Wine says that it has made a link, and makes none.
    for name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        monkeypatch.setenv(name, "500")  # Sockets on Windows refuse the longest timeouts that Linux takes.
    photos = [ROOT / "samples/coffee.jpg"] * 3
    run, peak = [*command, "run", "classify", *photos, "--json", "--memory", "192MiB"], 0
    with subprocess.Popen(run, text=True, **PIPES) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, high_water_mark(process.pid))  # This is what wine gives as PeakWorkingSetSize.
            time.sleep(0.01)
        done = subprocess.CompletedProcess(run, process.returncode, *process.communicate())
    print(f"peak {peak // MiB} MiB\n{done.stderr}")
    assert [line["outputs"]["best"][0]["label"] for line in lines_of(done)] == ["espresso"] * 3
    assert "preparing has passed the budget" in done.stderr
    assert 128 * MiB < peak <= 192 * MiB


HOLDER = """
import sys, numpy, tightrope
spec = {"inputs": {"x": "tensor"}, "models": {"m": sys.argv[1]}, "nodes": {"y": {"op": "infer", "model": "m"}}}
with tightrope.Runtime() as runtime, tightrope.Pipeline(spec, runtime=runtime) as pipeline:
    first = pipeline.run(numpy.ones((1, 256), "float32"))["y"]
    print("running", flush=True)
    input()
    runtime.trim()
    assert (pipeline.run(numpy.ones((1, 256), "float32"))["y"] == first).all()
"""


def test_clearing_the_cache_spares_what_is_in_use(python, command, tmp_path):
    path = saved(layers(2, 256), tmp_path / "m.onnx")
    with subprocess.Popen([python, "-c", HOLDER, path], text=True, **PIPES) as holder:
        assert holder.stdout.readline().strip() == "running", holder.stderr.read()
        finished([*command, "cache", "clear"])
        assert list(tmp_path.glob("cache/*/segments/*/model.bin"))
        _, errors = holder.communicate("\n")
        assert holder.returncode == 0, errors
    finished([*command, "cache", "clear"])
    assert not list(tmp_path.glob("cache/*/*/*/seal.json"))


MAPPED_PAGES = """
import sys, pathlib
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, session_options
from tightrope.runtime.system.memory import resident_bytes
weights = pathlib.Path(sys.argv[1]).with_suffix(".bin")
session = cpu_session(sys.argv[1], session_options("none", 1, UNPACKED))
ranges, before = mapping.mapped_ranges(weights), resident_bytes()
mapping.read_ahead(ranges)
mapping.populate(ranges)
print(sum(end - start for start, end in ranges), resident_bytes() - before)
mapping.drop(ranges)
del session
assert not mapping.mapped_ranges(weights)
"""


def test_a_sessions_pages_are_found_and_touched(python, tmp_path):
    """Wine never drops them, so its runs close sessions instead, and would not reach this code."""
    path = saved(layers(4, 1024), tmp_path / "m.onnx", save_as_external_data=True, location="m.bin")
    mapped, touched = map(int, finished([python, "-c", MAPPED_PAGES, path]).stdout.split())
    assert (mapped, touched) == pytest.approx((16 * MiB, 16 * MiB), rel=0.15)


PEAKS = """
import time
from tightrope.runtime.system.peaks import peak_growth
for mebibytes in (64, 16):
    with peak_growth() as growth:
        block = b"x" * (mebibytes << 20)
        time.sleep(0.5)
        del block
    print(growth())
"""


def test_a_rise_is_seen_above_and_below_the_earlier_peak(python):
    rises = [int(line) for line in finished([python, "-c", PEAKS]).stdout.split()]
    assert rises == pytest.approx([64 * MiB, 16 * MiB], abs=3 * MiB)
