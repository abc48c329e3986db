"""One line of strict JSON for each item."""

from __future__ import annotations

from typing import BinaryIO

from tightrope.batch.items import Label, Result
from tightrope.json_text import json_pieces
from tightrope.schemas.errors import TightropeError


class JsonLines:
    """A sink that writes each result as a line of JSON, and flushes it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, label: Label, result: Result) -> None:
        failed = isinstance(result, TightropeError)
        self._write_line(line_start(label, failed=failed), str(result) if failed else result)

    def write_piece(self, label: Label, output: str, piece: object) -> None:
        """Write a line for a new piece of an output that is still growing."""
        self._write_line(_start(label, "partial"), {output: piece})

    def _write_line(self, start: bytes, value: object) -> None:
        self._file.write(start)
        self._file.writelines(piece.encode() for piece in json_pieces(value))
        self._file.write(b"}\n")
        self._file.flush()


def line_start(label: Label, *, failed: bool) -> bytes:
    """Give all of a line that comes before its outputs or its message.

    It is ASCII, so even a file name that is not UTF-8 survives.
    """
    return _start(label, "error" if failed else "outputs")


def _start(label: Label, last_key: str) -> bytes:
    fields: dict[str, object] = {"input": label.input}
    if label.frame is not None:
        fields |= {"frame": label.frame, "time": label.time}
    if label.clock is not None:
        fields["clock"] = label.clock
    head = "".join(json_pieces(fields)).removesuffix("}")
    return f'{head}, "{last_key}": '.encode()
