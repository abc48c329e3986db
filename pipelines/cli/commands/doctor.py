"""`tightrope doctor`."""

import click

from tightrope.cli.options import verbose_option
from tightrope.reports.text import printable


@click.command()
@verbose_option
def command() -> None:
    """Show the engines, devices, limits and cache, and any packages that clash."""
    from tightrope.diagnostics.doctor import examine

    for line in examine():
        click.echo(printable(line))
