"""The resident pages of shared libraries, on Linux."""

from __future__ import annotations

import mmap
import re
from collections import Counter
from pathlib import Path

from tightrope.runtime.system.memory import LINUX, libc
from tightrope.schemas.units import KiB

_STRIPE_BYTES = 128 * KiB
_READ_ONLY_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) r-[x-]p [^/\n]*(/[^\n]*/)[^/\n]*\.so[.\d]*$", re.MULTILINE)
# In smaps: a private mapping of a library that cannot be written, and how much of it was written before that.
_READ_ONLY_PART = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-[x-]p [^/\n]*/[^\n]*\.so[.\d]*\n.*?^Anonymous: +(\d+) kB", re.MULTILINE | re.DOTALL
)


def library_sizes() -> list[int]:
    """Give the size of the loaded libraries' code and constants, by folder. The list is empty on other systems."""
    sizes: Counter[bytes] = Counter()
    if LINUX:
        for first, last, folder in _READ_ONLY_MAPPING.findall(Path("/proc/self/maps").read_bytes()):
            sizes[folder] += int(last, 16) - int(first, 16)
    return list(sizes.values())


def drop_library_pages() -> None:
    """Drop the libraries' unchanged pages. Those that are still in use come back, a few at a time, as they are touched.

    Where the page cache holds a file in large pieces, the kernel maps a whole piece for one touch, as long as that
    lies inside one mapping. A flag that differs from one stripe to the next splits the mapping, and so prevents that.
    """
    if not LINUX:
        return
    for first, last, written in _READ_ONLY_PART.findall(Path("/proc/self/smaps").read_bytes()):
        if int(written):
            continue
        start, end = int(first, 16), int(last, 16)
        for stripe in range(start + _STRIPE_BYTES, end, 2 * _STRIPE_BYTES):
            libc().madvise(stripe, min(_STRIPE_BYTES, end - stripe), mmap.MADV_DONTDUMP)
        libc().madvise(start, end - start, mmap.MADV_DONTNEED)
