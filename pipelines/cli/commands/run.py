"""`tightrope run`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tightrope.batch.setup import Setup
from tightrope.cli.options import common_options, split_pair
from tightrope.cli.streams import OutputFile, reserve_stdout
from tightrope.cli.terminal import erase_progress, progress
from tightrope.reports.text import printable, printable_lines
from tightrope.schemas.errors import TightropeError

if TYPE_CHECKING:
    from tightrope.batch.job import Outcome, Writer
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.batch.sources import Inputs
    from tightrope.schemas.document import Document

_FILE = OutputFile()
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)

log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class _Call:
    """The options, once they are known to go together."""

    arguments: Sequence[str]
    named: dict[str, str]
    list_file: str | None
    every: int
    as_json: bool
    output: Path | None
    overwrite: bool
    resume: bool
    shown: Sequence[str]
    draw: Path | None
    font: Path | None
    trace: Path | None
    stats: bool
    address: str | None

    def __post_init__(self) -> None:
        if self.overwrite and self.resume:
            raise click.UsageError("give --resume or --overwrite, not both")
        if not self.output and (self.resume or (self.overwrite and not self.trace)):
            raise click.UsageError(f"--{'resume' if self.resume else 'overwrite'} needs --output FILE")
        if self.font and not self.draw:
            raise click.UsageError("--font needs --draw FOLDER")
        if self.address is not None and (self.draw or self.trace or self.stats):
            raise click.UsageError("--draw, --trace and --stats look at one process, so they do not go with --ray")
        if not self.trace:
            return
        if self.output and self.trace.resolve() == self.output.resolve():
            raise click.UsageError("give --trace and --output different files")
        if self.trace.is_file() and not (self.overwrite or self.resume):
            raise TightropeError(f"{self.trace} already exists; add --overwrite to replace it")
        if not self.trace.parent.is_dir():
            raise TightropeError(f"cannot write {self.trace}: there is no folder {self.trace.parent}")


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
@click.option("-o", "--output", type=_FILE, help="Write those lines to a file.")
@click.option("--overwrite", is_flag=True, help="Replace the output or trace file if it exists.")
@click.option("--resume", is_flag=True, help="Go on from where the output file stops.")
@click.option(
    "--show", "shown", metavar="NODE", multiple=True, help="Add a node's value to the outputs. May be repeated."
)
@click.option("--draw", metavar="FOLDER", type=_FOLDER, help="Save each image there, with its results drawn on it.")
@click.option("--font", metavar="FILE", type=_EXISTING_FILE, help="The font that --draw writes with.")
@click.option("--trace", metavar="FILE", type=_FILE, help="Write a timeline that Perfetto opens.")
@click.option("--stats", is_flag=True, help="At the end, set what was planned beside what was measured.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one.")
@common_options
def command(source: str, setup: Setup, **given: Any) -> None:
    """Run a pipeline over files, folders or videos.

    PIPELINE is a file or a built-in's name. An item that fails does not stop the rest; the exit status is then 1.
    """
    from tightrope.batch.sinks.json_lines import JsonLines
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.batch.sinks.table import Table
    from tightrope.batch.sources import Inputs
    from tightrope.loading.extra_outputs import showing
    from tightrope.runtime.build_graph import check

    if given["output"] == Path("-"):
        given |= {"output": None, "as_json": True}
    call = _Call(**given)
    results = ResultsFile(call.output, overwrite=call.overwrite, resume=call.resume) if call.output else None
    document = setup.load(source)
    if document.problems:  # Before the arguments are judged against inputs that may be placeholders.
        check(document)
    document = showing(document, call.shown)
    bounded = "host" in setup.budget(document)
    inputs = Inputs(
        document.spec.inputs, call.arguments, call.named, call.list_file, call.every, bounded=bounded, avoided=call.draw
    )

    stdout = reserve_stdout()
    writers: list[Writer] = [results] if results else []
    if call.as_json:
        writers.append(JsonLines(stdout.buffer))
    elif not results:
        writers.append(Table(stdout, inputs.longest_name))
    shows_errors = not (call.as_json or results) and stdout.isatty()
    faults: list[str] = []
    with ExitStack() as stack:
        if call.address is None:
            finished = _here(stack, call, setup, document, inputs, results, faults)
        else:
            from tightrope.batch.ray_job import on_ray

            finished = stack.enter_context(on_ray(call.address, source, call.shown, setup, document, inputs, results))
        done, failed = _deliver(finished, writers, inputs.count, log_errors=not shows_errors)
    if failed:
        faults.append(f"{failed:,} of {'1 item' if done == 1 else f'{done:,} items'} failed")
    for fault in faults:
        log.error("%s", fault)
    if faults:
        sys.exit(1)


def _here(
    stack: ExitStack,
    call: _Call,
    setup: Setup,
    document: Document,
    inputs: Inputs,
    results: ResultsFile | None,
    faults: list[str],
) -> Iterator[Outcome]:
    """The job in this process. As `stack` closes, `faults` gets what went wrong besides the items."""
    from tightrope.batch.job import outcomes

    # Imported before the pipeline opens, so that the budget counts them.
    if call.stats:
        from tightrope.reports.measured import planned_and_measured
    if call.trace:
        from tightrope.reports.trace import tracing
    if call.draw:
        from tightrope.batch.sinks.pictures import Pictures

    pictures = Pictures(call.draw, call.font, inputs.reader) if call.draw else None
    pipeline = stack.enter_context(setup.open(document, inputs.set_aside + (pictures.set_aside if pictures else 0)))
    if pictures:
        stack.enter_context(pictures.opened(pipeline, faults.append))
    if results:
        stack.enter_context(results.opened(pipeline.fingerprint(), inputs.settings))
    if call.trace:
        stack.enter_context(tracing(pipeline, call.trace, faults.append))
    items = pictures.noting(inputs) if pictures else inputs
    finished = stack.enter_context(closing(outcomes(pipeline, items, results, is_single=inputs.count == 1)))

    def then_stats(each: Iterator[Outcome]) -> Iterator[Outcome]:
        yield from each
        if call.stats:
            erase_progress()
            click.echo(printable_lines(planned_and_measured(pipeline)), err=True)

    return then_stats(pictures.drawing(finished) if pictures else finished)


def _deliver(
    finished: Iterable[Outcome], writers: Sequence[Writer], total: int | None, *, log_errors: bool
) -> tuple[int, int]:
    """How many items there were, and how many failed."""
    from tightrope.batch.job import Earlier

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
