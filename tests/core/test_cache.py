import os
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support.command import TIGHTROPE, lines_of, tightrope, written
from support.graphs import layers, one_model, plain, saved

pytestmark = pytest.mark.slow


class Job:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.x = np.ones((1, 512), np.float32)
        np.save(folder / "x.npy", self.x)
        self.use(layers(4, 512))
        self.arguments = [
            "run",
            written(one_model("m.onnx", variant="cut"), folder / "p.yaml"),
            folder / "x.npy",
            "--json",
        ]

    def use(self, proto):
        self.wanted = plain(saved(proto, self.folder / "m.onnx"), {"x": self.x})["y"]

    def run(self, **options):
        return tightrope(*self.arguments, cache=self.cache, **options)

    def is_right(self, *, prepares=None):
        done = self.run()
        assert done.status == 0, done.stderr
        assert prepares in (None, "preparing" in done.stderr)
        return np.allclose(lines_of(done)[0]["outputs"]["y"], self.wanted, atol=1e-5)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_the_cache_goes_by_content(job):
    assert job.is_right(prepares=True)
    job.use(layers(4, 512))
    assert job.is_right(prepares=False)
    before = (job.folder / "m.onnx").stat()
    job.use(layers(4, 512, seed=1))
    os.utime(job.folder / "m.onnx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job.is_right(prepares=True)


def test_processes_that_start_together(job):
    with ThreadPoolExecutor(3) as together:
        assert all(together.map(lambda _: job.is_right(), range(3)))
    assert len(list(job.cache.rglob("model.bin"))) == 4


def test_kill_9_while_preparing_leaves_no_child_and_no_damage(job):
    victim = subprocess.Popen([TIGHTROPE, *job.arguments], env=os.environ | {"TIGHTROPE_CACHE": str(job.cache)})
    while not list(job.cache.glob("*/segments/*.draft")):
        assert victim.poll() is None
        time.sleep(0.001)
    children = psutil.Process(victim.pid).children()
    victim.kill()
    victim.wait()
    assert children
    for child in psutil.wait_procs(children, 30)[1]:
        assert child.status() == psutil.STATUS_ZOMBIE
    assert job.is_right(prepares=True)
    assert not list(job.cache.rglob("*.draft"))


def test_damage_is_repaired(job):
    assert job.is_right()
    weights = sorted(job.cache.rglob("model.bin"))
    os.truncate(weights[0], 1000)
    weights[1].write_bytes(bytes(weights[1].stat().st_size))
    weights[2].unlink()
    assert job.is_right(prepares=True)
    for record in job.cache.rglob("*.json"):
        record.write_text('{"files": 3')
    assert job.is_right(prepares=True)


def test_a_full_disk_is_named_and_leaves_nothing_behind(job):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    done = job.run(preexec_fn=limit_file_size)
    assert done.status == 2
    assert "cannot write to the cache" in done.stderr and "Traceback" not in done.stderr
    assert not list(job.cache.rglob("*.draft"))
    assert job.is_right(prepares=True)


def test_a_copied_cache_works_where_nothing_can_be_written(job):
    """As in a container image: every file has a new time. Permissions would not stop root, but this limit does."""
    assert job.is_right()
    job.cache = shutil.copytree(job.cache, job.folder / "copy", copy_function=shutil.copyfile)
    job.use(layers(4, 512))
    done = subprocess.run(
        [TIGHTROPE, *job.arguments],
        env=os.environ | {"TIGHTROPE_CACHE": str(job.cache)},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert np.allclose(lines_of(done)[0]["outputs"]["y"], job.wanted, atol=1e-5)
