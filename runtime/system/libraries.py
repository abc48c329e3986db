"""The resident pages of shared libraries, on Linux."""

from __future__ import annotations

import mmap
import re
from pathlib import Path

from tightrope.runtime.system.linux import libc
from tightrope.schemas.units import KiB

_STRIPE_BYTES = 128 * KiB
_LIBRARY = re.compile(rb"/\S*\.so[.\d]*$", re.MULTILINE)
# In smaps: a private mapping of a library that cannot be written, and how much of it was written before that.
_READ_ONLY_PART = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-[x-]p [^/\n]*/[^\n]*\.so[.\d]*\n.*?^Anonymous: +(\d+) kB", re.MULTILINE | re.DOTALL
)


def loaded_libraries() -> list[str]:
    """Give the paths of the libraries that this process has loaded, sorted."""
    paths = set(_LIBRARY.findall(Path("/proc/self/maps").read_bytes()))
    return sorted(path.decode(errors="backslashreplace") for path in paths)


def drop_library_pages() -> None:
    """Drop the libraries' unchanged pages. Those that are still in use come back, a few at a time, as they are touched.

    Where the page cache holds a file in large pieces, the kernel maps a whole piece for one touch, as long as that
    lies inside one mapping. A flag that differs from one stripe to the next splits the mapping, and so prevents that.
    """
    for first, last, written in _READ_ONLY_PART.findall(Path("/proc/self/smaps").read_bytes()):
        if int(written):
            continue
        start, end = int(first, 16), int(last, 16)
        for stripe in range(start + _STRIPE_BYTES, end, 2 * _STRIPE_BYTES):
            libc().madvise(stripe, min(_STRIPE_BYTES, end - stripe), mmap.MADV_DONTDUMP)
        libc().madvise(start, end - start, mmap.MADV_DONTNEED)
