"""Finding each input's lines in a file of results, without parsing the results."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_CHUNK = 1 << 16
_LINE_START = re.compile(
    rb'\{"input": (?P<name>"(?:[^"\\]++|\\.)*+")(?:, "frame": (?P<frame>\d+), "time": [^,]*)?, "(?P<key>outputs|error)"'
)


class LineGroup(NamedTuple):
    """The lines of one input: a single line, or those of a video's frames."""

    name: str  # As JSON. It is empty for a line that cannot be understood.
    start: int
    end: int
    is_plain_result: bool  # It is one line, and neither an error nor a frame.


def groups_in(file: BinaryIO) -> Iterator[LineGroup]:
    """Give the file's groups in order. A last line with no end was torn, and is cut off."""
    group, last_frame = None, None
    for head, start, end in _lines(file):
        found = _LINE_START.match(head)
        name = found["name"].decode(errors="replace") if found else ""
        frame = int(found["frame"]) if found and found["frame"] else None
        if group and group.name == name and frame is not None and last_frame is not None and frame > last_frame:
            group = group._replace(end=end)
        else:
            if group:
                yield group
            group = LineGroup(name, start, end, found is not None and frame is None and found["key"] == b"outputs")
        last_frame = frame
    if group:
        yield group


def chunks_of(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for position in range(start, end, _CHUNK):
        yield file.read(min(_CHUNK, end - position))


def size_of_file(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _lines(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Give the first bytes of each whole line, and where it starts and ends."""
    start = file.seek(0)
    while head := file.readline(_CHUNK):
        piece, end = head, start + len(head)
        while piece and not piece.endswith(b"\n"):
            piece = file.readline(_CHUNK)
            end += len(piece)
        if not piece:
            file.truncate(start)
            return
        yield head, start, end
        start = end
