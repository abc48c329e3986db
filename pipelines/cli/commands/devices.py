"""`tightrope devices`."""

import click

from tightrope.cli.terminal import printable


@click.command()
def command() -> None:
    """List each engine's devices, by the names that --device takes."""
    from tightrope.reports.devices import device_lines

    for line in device_lines():
        click.echo(printable(line))
