"""`tightrope devices`."""

import click

from tightrope.reports.text import printable


@click.command()
def command() -> None:
    """List each engine's devices, by the names that --device takes."""
    from tightrope.diagnostics.devices import device_lines

    for line in device_lines():
        click.echo(printable(line))
