"""Locks on single bytes of one file, so that a process can hold thousands of locks with one descriptor.

The system releases them when the process ends, however it ends.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    from tightrope.runtime.system.windows import lock_byte, unlock_byte
else:
    import fcntl

    def lock_byte(descriptor: int, byte: int, *, exclusive: bool) -> None:
        """Wait for a shared lock. An exclusive one raises BlockingIOError or PermissionError if it cannot be had."""
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH, 1, byte)

    def unlock_byte(descriptor: int, byte: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)


class ByteLocks:
    """The locks that this process holds on one file. Closing any descriptor of that file releases them all."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared: set[int] = set()
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            self._descriptor = os.open(path, os.O_RDONLY)  # That is enough for shared locks.

    def is_current(self) -> bool:
        """Say whether the path still names the file that was opened."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError:
            return False

    def share(self, byte: int) -> None:
        """Take a shared lock, waiting while another process holds the byte exclusively."""
        if sys.platform != "win32" or byte not in self._shared:  # Windows keeps a lock for every call.
            lock_byte(self._descriptor, byte, exclusive=False)
            self._shared.add(byte)

    def try_exclusive(self, byte: int) -> bool:
        """Take an exclusive lock, or return False if another process holds the byte."""
        try:
            lock_byte(self._descriptor, byte, exclusive=True)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, byte: int) -> None:
        self._shared.discard(byte)
        unlock_byte(self._descriptor, byte)

    def close(self) -> None:
        os.close(self._descriptor)
