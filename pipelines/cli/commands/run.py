"""`tightrope run`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tightrope.cli.options import Setup, common_options, split_pair
from tightrope.cli.terminal import erase_progress, printable, progress
from tightrope.schemas.errors import TightropeError

if TYPE_CHECKING:
    from tightrope.cli.job import Outcome, Writer

log = logging.getLogger("tightrope")


def _named(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    named = dict(split_pair(text, "photo=cat.jpg") for text in given)
    if len(named) < len(given):
        raise click.BadParameter("name each input once; give many items as INPUT arguments")
    return named


@click.command()
@click.argument("source", metavar="PIPELINE")
@click.argument("arguments", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--input",
    "named",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_named,
    help="One of several inputs, the same for every item. INPUT feeds the one that is left.",
)
@click.option("--inputs-from", "list_file", metavar="FILE", help="Read inputs from a file, one a line; - is stdin.")
@click.option("--every", metavar="N", type=click.IntRange(min=1), default=1, help="Take every Nth frame of a video.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an item, in place of the table.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write those lines to a file.")
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
@click.option("--resume", is_flag=True, help="Go on from where the output file stops.")
@common_options
def command(
    source: str,
    arguments: Sequence[str],
    named: dict[str, str],
    list_file: str | None,
    every: int,
    as_json: bool,
    output: Path | None,
    overwrite: bool,
    resume: bool,
    setup: Setup,
) -> None:
    """Run a pipeline over files, folders or videos.

    PIPELINE is a file or a built-in's name. An item that fails does not stop the rest; the exit status is then 1.
    """
    from tightrope.assembly import check
    from tightrope.cli.items import Inputs
    from tightrope.cli.job import outcomes
    from tightrope.cli.json_lines import JsonLines
    from tightrope.cli.results_file import ResultsFile
    from tightrope.cli.table import Table

    if output == Path("-"):
        output, as_json = None, True
    if overwrite and resume:
        raise click.UsageError("give --resume or --overwrite, not both")
    if (overwrite or resume) and not output:
        raise click.UsageError(f"--{'resume' if resume else 'overwrite'} needs --output FILE")
    results = ResultsFile(output, overwrite=overwrite, resume=resume) if output else None
    document = setup.load(source)
    if document.problems:  # Before the arguments are judged against inputs that may be placeholders.
        check(document)
    inputs = Inputs(document.spec.inputs, arguments, named, list_file, every, bounded="host" in setup.budget(document))

    writers: list[Writer] = [results] if results else []
    if as_json:
        writers.append(JsonLines(sys.stdout.buffer))
    elif not results:
        writers.append(Table(sys.stdout, inputs.longest_name))
    shows_errors = not (as_json or results) and sys.stdout.isatty()
    with (
        redirect_stdout(sys.stderr),  # What a Python node prints must not end up among the results.
        setup.open(document, inputs.set_aside) as pipeline,
        results.opened(pipeline.fingerprint(), inputs.settings) if results else nullcontext(),
        closing(outcomes(pipeline, inputs, results)) as finished,
    ):
        done, failed = _deliver(finished, writers, inputs.count, log_errors=not shows_errors)
    if failed:
        log.error("%s of %s failed", f"{failed:,}", "1 item" if done == 1 else f"{done:,} items")
        sys.exit(1)


def _deliver(
    finished: Iterable[Outcome], writers: Sequence[Writer], total: int | None, *, log_errors: bool
) -> tuple[int, int]:
    """How many items there were, and how many failed."""
    from tightrope.cli.job import Earlier

    done = failed = 0
    with progress(total) as advance:
        for label, result in finished:
            if isinstance(result, Earlier):
                failed += result.failed
            else:
                erase_progress()
                for writer in writers:
                    writer.write(label, result)
            if isinstance(result, TightropeError):
                failed += 1
                if log_errors:
                    name, message = str(label), str(result)
                    log.error("%s", printable(message if name in message else f"{name}: {message}"))
            del result  # Not held while the next one is made.
            done += 1
            advance(1)
    return done, failed
