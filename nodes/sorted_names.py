"""The names in a folder, in order, in bounded memory however many there are."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from tightrope.schemas.units import MiB

_MOST_RESIDENT_BYTES = 2 * MiB


def sorted_names(folder: str) -> Iterator[str]:
    """Read the whole folder now, or raise OSError, and give its names in the order of `sorted`."""
    with os.scandir(folder) as entries:
        names = (entry.name for entry in entries)
        first_names, nbytes = [], 0
        for name in names:
            first_names.append(name)
            nbytes += sys.getsizeof(name)
            if nbytes > _MOST_RESIDENT_BYTES:
                break
        else:
            return iter(sorted(first_names))
        in_order = _sorted_on_disk(chain(first_names, names))
        return chain([next(in_order)], in_order)


def _sorted_on_disk(names: Iterable[str]) -> Iterator[str]:
    """Sort in a temporary database. UTF-8 that lets surrogates pass sorts as Python's strings do."""
    import sqlite3

    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("PRAGMA cache_size = -512")  # In KiB.
            database.execute("CREATE TABLE names (name BLOB)")
            rows = ((name.encode(errors="surrogatepass"),) for name in names)
            database.executemany("INSERT INTO names VALUES (?)", rows)
            for (name,) in database.execute("SELECT name FROM names ORDER BY name"):
                yield name.decode(errors="surrogatepass")
    except sqlite3.OperationalError as error:
        raise OSError(errno.EIO, f"its names cannot be sorted in the temporary folder: {error}") from error
