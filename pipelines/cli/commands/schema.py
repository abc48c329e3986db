"""`tightrope schema`."""

import json

import click

from tightrope.cli.streams import reserve_stdout


@click.command()
def command() -> None:
    """Print a JSON Schema for pipeline files, for editors.

    \b
    Save it, and start a pipeline file with:
      # yaml-language-server: $schema=tightrope.schema.json
    """
    from tightrope.authoring.schema import pipeline_schema

    results = reserve_stdout()  # Another package's op may print as it is imported.
    click.echo(json.dumps(pipeline_schema(), indent=2), results)
