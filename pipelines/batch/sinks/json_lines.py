"""One line of strict JSON for each item."""

from __future__ import annotations

from typing import TYPE_CHECKING, BinaryIO

from tightrope.json_text import json_pieces
from tightrope.schemas.errors import TightropeError

if TYPE_CHECKING:
    from tightrope.batch.job import Result
    from tightrope.batch.sources import Label


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, label: Label, result: Result) -> None:
        failed = isinstance(result, TightropeError)
        self._file.write(line_start(label, failed=failed))
        self._file.writelines(piece.encode() for piece in json_pieces(str(result) if failed else result))
        self._file.write(b"}\n")
        self._file.flush()


def line_start(label: Label, *, failed: bool) -> bytes:
    """All that comes before the outputs or the message. It is ASCII, so even an undecodable file name survives."""
    frame = {} if label.frame is None else {"frame": label.frame, "time": label.time}
    head = "".join(json_pieces({"input": label.input, **frame})).removesuffix("}")
    return f'{head}, "{"error" if failed else "outputs"}": '.encode()
