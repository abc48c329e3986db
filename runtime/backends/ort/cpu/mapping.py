"""The pages of a weights file that one session has mapped. They are meaningful only while that session lives."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from tightrope.runtime.system.memory import LINUX, libc
from tightrope.schemas.units import KiB

Ranges = list[tuple[int, int]]

_MADV_POPULATE_READ = 22  # Linux 5.14. Where it is refused, the pages come in as the run touches them.


def can_drop_pages() -> bool:
    """Say whether this system lets us find a session's mappings and drop their pages."""
    return LINUX and Path("/proc/self/maps").exists()


def _ending(weights: Path) -> bytes:
    # The folder is named by a digest, so this is as good as the whole path, which the kernel may spell differently.
    return os.fsencode(f"/{weights.parent.name}/{weights.name}\n")


def _range_in(line: bytes) -> tuple[int, int]:
    start, end = line.split(None, 1)[0].split(b"-")
    return int(start, 16), int(end, 16)


def mapped_ranges(weights: Path) -> Ranges:
    """Give the addresses at which this process has mapped the file."""
    ending = _ending(weights)
    with Path("/proc/self/maps").open("rb") as lines:
        return [_range_in(line) for line in lines if line.endswith(ending)]


def without(ranges: Ranges, others: Ranges) -> Iterator[tuple[int, int]]:
    """Give the parts of `ranges` that are not in `others`. The kernel joins neighbouring sessions' mappings."""
    for start, end in ranges:
        for other_start, other_end in others:
            if other_start < end and start < other_end:
                if start < other_start:
                    yield start, other_start
                start = other_end
        if start < end:
            yield start, end


def written_bytes(weights: Path) -> int:
    """Give how much of the mapping differs from the file. Dropping such pages would lose what was written."""
    total, ours, ending = 0, False, _ending(weights)
    with Path("/proc/self/smaps").open("rb") as lines:
        for line in lines:
            if not line.split(None, 1)[0].endswith(b":"):
                ours = line.endswith(ending)
            elif ours and line.startswith(b"Anonymous:"):
                total += int(line.split()[1]) * KiB
    return total


def populate(ranges: Ranges) -> None:
    """Make the pages resident."""
    for start, end in ranges:
        libc().madvise(start, end - start, _MADV_POPULATE_READ)


def drop(ranges: Ranges) -> None:
    """Give the pages back. They return from the file when they are next touched."""
    for start, end in ranges:
        libc().madvise(start, end - start, mmap.MADV_DONTNEED)


def read_ahead(ranges: Ranges) -> None:
    """Start reading the pages into the page cache, without making them resident here."""
    # One call reads no more than the device's read-ahead limit, which can be as low as this.
    step = 128 * KiB
    for start, end in ranges:
        for address in range(start, end, step):
            libc().madvise(address, min(step, end - address), mmap.MADV_WILLNEED)
