"""`tightrope doctor`."""

import click

from tightrope.cli.options import verbose_option
from tightrope.cli.terminal import print_lines


@click.command()
@verbose_option
def command() -> None:
    """Show the engines, devices, limits and cache, and any packages that clash."""
    from tightrope.diagnostics.doctor import examine

    print_lines(examine())
