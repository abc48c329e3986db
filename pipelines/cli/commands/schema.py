"""`tightrope schema`."""

import json

import click


@click.command()
def command() -> None:
    """Print a JSON Schema for pipeline files, for editors.

    \b
    Save it, and start a pipeline file with:
      # yaml-language-server: $schema=tightrope.schema.json
    """
    from tightrope.authoring.schema import pipeline_schema

    click.echo(json.dumps(pipeline_schema(), indent=2))
