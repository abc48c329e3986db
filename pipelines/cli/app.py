"""Finding the commands, and turning every way that one can end into an exit status."""

from __future__ import annotations

import importlib
import logging
import os
import pkgutil
import sys
from typing import Any

import click

from tightrope.cli import commands
from tightrope.cli.completion import with_completion
from tightrope.cli.options import verbose_option
from tightrope.cli.signals import exit_within, on_stop_signals
from tightrope.cli.streams import protected_streams
from tightrope.cli.terminal import log_to_stderr
from tightrope.schemas.errors import PipelineError, TightropeError

_REFUSED = 2
_PIPE_CLOSED = 141  # What a shell reports for a program that SIGPIPE ended.
_GRACE_SECONDS = 1.5

log = logging.getLogger("tightrope")


class _Commands(click.Group):
    """The group of commands, each of which is imported only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        # An unknown name loads them all, so that click can suggest the nearest.
        wanted = [cmd_name] if cmd_name in names else names
        for name in wanted:
            command = importlib.import_module(f"{commands.__name__}.{name}").command
            self.add_command(with_completion(command), name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(_PIPE_CLOSED)
        except (TightropeError, OSError) as error:
            log.debug("the error came from here", exc_info=True)
            problems = error.problems if isinstance(error, PipelineError) else [error]
            for problem in problems:
                log.error("%s", problem)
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
    """Run the `tightrope` command. It takes over the process's signals and standard streams, and never returns."""
    stopped_status: int | None = None

    def stop(signal_number: int) -> None:
        """Unwind the main thread, so that work is cancelled and children end."""
        nonlocal stopped_status
        if stopped_status is None:
            stopped_status = 128 + signal_number
            exit_within(_GRACE_SECONDS, stopped_status)
            sys.exit(stopped_status)

    on_stop_signals(stop)
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # A damaged video gets our message, not FFmpeg's.
    log_to_stderr()
    try:
        with protected_streams():
            _tightrope(prog_name="tightrope")
    finally:
        # An extension that is interrupted while importing raises an error of its own instead.
        if stopped_status is not None:
            sys.exit(stopped_status)
