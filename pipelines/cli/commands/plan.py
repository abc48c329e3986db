"""`tightrope plan`."""

import json

import click

from tightrope.cli.options import Setup, common_options
from tightrope.cli.terminal import printable_lines


@click.command()
@click.argument("source", metavar="PIPELINE")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@common_options
def command(source: str, as_json: bool, setup: Setup) -> None:
    """Show each step, what it loads and unloads, and the peak memory."""
    with setup.open(setup.load(source)) as pipeline:
        plan = pipeline.plan()
    click.echo(json.dumps(plan.to_dict()) if as_json else printable_lines(str(plan)))
