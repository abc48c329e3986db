"""Resident memory, the heap and container limits on Linux, where the budget is measured and promised."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tightrope.schemas.units import KiB, MiB

THREAD_HEAP_BYTES = 64 * MiB  # The size of one of glibc's per-thread heaps.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_LARGE_BLOCK_BYTES = 128 * KiB
_STATUS = Path("/proc/self/status")
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@cache
def libc() -> ctypes.CDLL:
    """Give the C library, with the signatures of the functions that take or give pointers."""
    library = ctypes.CDLL(None, use_errno=True)
    library.malloc.restype = ctypes.c_void_p
    library.malloc.argtypes = [ctypes.c_size_t]
    library.malloc_usable_size.restype = ctypes.c_size_t
    library.malloc_usable_size.argtypes = [ctypes.c_void_p]
    library.free.argtypes = [ctypes.c_void_p]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def resident_bytes(pid: int | None = None) -> int:
    """Give the resident memory of a child, or of this process."""
    # This is on the hot path, where pathlib takes too long.
    descriptor = os.open(f"/proc/{pid or 'self'}/statm", os.O_RDONLY)
    try:
        return int(os.read(descriptor, 256).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(descriptor)


def status_bytes(name: str) -> int:
    """Give one of the kernel's finer figures for this process, such as RssAnon or VmHWM.

    gVisor has none of them. All that is resident then counts as anonymous, and as the peak.
    """
    for line in _STATUS.read_bytes().splitlines():
        if line.startswith(name.encode()):
            return int(line.split()[1]) * KiB
    return 0 if name == "RssFile" else resident_bytes()


def reset_peak() -> bool:
    """Start VmHWM again from what is resident now, or return False if that cannot be done."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return b"VmHWM" in _STATUS.read_bytes()


def trim_heap(freed_bytes: int = THREAD_HEAP_BYTES) -> None:
    """Return freed heap to the system. `freed_bytes` is about how much the calling thread has freed."""
    if not hasattr(libc(), "malloc_trim"):
        return
    # malloc_trim skips the free top of a thread's heap, and the mallopt that would cure that slows the whole
    # process. Allocating that space makes it ours, and so safe to discard.
    blocks: list[int] = []
    for _ in range(min(THREAD_HEAP_BYTES, 2 * freed_bytes) // MiB):
        block = libc().malloc(MiB)
        if not block:
            break
        blocks.append(block)
        if libc().malloc_usable_size(block) > MiB + KiB:
            break  # It was rounded up to whole pages, so it is a mapping of its own, and the heap had no more room.
        # This is done at once, since malloc's own header brings in 2 MiB where numpy has asked for huge pages.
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
    if hasattr(libc(), "mallopt"):
        libc().mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        libc().mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)


def usable_bytes() -> int:
    """Give the most that this process may hold: the machine's memory, or less in a container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):  # Past memory.high, it is slowed to a crawl.
        limits += (int(limit) for (limit,) in _cgroup_values("memory", name) if limit != "max")
    return min(limits)


def usable_cores() -> int:
    """Give the number of cores that this process may run on, or fewer if a container's quota allows less time."""
    limits = [len(os.sched_getaffinity(0))]
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        for quota, period in _cgroup_values("cpu", *names):
            if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _cgroup_values(controller: str, *names: str) -> Iterator[list[str]]:
    """Give the words in the named files, for this process's control group and each above it, in cgroup v1 or v2."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            files = [_CGROUP_ROOT / controllers / level.relative_to("/") / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                yield [word for file in files for word in file.read_text().split()]
