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
        self._file.write(line_start(label, failed=failed))
        self._file.writelines(piece.encode() for piece in json_pieces(str(result) if failed else result))
        self._file.write(b"}\n")
        self._file.flush()


def line_start(label: Label, *, failed: bool) -> bytes:
    """Give all of a line that comes before its outputs or its message.

    It is ASCII, so even a file name that is not UTF-8 survives.
    """
    frame = {} if label.frame is None else {"frame": label.frame, "time": label.time}
    head = "".join(json_pieces({"input": label.input, **frame})).removesuffix("}")
    return f'{head}, "{"error" if failed else "outputs"}": '.encode()
