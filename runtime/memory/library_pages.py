"""What the pages of libraries add to the floor, in a process that is all ours.

Starting up touches twice as much of them as running does, and how much is then resident depends on how their files
came into the page cache. So their pages are dropped after starting, and the floor counts an allowance for those that
come back. It follows only from the libraries' sizes, so a budget that one run names is accepted by the next.
"""

from __future__ import annotations

import math

from tightrope.runtime.system.libraries import library_sizes
from tightrope.runtime.system.memory import LINUX, status_bytes
from tightrope.schemas.units import MiB


def file_backed_bytes() -> int:
    """Give the resident memory that is pages of files: libraries, and any weights that are mapped."""
    return status_bytes("RssFile") if LINUX else 0


def allowance_for_libraries() -> int:
    """Give what running is expected to keep: a quarter of a small package, and ever less of a large one."""
    return sum(int(min(size / 4, math.sqrt(size * MiB))) for size in library_sizes())
