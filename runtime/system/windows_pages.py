"""Finding, touching and dropping the pages of a mapped file, on Windows."""

from __future__ import annotations

import ctypes
import mmap
import sys
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from tightrope.schemas.units import MiB

assert sys.platform == "win32"
from tightrope.runtime.system.windows import THIS_PROCESS, kernel32, resident_bytes  # noqa: E402

_MEM_MAPPED = 0x40000
_LONGEST_PATH = 32768
_TRIAL_BYTES = 2 * MiB


class _Region(ctypes.Structure):
    """This is MEMORY_BASIC_INFORMATION, on a 64-bit system."""

    _fields_ = (
        ("start", c_size_t),
        ("allocation", c_size_t * 2),
        ("nbytes", c_size_t),
        ("state", c_uint32),
        ("protection", c_uint32),
        ("kind", c_uint32),
    )


@cache
def can_drop_pages() -> bool:
    """Try it on a small mapping. Windows takes the pages out of the working set, but wine leaves them there."""
    with mmap.mmap(-1, _TRIAL_BYTES) as trial:
        start = ctypes.addressof(ctypes.c_char.from_buffer(trial))
        ctypes.memset(start, 1, _TRIAL_BYTES)
        before = resident_bytes()
        drop(start, _TRIAL_BYTES)
        return before - resident_bytes() > _TRIAL_BYTES // 2


def mapped_ranges(file: Path) -> list[tuple[int, int]]:
    """Give the addresses at which this process has mapped the file, going by its name and its folder's."""
    ending, name = f"\\{file.parent.name}\\{file.name}", ctypes.create_unicode_buffer(_LONGEST_PATH)
    ranges, region, address = [], _Region(), 0
    while kernel32.VirtualQuery(c_void_p(address), byref(region), c_size_t(ctypes.sizeof(region))):
        address = region.start + region.nbytes
        if region.kind != _MEM_MAPPED:
            continue
        has_name = kernel32.K32GetMappedFileNameW(THIS_PROCESS, c_void_p(region.start), name, _LONGEST_PATH)
        if has_name and name.value.endswith(ending):
            ranges.append((region.start, address))
    return ranges


def written_bytes(file: Path) -> int:
    """Give 0, since dropping a page here never loses what was written to it."""
    return 0


def populate(start: int, nbytes: int) -> None:
    """Read a byte of each page. Prefetching would bring them into memory, but not into the working set."""
    pages = np.ctypeslib.as_array(ctypes.cast(start, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
    pages[:: mmap.PAGESIZE].max()


def drop(start: int, nbytes: int) -> None:
    """Unlocking pages that are not locked reports a failure, and takes them out of the working set."""
    kernel32.VirtualUnlock(c_void_p(start), c_size_t(nbytes))


def read_ahead(start: int, nbytes: int) -> None:
    kernel32.PrefetchVirtualMemory(THIS_PROCESS, c_size_t(1), (c_size_t * 2)(start, nbytes), 0)
