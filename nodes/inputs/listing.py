"""A job's inputs on disk: found in folders and list files, and their names kept in little memory."""

# Names stay strings: pathlib would tidy what was typed, and raises for text that is too long to be a path.
# ruff: noqa: PTH110, PTH112, PTH113, PTH116, PTH118, PTH208

from __future__ import annotations

import gzip
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tightrope.schemas.errors import InputError
from tightrope.schemas.units import MiB, format_size

# What a folder is searched for, besides videos. A file that is named directly may have any suffix.
SUFFIXES = {
    "image": (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".gif", ".bmp"),
        *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
    ),
    "tensor": (".npy", ".pb"),
    "text": (".txt", ".md"),
}
_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin", "lost+found"}
MOST_TEXT_BYTES = MiB
_LONGEST_LINE = 1 << 17

log = logging.getLogger("tightrope")


class Entry(NamedTuple):
    name: str
    error: str | None = None


class Listing:
    """Entries, compressed: sorted paths repeat each other, so each takes a few bytes."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._packed = io.BytesIO()
        with gzip.open(self._packed, "wt", encoding="ascii") as lines:
            lines.writelines(f"{json.dumps(entry)}\n" for entry in entries)

    def __iter__(self) -> Iterator[Entry]:
        with gzip.open(io.BytesIO(self._packed.getvalue()), "rt", encoding="ascii") as lines:
            yield from (Entry(*json.loads(line)) for line in lines)


def files_in(folder: str, wanted: Callable[[str], bool], avoided: Path | None) -> Iterator[Entry]:
    """Depth first, by name. Links are followed, and a folder that two paths lead to is read once."""
    seen: set[tuple[int, int]] = set()
    if avoided and avoided.is_dir() and not avoided.samefile(folder):
        seen.add((avoided.stat().st_dev, avoided.stat().st_ino))
    skipped, first_skipped = 0, ""
    pending = [iter([folder])]
    while pending:
        path = next(pending[-1], None)
        if path is None:
            pending.pop()
        elif os.path.isdir(path):
            try:
                status = os.stat(path)
                if (status.st_dev, status.st_ino) not in seen:
                    seen.add((status.st_dev, status.st_ino))
                    pending.append(_children(path, sorted(os.listdir(path))))
            except OSError as error:
                yield Entry(path, f"cannot read the folder {path}: {error.strerror}")
        elif wanted(path) and (os.path.isfile(path) or not os.path.exists(path)):  # A broken link fails; a pipe hangs.
            yield Entry(path)
        else:
            skipped, first_skipped = skipped + 1, first_skipped or path
    if skipped:
        more = f" and {skipped - 1:,} more" if skipped > 1 else ""
        log.info("skipped %r%s: not a kind of file that this pipeline reads", first_skipped, more)


def _children(folder: str, names: Iterable[str]) -> Iterator[str]:
    return (os.path.join(folder, name) for name in names if not name.startswith(".") and name.lower() not in _LITTER)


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


def text_in(path: str | os.PathLike[str]) -> str:
    """A file given for a text input."""
    try:
        if Path(path).stat().st_size > MOST_TEXT_BYTES:
            raise InputError(f"{path} is larger than {format_size(MOST_TEXT_BYTES)}, the limit for a text file")
        return Path(path).read_text(encoding="utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
