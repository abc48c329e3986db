"""`tightrope init`."""

import logging
from pathlib import Path

import click

from tightrope.cli.options import model_options, verbose_option
from tightrope.cli.streams import reserve_stdout


@click.command()
@click.argument("source", metavar="MODEL|BUILTIN")
@model_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write this new file. Paths below its folder are then relative.",
)
@verbose_option
def command(source: str, output: Path | None, **settings: str | None) -> None:
    """Print a pipeline to start from, for a model or as a copy of a built-in.

    MODEL is a file, a folder or hf://owner/repository. Preprocessing comes from its config files where it has them.
    The rest is guessed, and marked GUESS.
    """
    from tightrope.authoring.models import open_model
    from tightrope.authoring.starter import starter
    from tightrope.loading.files import builtin_named

    results = reserve_stdout()  # An engine may print.
    if output and output.exists():
        raise click.UsageError(f"{str(output)!r} exists already; remove it or choose another name")
    # `init classify.yaml > classify.yaml` has made an empty file of that name by now.
    if builtin := builtin_named(source):
        text = builtin.read_text(encoding="utf-8")  # Built-ins name only the hub and each other.
        has_guesses = False
    else:
        spec, model = open_model(source, **settings)
        draft = starter(spec, model, output.absolute().parent if output else None)
        text, has_guesses = str(draft), draft.has_guesses
    if output:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    else:
        click.echo(text.encode(), results, nl=False)  # Pipeline files are UTF-8, whatever the terminal is.
    if has_guesses:
        logging.getLogger("tightrope").info("some settings are guessed; check those marked GUESS")
