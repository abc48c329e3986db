"""The emulator's own memory, about 80 MiB, is in every figure. Tightrope measures it as part of the floor."""

import subprocess

from support.command import tightrope
from support.convolutions import Convolutions
from support.memory import MiB

RASPBERRY_PI_5, WITH_SME = "cortex-a76", "max,pauth=off,sve128=on,sme128=on"


def test_90_mib_of_convolutions_keep_their_budget_with_sme(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", WITH_SME)
    model = Convolutions(tmp_path, count=10, channels=512)
    model.prepare(emulated)
    done = emulated(*model.run, "--memory", "212MiB")
    print(f"peak {done.peak // MiB} MiB")
    model.check(done)
    assert 150 * MiB < done.peak <= 212 * MiB


def test_a_cache_from_another_cpu_is_built_again_on_a_raspberry_pi(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", RASPBERRY_PI_5)
    model = Convolutions(tmp_path, count=2, channels=128)
    model.check(tightrope(*model.run))
    done = emulated(*model.run, "--memory", "320MiB")
    print(f"peak {done.peak_together // MiB} MiB with the children")
    model.check(done)
    assert "preparing" in done.stderr
    assert done.peak_together <= 320 * MiB


def test_cpus_that_pack_weights_differently_are_told_apart(python, monkeypatch):
    def features(cpu, page_bytes=4096):
        monkeypatch.setenv("QEMU_CPU", cpu)
        monkeypatch.setenv("QEMU_PAGESIZE", str(page_bytes))
        script = "from tightrope.runtime.system.cpu import cpu_identity; print(*cpu_identity(), sep=',')"
        return set(subprocess.check_output([python, "-c", script], text=True).strip().split(","))

    plain = features(RASPBERRY_PI_5)
    assert features(WITH_SME) - plain >= {"SME", "I8MM", "BF16"}
    assert features(RASPBERRY_PI_5, 16384) - plain == {"pages of 16384 bytes"}
