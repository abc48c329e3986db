"""`tightrope devices`."""

import click

from tightrope.cli.terminal import print_lines


@click.command()
def command() -> None:
    """List each engine's devices, by the names that --device takes."""
    from tightrope.diagnostics.devices import device_lines

    print_lines(device_lines())
