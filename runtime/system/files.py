"""Two questions about files and pipes that Windows answers in its own way."""

from __future__ import annotations

import select
import sys
from pathlib import Path

if sys.platform == "win32":
    from tightrope.runtime.system.windows import changed_ns, has_bytes_to_read
else:

    def changed_ns(path: Path) -> int:
        """Give the time of the last change to a file. Unlike its time of modification, that cannot be put back."""
        return path.stat().st_ctime_ns

    def has_bytes_to_read(pipe: int, seconds: float) -> bool:
        """Wait for up to `seconds`, and say whether reading the pipe would return at once."""
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        return bool(poll.poll(1000 * seconds))


__all__ = ["changed_ns", "has_bytes_to_read"]
