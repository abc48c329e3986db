"""Memory, pipes and files on Windows. Resident memory is the working set."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import time
from ctypes import byref, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

assert sys.platform == "win32"
import msvcrt  # noqa: E402

# It is our own copy, so that the signatures set here are not those of the host program's calls.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
kernel32.OpenProcess.restype = kernel32.CreateFileW.restype = c_void_p
THIS_PROCESS = c_void_p(-1)

_QUERY_AND_READ_PROCESS = 0x0410
_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO = 0x80, 7, 3, 0x02000000
_INVALID_HANDLE = c_void_p(-1).value
_FILE_BASIC_INFO, _CHANGE_TIME = 0, 3
_TICKS_FROM_1601_TO_1970, _TICK_NS = 116_444_736_000_000_000, 100
_EXCLUSIVE_WITHOUT_WAITING = 3
_ERROR_LOCK_VIOLATION = 33


class _Counters(ctypes.Structure):
    """This is PROCESS_MEMORY_COUNTERS_EX2. Before Windows 10 22H2, the last two fields are not filled."""

    _fields_ = (
        ("size", c_uint32),
        ("page_faults", c_uint32),
        ("peak_working_set", c_size_t),
        ("working_set", c_size_t),
        ("pool_quotas", c_size_t * 4),
        ("committed", c_size_t),
        ("peak_committed", c_size_t),
        ("private_committed", c_size_t),
        ("private_working_set", c_size_t),
        ("shared_committed", ctypes.c_uint64),
    )


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", ctypes.c_uint64), ("event", c_void_p))


def _counters(process: c_void_p) -> _Counters:
    counters = _Counters()  # They stay zero for a process that has ended.
    for size in (ctypes.sizeof(counters), _Counters.private_working_set.offset):
        if kernel32.K32GetProcessMemoryInfo(process, byref(counters), size):
            break
    return counters


def resident_bytes(pid: int | None = None) -> int:
    """Give the working set of a child, or of this process."""
    if pid is None:
        return int(_counters(THIS_PROCESS).working_set)
    process = c_void_p(kernel32.OpenProcess(_QUERY_AND_READ_PROCESS, False, pid))
    try:
        return int(_counters(process).working_set)
    finally:
        kernel32.CloseHandle(process)


def status_bytes(name: str) -> int:
    """Give the peak working set for VmHWM, and otherwise the private part of the present one."""
    counters = _counters(THIS_PROCESS)
    if name == "VmHWM":
        return int(counters.peak_working_set)
    return int(counters.private_working_set or counters.committed)


def reset_peak() -> bool:
    """Return False, since Windows keeps a process's peak for its whole life."""
    return False


def usable_bytes() -> int:
    """Give the machine's memory."""
    status = (ctypes.c_uint64 * 8)(64)  # This is MEMORYSTATUSEX, which begins with its own size.
    kernel32.GlobalMemoryStatusEx(status)
    return int(status[1])


def usable_cores() -> int:
    return os.cpu_count() or 1


def map_large_blocks() -> None:
    """Do nothing, since Windows takes each large block straight from the system anyway."""


def trim_heap(freed_bytes: int = 0) -> None:
    """Return freed heap to the system. Large blocks have gone back already."""
    ctypes.cdll.ucrtbase._heapmin()


def has_bytes_to_read(pipe: int, seconds: float) -> bool:
    """Say whether reading the pipe would return at once. If not, wait for `seconds`."""
    waiting = c_uint32()
    is_open = kernel32.PeekNamedPipe(c_void_p(msvcrt.get_osfhandle(pipe)), None, 0, None, byref(waiting), None)
    if waiting.value or not is_open:
        return True
    time.sleep(seconds)
    return False


def changed_ns(path: Path) -> int:
    """Give the time of the last change to a file. Python's `st_ctime` is the time of its creation here."""
    handle = kernel32.CreateFileW(str(path), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None)
    times = (c_int64 * 5)()
    if handle != _INVALID_HANDLE:
        kernel32.GetFileInformationByHandleEx(c_void_p(handle), _FILE_BASIC_INFO, times, ctypes.sizeof(times))
        kernel32.CloseHandle(c_void_p(handle))
    if not times[_CHANGE_TIME]:  # FAT does not keep it.
        return path.stat().st_mtime_ns
    return int(times[_CHANGE_TIME] - _TICKS_FROM_1601_TO_1970) * _TICK_NS


def lock_byte(descriptor: int, byte: int, *, exclusive: bool) -> None:
    """Wait for a shared lock. An exclusive one raises BlockingIOError if it cannot be had."""
    handle, flags = c_void_p(msvcrt.get_osfhandle(descriptor)), _EXCLUSIVE_WITHOUT_WAITING if exclusive else 0
    if not kernel32.LockFileEx(handle, flags, 0, 1, 0, byref(_Overlapped(offset=byte))):
        if ctypes.get_last_error() == _ERROR_LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "another process holds the lock")
        raise ctypes.WinError(ctypes.get_last_error())


def unlock_byte(descriptor: int, byte: int) -> None:
    kernel32.UnlockFileEx(c_void_p(msvcrt.get_osfhandle(descriptor)), 0, 1, 0, byref(_Overlapped(offset=byte)))
