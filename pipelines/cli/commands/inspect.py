"""`tightrope inspect`."""

import logging

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options, model_options
from tightrope.cli.terminal import print_lines
from tightrope.schemas.errors import TightropeError


@click.command()
@click.argument("name", metavar="MODEL")
@model_options
@click.option("--quick", is_flag=True, help="Only read the file. Measuring prepares the model and runs it.")
@common_options
def command(name: str, entry: str | None, quick: bool, setup: Setup, **settings: str | None) -> None:
    """Show a model's tensors, its memory and its smallest budget.

    MODEL is a file, a folder or hf://owner/repository.
    """
    from tightrope.authoring.models import open_model
    from tightrope.authoring.starter import starter
    from tightrope.loading import load
    from tightrope.reports.model import declared, measured

    model, source = open_model(name, entry=entry, **settings)
    entries = source.signature.entries
    if entries:
        print_lines([f"entries: {', '.join(entries)}"])
    if entry is None and len(entries) > 1:
        for entry_name in entries:
            _, packed = open_model(name, entry=entry_name, **settings)
            print_lines([f"entry {entry_name}:", *(f"  {line}" for line in declared(packed))])
        print_lines(["to measure one, add --entry NAME"])
        return
    print_lines(declared(source))
    if quick or not source.signature.outputs:
        return
    try:
        with setup.open(load(starter(model, source).to_dict(), setup.overrides)) as pipeline:
            print_lines(measured(pipeline.plan()))
    except TightropeError as error:
        logging.getLogger("tightrope").warning("its memory could not be measured: %s", error)
