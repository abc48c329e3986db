"""Finding the commands, and turning every way that one can end into an exit status."""

from __future__ import annotations

import importlib
import io
import logging
import os
import pkgutil
import signal
import sys
import threading
from types import FrameType
from typing import Any

import click

from tightrope.cli import commands
from tightrope.cli.completion import with_completion
from tightrope.cli.options import verbose_option
from tightrope.cli.terminal import log_to_stderr
from tightrope.schemas.errors import PipelineError, TightropeError

_REFUSED = 2
_PIPE_CLOSED = 141  # What a shell reports for a program that SIGPIPE ended.
_GRACE_SECONDS = 1.5

log = logging.getLogger("tightrope")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        # An unknown name loads them all, so that click can suggest the nearest.
        for name in [cmd_name] if cmd_name in names else names:
            command = importlib.import_module(f"{commands.__name__}.{name}").command
            self.add_command(with_completion(command), name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Python flushes standard output as it exits, and would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except (TightropeError, OSError) as error:
            log.debug("the error came from here", exc_info=True)
            for each in error.problems if isinstance(error, PipelineError) else [error]:
                log.error("%s", each)
            ctx.exit(_REFUSED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tightrope", message="tightrope %(version)s")
@verbose_option
def _tightrope() -> None:
    """Run a graph of models inside a memory budget.

    \b
    For example:
      tightrope run classify photos/ --memory 192MiB
    """


def main() -> None:
    stopped: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        """Unwind, so that work is cancelled and children end. A native call may not return, so do not wait long."""
        if not stopped:
            stopped.append(128 + number)
            deadline = threading.Timer(_GRACE_SECONDS, os._exit, stopped)
            deadline.daemon = True
            deadline.start()
            sys.exit(*stopped)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label need not fit the terminal's encoding.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # A damaged video gets our message, not FFmpeg's.
    log_to_stderr()
    try:
        _tightrope(prog_name="tightrope")
    finally:
        if stopped:  # An extension that is interrupted while importing raises an error of its own instead.
            sys.exit(*stopped)
