"""`tightrope list`."""

import click

from tightrope.reports.text import printable


@click.command()
def command() -> None:
    """Show the built-in pipelines and the ops."""
    from tightrope.authoring.catalogue import all_ops, built_in_pipelines, summary

    sections = {
        "Built-in pipelines (`tightrope init NAME` prints a copy to change):": built_in_pipelines(),
        "\nOps:": {name: summary(op) for name, op in all_ops().items()},
    }
    width = max(len(name) for rows in sections.values() for name in rows)
    for heading, rows in sections.items():
        click.echo(heading)
        for name, about in rows.items():
            click.echo(printable(f"  {name:{width}}  {about}".rstrip()))
