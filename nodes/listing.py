"""Finding input files in folders."""

# Names stay strings: pathlib would tidy what was typed, and raises for text that is too long to be a path.
# ruff: noqa: PTH110, PTH112, PTH113, PTH116, PTH118

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tightrope.nodes.sorted_names import sorted_names

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin", "lost+found"}

log = logging.getLogger("tightrope")


class ListedName(NamedTuple):
    """An input's path or text, with the reason if it is already known that it cannot be read."""

    name: str
    error: str | None = None


def files_in(folder: str, wanted: Callable[[str], bool], *avoided: Path | None) -> Iterator[ListedName]:
    """Find the wanted files depth first, by name. Links are followed, and each folder is read only once."""
    seen: set[tuple[int, int]] = set()
    for other in avoided:
        if other and other.is_dir() and not other.samefile(folder):
            seen.add((other.stat().st_dev, other.stat().st_ino))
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
                    pending.append(_children(path, sorted_names(path)))
            except OSError as error:
                yield ListedName(path, f"cannot read the folder {path}: {error.strerror}")
        elif wanted(path) and (os.path.isfile(path) or not os.path.exists(path)):  # A broken link fails; a pipe hangs.
            yield ListedName(path)
        else:
            skipped, first_skipped = skipped + 1, first_skipped or path
    if skipped:
        more = f" and {skipped - 1:,} more" if skipped > 1 else ""
        log.info("skipped %r%s: not a kind of file that this pipeline reads", first_skipped, more)


def _children(folder: str, names: Iterable[str]) -> Iterator[str]:
    return (os.path.join(folder, name) for name in names if not name.startswith(".") and name.lower() not in _LITTER)
