"""The pages of a weights file that one session has mapped. They are meaningful only while that session lives."""

from __future__ import annotations

import sys
from collections.abc import Iterator

if sys.platform == "win32":
    from tightrope.runtime.system import windows_pages as _pages
else:
    from tightrope.runtime.system import linux_pages as _pages

Ranges = list[tuple[int, int]]

can_drop_pages = _pages.can_drop_pages
mapped_ranges = _pages.mapped_ranges
written_bytes = _pages.written_bytes


def without(ranges: Ranges, others: Ranges) -> Iterator[tuple[int, int]]:
    """Give the parts of `ranges` that are not in `others`. The kernel joins neighbouring sessions' mappings."""
    for start, end in ranges:
        for other_start, other_end in others:
            if other_start < end and start < other_end:
                if start < other_start:
                    yield start, other_start
                start = other_end
        if start < end:
            yield start, end


def populate(ranges: Ranges) -> None:
    """Make the pages resident."""
    for start, end in ranges:
        _pages.populate(start, end - start)


def drop(ranges: Ranges) -> None:
    """Give the pages back. They return from the file when they are next touched."""
    for start, end in ranges:
        _pages.drop(start, end - start)


def read_ahead(ranges: Ranges) -> None:
    """Start reading the pages into the page cache, without making them resident here."""
    for start, end in ranges:
        _pages.read_ahead(start, end - start)
