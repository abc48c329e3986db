"""Keeps the floor from following the page cache.

How much of a library is resident depends on how its file came into the page cache, and can double from one run to the
next. A budget that one run names would then be refused by the next. So the least that the same libraries have ever
taken is remembered, and a process that has more drops their pages and counts that figure instead.
"""

from __future__ import annotations

from contextlib import suppress

from tightrope.runtime import cache
from tightrope.runtime.system.libraries import drop_library_pages, loaded_libraries
from tightrope.runtime.system.memory import LINUX, status_bytes
from tightrope.schemas.units import MiB

_SAME_WITHIN_BYTES = MiB


def file_backed_bytes() -> int:
    """Give the resident memory that is pages of files: libraries, and any weights that are mapped."""
    return status_bytes("RssFile") if LINUX else 0


def level_library_pages() -> int:
    """Bring the libraries' pages down to the least that they are known to need, and give that figure.

    It is for a process that is all ours, when it has started and before it maps any weights.
    """
    now = file_backed_bytes()
    if not LINUX:
        return now
    with suppress(OSError, ValueError, cache.CacheError):  # Without a cache to write to, nothing is remembered.
        # It is one small file and not an entry, since building an entry imports a library for locks.
        record = cache.folder_of("floors", cache.key_of(loaded_libraries()))
        least = int(record.read_text() or now) if record.is_file() else None
        if least is not None and now > least + _SAME_WITHIN_BYTES and least > now // 4:
            drop_library_pages()
            return least
        if least is None or now < least - _SAME_WITHIN_BYTES:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(str(now))
    return now
