"""Finding, touching and dropping the pages of a mapped file, on Linux."""

from __future__ import annotations

import mmap
import os
import sys
from pathlib import Path

from tightrope.runtime.system.linux import libc
from tightrope.schemas.units import KiB

_MADV_POPULATE_READ = 22  # Linux 5.14. Where it is refused, the pages come in as the run touches them.
_READ_AHEAD_BYTES = 128 * KiB  # One call reads no more than the device's read-ahead limit, which can be this low.


def can_drop_pages() -> bool:
    """Say whether this is Linux, with /proc. Other systems take MADV_DONTNEED only as advice."""
    return sys.platform == "linux" and Path("/proc/self/maps").exists()


def _ending(file: Path) -> bytes:
    # The folder is named by a digest, so this is as good as the whole path, which the kernel may spell differently.
    return os.fsencode(f"/{file.parent.name}/{file.name}\n")


def _range_in(line: bytes) -> tuple[int, int]:
    start, end = line.split(None, 1)[0].split(b"-")
    return int(start, 16), int(end, 16)


def mapped_ranges(file: Path) -> list[tuple[int, int]]:
    """Give the addresses at which this process has mapped the file."""
    ending = _ending(file)
    with Path("/proc/self/maps").open("rb") as lines:
        return [_range_in(line) for line in lines if line.endswith(ending)]


def written_bytes(file: Path) -> int:
    """Give how much of the mapping differs from the file. Dropping such pages would lose what was written."""
    total, ours, ending = 0, False, _ending(file)
    with Path("/proc/self/smaps").open("rb") as lines:
        for line in lines:
            if not line.split(None, 1)[0].endswith(b":"):
                ours = line.endswith(ending)
            elif ours and line.startswith(b"Anonymous:"):
                total += int(line.split()[1]) * KiB
    return total


def populate(start: int, nbytes: int) -> None:
    libc().madvise(start, nbytes, _MADV_POPULATE_READ)


def drop(start: int, nbytes: int) -> None:
    libc().madvise(start, nbytes, mmap.MADV_DONTNEED)


def read_ahead(start: int, nbytes: int) -> None:
    for done in range(0, nbytes, _READ_AHEAD_BYTES):
        libc().madvise(start + done, min(_READ_AHEAD_BYTES, nbytes - done), mmap.MADV_WILLNEED)
