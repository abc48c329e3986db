"""What can be known about memory on a system that has no module of its own, and what those modules share."""

from __future__ import annotations

import os

import psutil


def resident_bytes(pid: int | None = None) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.NoSuchProcess:
        return 0


def status_bytes(name: str) -> int:
    """Give all that is resident, whichever of Linux's finer figures is asked for."""
    return resident_bytes()


def reset_peak() -> bool:
    """Return False, since only Linux can start a process's peak again."""
    return False


def trim_heap(freed_bytes: int = 0) -> None:
    """Do nothing. Freed memory returns to the system when the allocator chooses."""


def map_large_blocks() -> None:
    """Do nothing. Only glibc's allocator can be told this."""


def usable_bytes() -> int:
    return int(psutil.virtual_memory().total)


def usable_cores() -> int:
    return os.cpu_count() or 1
