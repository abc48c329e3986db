"""Results for people to read, printed as they come. Long values are shortened; `--json` has them whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

import numpy as np

from tightrope.batch.items import Label, Result
from tightrope.reports.text import printable, shortened, table_lines
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import type_of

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

    def write(self, label: Label, result: Result) -> None:
        name = printable(str(label))
        self._name_width = max(self._name_width, len("input"), min(len(name), _WIDEST_NAME))
        outputs = {"error": str(result)} if isinstance(result, TightropeError) else result
        is_first = not self._output_width
        self._output_width = max(self._output_width, len("output"), *map(len, outputs))
        if is_first:
            self._print("input", "output", "value")
        if len(name) > self._name_width:
            self._print(name, "", "")
            name = ""
        for output, value in outputs.items():
            for row in _rows(value):
                self._print(name, output, row)
                name = output = ""
        self._file.flush()

    def _print(self, name: str, output: str, value: str) -> None:
        line = f"{name:<{self._name_width}}  {output:<{self._output_width}}  {value}"
        print(printable(line).rstrip(), file=self._file)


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
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return str(type_of(value))
    return "null" if value is None else shortened(str(value), room)


def _elements(elements: Iterable[Any], room: int) -> str:
    listed = list(elements)
    return ", ".join(_short(element, room // len(listed)) for element in listed)
