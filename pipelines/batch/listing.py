"""The names of a job's inputs: read from list files, and kept in little memory."""

# Names stay strings: pathlib would tidy what was typed, and raises for text that is too long to be a path.

from __future__ import annotations

import gzip
import io
import json
import os
from collections.abc import Iterable, Iterator

from tightrope.nodes.listing import Entry
from tightrope.schemas.errors import InputError

_LONGEST_LINE = 1 << 17


class Listing:
    """Entries, compressed: sorted paths repeat each other, so each takes a few bytes."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._packed = io.BytesIO()
        with gzip.open(self._packed, "wt", encoding="ascii") as lines:
            lines.writelines(f"{json.dumps(entry)}\n" for entry in entries)

    def __iter__(self) -> Iterator[Entry]:
        with gzip.open(io.BytesIO(self._packed.getvalue()), "rt", encoding="ascii") as lines:
            yield from (Entry(*json.loads(line)) for line in lines)


def lines_of(list_file: str) -> Iterator[str]:
    """The lines that are not blank, as they arrive. `-` is standard input."""
    piped = list_file == "-"
    name = "standard input" if piped else list_file
    try:
        # Not sys.stdin: a thread that is still waiting on it would make the interpreter abort as it exits.
        with open(0 if piped else list_file, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped) as file:
            while line := file.readline(_LONGEST_LINE + 1):
                if "\0" in line:
                    raise InputError(f"{name} is not UTF-8 text (is it UTF-16?); save it as UTF-8, one input a line")
                if len(line := line.removesuffix("\n")) > _LONGEST_LINE:
                    raise InputError(f"{name} has a line that is longer than the limit of {_LONGEST_LINE:,} characters")
                if line.strip():
                    yield line
    except OSError as error:
        raise InputError(f"cannot read the list of inputs {name}: {error.strerror}") from error


def path_on(line: str) -> str:
    """Without the spaces and quotes that copying a path leaves, unless they are part of a file's name."""
    path = line.strip()
    if len(path) > 2 and path[0] == path[-1] and path[0] in "\"'":
        path = path[1:-1]
    return line if path != line and os.path.lexists(line) else path
