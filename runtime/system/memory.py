"""This process's real memory, and the limits that the machine or container sets on it."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tightrope.schemas.units import KiB, MiB

LINUX = sys.platform == "linux"
THREAD_HEAP_BYTES = 64 * MiB  # The size of one of glibc's per-thread heaps.
_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
_LARGE_BLOCK_BYTES = 128 * KiB


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.malloc.restype = ctypes.c_void_p
    library.malloc.argtypes = [ctypes.c_size_t]
    library.free.argtypes = [ctypes.c_void_p]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def resident_bytes() -> int:
    if LINUX:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    import psutil

    return psutil.Process().memory_info().rss


def status_bytes(name: str) -> int:
    """One of Linux's finer figures, such as RssAnon or VmHWM. Elsewhere, all that is resident."""
    if not LINUX:
        return resident_bytes()
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name.encode())) * KiB


def trim_heap(freed_bytes: int = THREAD_HEAP_BYTES) -> None:
    """Return freed heap to the system. `freed_bytes` is about how much the calling thread has freed."""
    if not LINUX or not hasattr(libc(), "malloc_trim"):
        return
    # malloc_trim skips the free top of a thread's heap, and the mallopt that would cure that slows the whole
    # process. Allocating that space makes it ours, and so safe to discard.
    blocks: list[int] = []
    while len(blocks) < min(THREAD_HEAP_BYTES, 2 * freed_bytes) // MiB and (block := libc().malloc(MiB)):
        blocks.append(block)
        # At once: where numpy has asked for huge pages, malloc's own header brings in 2 MiB.
        first_page = block + -block % mmap.PAGESIZE
        libc().madvise(first_page, MiB - mmap.PAGESIZE, mmap.MADV_DONTNEED)
    for block in reversed(blocks):
        libc().free(block)
    libc().malloc_trim(0)


@cache
def map_large_blocks() -> None:
    """Have the allocator take each large block straight from the system, and return it as soon as it is freed.

    Otherwise blocks of varying sizes leave holes in the heap that later ones do not fit. Fresh pages cost time, so
    this is only for a process that is near its budget. It lasts for the rest of the process.
    """
    if LINUX and hasattr(libc(), "mallopt"):
        libc().mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


def _cgroup_values(controller: str, *names: str) -> Iterator[list[str]]:
    """The named files' words, for this process's control group and each above it, in cgroup v1 or v2."""
    root, membership = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            files = [root / controllers / level.relative_to("/") / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                yield [word for file in files for word in file.read_text().split()]


def usable_bytes() -> int:
    """The most that this process may hold: the machine's memory, or less in a container."""
    if LINUX:
        machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    else:
        import psutil

        machine = psutil.virtual_memory().total
    limits = (*_cgroup_values("memory", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes"))
    return min([machine, *(int(limit) for (limit,) in limits if limit != "max")])


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (*_cgroup_values("cpu", "cpu.max"), *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])
