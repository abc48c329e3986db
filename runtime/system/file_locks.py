"""Locks on single bytes of one file, so that a process can hold thousands of locks with one descriptor.

The system releases them when the process ends, however it ends. They are POSIX locks: on Windows, which has none that
can be shared, every attempt succeeds and nothing is locked.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path


class ByteLocks:
    """The locks that this process holds on one file. Closing any descriptor of that file releases them all."""

    def __init__(self, path: Path) -> None:
        self._path = path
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
        if sys.platform != "win32":
            import fcntl

            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, byte)

    def try_exclusive(self, byte: int) -> bool:
        """Take an exclusive lock, or return False if another process holds the byte."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                return False
        return True

    def release(self, byte: int) -> None:
        if sys.platform != "win32":
            import fcntl

            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    def close(self) -> None:
        os.close(self._descriptor)
