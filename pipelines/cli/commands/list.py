"""`tightrope list`."""

import click

from tightrope.cli.streams import reserve_stdout
from tightrope.cli.terminal import print_lines
from tightrope.reports.text import table_lines


@click.command()
def command() -> None:
    """Show the built-in pipelines and the ops."""
    from tightrope.authoring.catalogue import all_ops, built_in_pipelines, summary

    reserve_stdout()  # Another package's op may print as it is imported.
    pipelines = built_in_pipelines().items()
    ops = [(name, summary(op)) for name, op in all_ops().items()]
    rows = [f"  {line}" for line in table_lines([*pipelines, *ops])]
    print_lines(["Built-in pipelines (`tightrope init NAME` prints a copy to change):", *rows[: len(pipelines)]])
    print_lines(["", "Ops:", *rows[len(pipelines) :]])
