"""Results for people to read, printed as they come. Long values are shortened; `--json` has them whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

import numpy as np

from tightrope.batch.items import Label, Result
from tightrope.reports.text import printable, shortened, table_lines
from tightrope.schemas.audio import Audio
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import Mask, type_of

_WIDEST_NAME = 60
_MOST_ROWS = 100
_MOST_FIELDS = 32
_MOST_ELEMENTS = 8
# These bound the memory that printing takes, however large a result is.
_LONGEST_VALUE = 20_000
_LONGEST_ROW = 2_000


class Table:
    """A sink that prints a row for each output. Its columns widen as wider names come."""

    def __init__(self, file: TextIO, longest_name: int) -> None:
        self._file = file
        self._name_width = min(longest_name, _WIDEST_NAME)
        self._output_width = 0
        self._grown: set[str] = set()  # The outputs of the item under way that were printed in pieces.
        self._growing: str | None = None  # The one whose row is not ended yet.

    def write(self, label: Label, result: Result) -> None:
        outputs = {"error": str(result)} if isinstance(result, TightropeError) else result
        self._end_growing_row()
        name = self._start_item(label, outputs)
        for output, value in outputs.items():
            if output in self._grown and isinstance(value, str):
                continue
            for row in _rows(value):
                self._print(name, output, row)
                name = output = ""
        self._grown.clear()
        self._file.flush()

    def write_piece(self, label: Label, output: str, piece: object) -> None:
        """Print text as it is made, whole. Any other output waits for its item's result."""
        if not isinstance(piece, str):
            return
        if output != self._growing:
            self._end_growing_row()
            self._file.write(self._line(self._start_item(label, [output]), output, ""))
            self._grown.add(output)
            self._growing = output
        self._file.write(printable(piece))
        self._file.flush()

    def _end_growing_row(self) -> None:
        if self._growing is not None:
            print(file=self._file)
            self._growing = None

    def _start_item(self, label: Label, outputs: Iterable[str]) -> str:
        """Widen the columns for these outputs, and give what belongs in the first column of the next row."""
        name = "" if self._grown else printable(str(label))
        self._name_width = max(self._name_width, len("input"), min(len(name), _WIDEST_NAME))
        is_first = not self._output_width
        self._output_width = max(self._output_width, len("output"), *map(len, outputs))
        if is_first:
            self._print("input", "output", "value")
        if len(name) <= self._name_width:
            return name
        self._print(name, "", "")
        return ""

    def _print(self, name: str, output: str, value: str) -> None:
        print(self._line(name, output, value).rstrip(), file=self._file)

    def _line(self, name: str, output: str, value: str) -> str:
        return printable(f"{name:<{self._name_width}}  {output:<{self._output_width}}  {value}")


def _rows(value: Any) -> Iterator[str]:
    """Give a list of records a row for each, with its fields in columns, and any other value one row."""
    if isinstance(value, list | tuple) and value and all(isinstance(element, Mapping) for element in value):
        yield from table_lines(_fields(record, _LONGEST_ROW) for record in value[:_MOST_ROWS])
        if len(value) > _MOST_ROWS:
            yield f"... and {len(value) - _MOST_ROWS:,} more"
    elif isinstance(value, Mapping):
        yield "  ".join(_fields(value, _LONGEST_VALUE))
    else:
        yield _short(value, _LONGEST_VALUE)


def _fields(record: Mapping[str, Any], room: int) -> list[str]:
    """Spell a record's fields in about `room` characters. Text comes first, as it is what a reader looks for."""
    names = sorted(islice(record, _MOST_FIELDS), key=lambda name: not isinstance(record[name], str))
    share = room // max(1, len(names))
    fields = [printable(("" if name == "label" else f"{name}=") + _short(record[name], share)) for name in names]
    return [*fields, "..."] if len(record) > _MOST_FIELDS else fields


def _short(value: Any, room: int) -> str:
    """Spell a value in about `room` characters."""
    if not room:
        return "..."
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e3 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(_fields(value, room))}}}"
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > _MOST_ELEMENTS else ""
        return f"[{_elements(value[:_MOST_ELEMENTS], room)}{more}]"
    if isinstance(value, np.ndarray):
        if value.size <= _MOST_ELEMENTS:
            return _short(value.tolist(), room)
        return f"{type_of(value)}: {_elements(value.flat[:_MOST_ELEMENTS], room)}, ..."
    if isinstance(value, Audio):
        return f"{value.seconds:.1f} s of sound, which --save FOLDER would keep"
    if isinstance(value, Mask):
        return repr(value)
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return str(type_of(value))
    return "null" if value is None else shortened(str(value), room)


def _elements(elements: Iterable[Any], room: int) -> str:
    listed = list(elements)
    return ", ".join(_short(element, room // len(listed)) for element in listed)
