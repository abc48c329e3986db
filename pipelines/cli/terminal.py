"""Printing: results on standard output, and messages and progress on standard error."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat

import click

from tightrope.cli.streams import reserve_stdout
from tightrope.reports.text import printable, printable_lines


def print_lines(lines: Iterable[str]) -> None:
    """Print a command's results, each line as soon as it is known, escaped so that a terminal only shows it."""
    results = reserve_stdout()
    for line in lines:
        click.echo(printable(line), results)


def log_to_stderr() -> None:
    logger = logging.getLogger("tightrope")
    logger.handlers = [_Messages()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def progress(total: int | None, *, hidden: bool = False) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal, and give the function that advances it.

    Click's own bar costs no memory, so a budget works with or without it.
    """
    hidden = hidden or not _is_terminal()
    with click.progressbar(repeat(0), total, show_pos=True, file=sys.stderr, hidden=hidden, width=24) as bar:
        try:
            yield bar.update
        finally:
            erase_progress()
            if not hidden:
                bar.hidden = True  # Leave no empty line behind.
                click.echo("\x1b[?25h", nl=False, err=True)  # The bar hides the cursor.


def erase_progress() -> None:
    """Clear the bar's line for other text. The next step draws it again."""
    if _is_terminal():
        click.echo("\r\x1b[K", nl=False, err=True)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if label and _is_terminal() and not os.environ.get("NO_COLOR"):
            label = click.style(label, fg="red" if record.levelno >= logging.ERROR else "yellow", bold=True)
        erase_progress()
        click.echo(label + printable_lines(self.format(record)), err=True)
