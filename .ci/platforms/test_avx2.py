"""The emulator's own memory, about 80 MiB, is in every figure. Tightrope measures it as part of the floor."""

from support.convolutions import Convolutions
from support.memory import MiB


def test_weights_that_do_not_fit_pass_through(emulated, tmp_path):
    model = Convolutions(tmp_path, count=6, channels=512)
    model.prepare(emulated)
    done = emulated(*model.run, "--memory", "200MiB")
    print(f"peak {done.peak // MiB} MiB")
    model.check(done)
    assert 150 * MiB < done.peak <= 200 * MiB
