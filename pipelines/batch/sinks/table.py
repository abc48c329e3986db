"""Results for people to read, printed as they come. Long values are shortened; `--json` has them whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from tightrope.reports.text import printable
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import type_of

if TYPE_CHECKING:
    from tightrope.batch.job import Result
    from tightrope.batch.sources import Label

_WIDEST_NAME = 60
_MOST_ROWS = 100
_MOST_ELEMENTS = 8


class Table:
    def __init__(self, file: TextIO, longest_name: int) -> None:
        self._file = file
        self._name_width = min(longest_name, _WIDEST_NAME)
        self._output_width = 0

    def write(self, label: Label, result: Result) -> None:
        name = printable(str(label))
        self._name_width = max(self._name_width, len("input"), min(len(name), _WIDEST_NAME))
        cells = {"error": [str(result)]} if isinstance(result, TightropeError) else _cells(result)
        is_first = not self._output_width
        self._output_width = max(self._output_width, len("output"), *map(len, cells))
        if is_first:
            self._print("input", "output", "value")
        if len(name) > self._name_width:
            self._print(name, "", "")
            name = ""
        for output, rows in cells.items():
            for row in rows:
                self._print(name, output, row)
                name = output = ""
        self._file.flush()

    def _print(self, name: str, output: str, value: str) -> None:
        line = f"{name:<{self._name_width}}  {output:<{self._output_width}}  {value}"
        print(printable(line).rstrip(), file=self._file)


def _cells(outputs: Mapping[str, Any]) -> dict[str, list[str]]:
    return {name: list(_rows(value)) for name, value in outputs.items()}


def _rows(value: Any) -> Iterator[str]:
    """A list of records gets a row for each, with its fields in columns."""
    if isinstance(value, list | tuple) and value and all(isinstance(each, Mapping) for each in value):
        yield from _aligned([_fields(each) for each in value[:_MOST_ROWS]])
        if len(value) > _MOST_ROWS:
            yield f"... and {len(value) - _MOST_ROWS:,} more"
    else:
        yield "  ".join(_fields(value)) if isinstance(value, Mapping) else _short(value)


def _fields(record: Mapping[str, Any]) -> list[str]:
    """Text comes first, as it is what a reader looks for."""
    names = sorted(record, key=lambda name: not isinstance(record[name], str))
    return [printable(_short(record[name]) if name == "label" else f"{name}={_short(record[name])}") for name in names]


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(max(map(len, rows)))]
    return ("  ".join(field.ljust(width) for field, width in zip(row, widths, strict=False)) for row in rows)


def _short(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e3 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(_fields(value))}}}"
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > _MOST_ELEMENTS else ""
        return f"[{', '.join(map(_short, value[:_MOST_ELEMENTS]))}{more}]"
    if isinstance(value, np.ndarray):
        if value.size <= _MOST_ELEMENTS:
            return _short(value.tolist())
        return f"{type_of(value)}: {', '.join(map(_short, value.flat[:_MOST_ELEMENTS]))}, ..."
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return str(type_of(value))
    return "null" if value is None else str(value)
