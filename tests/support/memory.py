"""Real resident memory, measured from outside the process."""

import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MiB = 1 << 20


@dataclass
class Watched:
    status: int
    stdout: str
    stderr: str
    peak: int  # The command's own process: the kernel's high-water mark, read until it ends.
    peak_together: int  # With its children: the greatest sum seen, or `peak` if that is more.
    seconds: float


def high_water_mark(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def family_of(pid):
    children = [
        int(each) for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()
    ]
    return [pid, *(each for child in children for each in family_of(child))]


def watch(command, interval=0.004, **options):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, peak, together = time.perf_counter(), 0, 0
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, **options)
        while process.poll() is None:
            with suppress(OSError, psutil.Error):
                peak = max(peak, high_water_mark(process.pid))
                parent, *children = map(psutil.Process, family_of(process.pid))
                # Until it execs, a child shares its parent's pages and would count them twice.
                own = [each for each in children if each.cmdline() != psutil.Process(each.ppid()).cmdline()]
                resident = parent.memory_info().rss
                peak = max(peak, resident)  # It may have grown since its mark was read, and end before the next time.
                together = max(together, resident + sum(each.memory_info().rss for each in own))
            time.sleep(interval)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        return Watched(process.returncode, out.read(), err.read(), peak, max(peak, together), seconds)
