"""Laying out text for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

# What a terminal would act on or cannot encode: controls, line and direction changes, undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Put text on one line, with nothing in it that a terminal would take as a command."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Escape text as `printable` does, but keep its line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def table_lines(rows: Iterable[Sequence[str]], *, right_aligned: Sequence[int] = (), gap: int = 2) -> list[str]:
    """Lay out rows of cells in columns, each as wide as its widest cell. Rows may differ in length.

    `right_aligned` lists the columns, counted from 0, that are padded on the left.
    """
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]

    def padded(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right_aligned else cell.ljust(widths[column])

    return [(" " * gap).join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]


def shortened(text: str, most_characters: int) -> str:
    """Cut text that is longer than this, and mark the cut with three dots."""
    return text if len(text) <= most_characters else f"{text[:most_characters]}..."
