"""The names of a job's inputs: read from list files, and kept in little memory."""

from __future__ import annotations

import gzip
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

from tightrope.nodes.listing import ListedName
from tightrope.schemas.errors import InputError
from tightrope.schemas.units import MiB

_LONGEST_LINE = 1 << 17
_MOST_RESIDENT_BYTES = 1 * MiB


class Listing:
    """Entries that can be read several times, one reading after another.

    They are compressed, since sorted paths repeat each other. A long listing moves to a temporary file.
    """

    def __init__(self, entries: Iterable[ListedName]) -> None:
        self._packed = SpooledTemporaryFile(_MOST_RESIDENT_BYTES)  # noqa: SIM115 (it closes with the listing)
        weakref.finalize(self, self._packed.close)
        with gzip.open(self._packed, "wt", compresslevel=4, encoding="ascii") as lines:
            lines.writelines(f"{json.dumps(entry)}\n" for entry in entries)

    def __iter__(self) -> Iterator[ListedName]:
        self._packed.seek(0)
        with gzip.open(self._packed, "rt", encoding="ascii") as lines:
            yield from (ListedName(*json.loads(line)) for line in lines)


def lines_of(list_file: str) -> Iterator[str]:
    """Give the lines of a list that are not blank, as they arrive. `-` is standard input."""
    piped = list_file == "-"
    name = "standard input" if piped else list_file
    try:
        # Not sys.stdin: a thread that is still waiting on it would make the interpreter abort as it exits.
        with open(0 if piped else list_file, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped) as file:
            while line := file.readline(_LONGEST_LINE + 1):
                if "\0" in line:
                    raise InputError(f"{name} is not UTF-8 text (is it UTF-16?); save it as UTF-8, one input a line")
                line = line.removesuffix("\n")
                if len(line) > _LONGEST_LINE:
                    raise InputError(f"{name} has a line that is longer than the limit of {_LONGEST_LINE:,} characters")
                if line.strip():
                    yield line
    except OSError as error:
        raise InputError(f"cannot read the list of inputs {name}: {error.strerror}") from error


def path_on(line: str) -> str:
    """Give a line's path without the spaces and quotes that copying leaves, unless they are part of a file's name."""
    path = line.strip()
    if len(path) > 2 and path[0] == path[-1] and path[0] in "\"'":
        path = path[1:-1]
    return line if path != line and os.path.lexists(line) else path
