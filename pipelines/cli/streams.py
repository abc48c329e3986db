"""The process's standard streams: only results reach standard output, and a lost message never stops the work."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import click

_STDIN, _STDOUT, _STDERR = range(3)
_NAMES_OF_STDOUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


@contextmanager
def protected_streams() -> Iterator[None]:
    """Move `sys.stdout` to a descriptor of its own, and point descriptor 1 at standard error.

    C libraries and child processes print to descriptor 1. It is never put back, since they may flush as late as exit.
    """
    _open_closed_descriptors()
    encoding = getattr(sys.stdout, "encoding", None)
    # A label need not fit the terminal's encoding.
    results = os.fdopen(os.dup(_STDOUT), "w", encoding=encoding, errors="backslashreplace")
    os.dup2(_STDERR, _STDOUT)
    messages = io.BufferedWriter(_LossyFile(_STDERR, "w", closefd=False))
    sys.stdout = results
    sys.stderr = io.TextIOWrapper(messages, encoding, errors="backslashreplace", line_buffering=True)
    try:
        yield
    finally:
        try:
            results.flush()
        except OSError:  # The command has reported it. Python would complain again as it closes the file.
            os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())


def reserve_stdout() -> TextIO:
    """Give the stream for the command's results, and send whatever else Python prints from now on to standard error."""
    results: TextIO = click.get_current_context().meta.setdefault(__name__, sys.stdout)
    sys.stdout = sys.stderr
    return results


class OutputFile(click.Path):
    """The path of a file to write. `/dev/stdout` still means the command's results, though their descriptor moved."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in _NAMES_OF_STDOUT:
            value = f"/dev/fd/{sys.stdout.fileno()}"
        return super().convert(value, param, ctx)


def _open_closed_descriptors() -> None:
    """Fill any standard descriptor that is closed, or else the results file would get its number, and its messages.

    Standard output is opened for reading, so that results with nowhere to go are an error.
    """
    for descriptor, mode in ((_STDIN, os.O_RDONLY), (_STDOUT, os.O_RDONLY), (_STDERR, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)  # The lowest free number is this one.


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write, as on a full disk or into a closed pipe."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)  # None means that a non-blocking pipe is full.
        except OSError:
            return len(data)
