"""`tightrope check`."""

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options
from tightrope.cli.terminal import print_lines


@click.command()
@click.argument("source", metavar="PIPELINE")
@common_options
def command(source: str, setup: Setup) -> None:
    """Report every fault in a pipeline, without running it."""
    from tightrope.runtime.build_graph import check

    check(setup.load(source))
    print_lines([f"{source}: ok"])
