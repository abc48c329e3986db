"""Memory on macOS, measured as the footprint: the figure that Activity Monitor shows, and that the system acts on.

It leaves out clean pages of mapped files, and counts pages that have been compressed.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache

from tightrope.runtime.system import portable
from tightrope.runtime.system.portable import map_large_blocks, reset_peak, usable_bytes

__all__ = ["map_large_blocks", "reset_peak", "usable_bytes"]

_RUSAGE_INFO_V4 = 4
_FOOTPRINT, _PEAK_FOOTPRINT = 7, 28  # The places of ri_phys_footprint and ri_lifetime_max_phys_footprint.


class _Usage(ctypes.Structure):
    """This is rusage_info_v4, from sys/resource.h."""

    _fields_ = (("uuid", ctypes.c_uint8 * 16), ("figures", ctypes.c_uint64 * 35))


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")


def _figure(place: int, pid: int | None = None) -> int:
    usage = _Usage()  # It stays zero for a process that has ended.
    _system().proc_pid_rusage(pid or os.getpid(), _RUSAGE_INFO_V4, ctypes.byref(usage))
    return int(usage.figures[place])


def resident_bytes(pid: int | None = None) -> int:
    """Give the footprint of a child, or of this process."""
    return _figure(_FOOTPRINT, pid)


def status_bytes(name: str) -> int:
    """Give the greatest footprint so far for VmHWM, and otherwise the present one."""
    return _figure(_PEAK_FOOTPRINT if name == "VmHWM" else _FOOTPRINT)


def trim_heap(freed_bytes: int = 0) -> None:
    """Have every zone of the allocator return what it can."""
    _system().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))


def sysctl(name: str) -> int:
    """Give one of the kernel's 32-bit values, or 0 if it has none of that name."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    _system().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def usable_cores() -> int:
    """Give the number of performance cores. A lane on an efficiency core would hold the others' results up."""
    return sysctl("hw.perflevel0.logicalcpu") or portable.usable_cores()
