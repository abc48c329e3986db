"""`tightrope run`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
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
    from tightrope.batch.items import Display, Sink
    from tightrope.batch.local_job import BatchJob
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.batch.sinks.updated_file import UpdatedFile

_FILE = OutputFile()
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)

log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class _RunOptions:
    """The options of `run`. Making one refuses those that do not go together."""

    arguments: Sequence[str]
    named: dict[str, str]
    list_file: str | None
    every: int
    as_json: bool
    output: Path | None
    overwrite: bool
    resume: bool
    update: bool
    live: bool
    partial: bool
    save: Path | None
    video: Path | None
    shown: Sequence[str]
    draw: Path | None
    font: Path | None
    trace: Path | None
    stats: bool
    address: str | None

    def __post_init__(self) -> None:
        if self.overwrite + self.resume + self.update > 1:
            first, second, *_ = (name for name in ("update", "resume", "overwrite") if getattr(self, name))
            raise click.UsageError(f"give --{first} or --{second}, not both")
        if (self.resume or self.update) and not self.output:
            raise click.UsageError(f"{'--resume' if self.resume else '--update'} needs --output FILE")
        if self.overwrite and not (self.output or self.trace or self.video):
            raise click.UsageError("--overwrite needs --output FILE")
        if self.font and not (self.draw or self.video):
            raise click.UsageError("--font needs --draw FOLDER")
        if self.partial and self.output and not self.as_json:
            raise click.UsageError("--partial prints pieces, and never writes them to --output; add --json")
        if self.video and (self.resume or self.update):
            raise click.UsageError("--save-video needs every frame to run, so it does not go with --resume or --update")
        if self.address is not None and (self.draw or self.trace or self.stats):
            raise click.UsageError("--draw, --trace and --stats look at one process, so they do not go with --ray")
        if self.address is not None and (self.update or self.partial or self.save or self.video):
            raise click.UsageError("--update, --partial, --save and --save-video do not go with --ray")
        if not self.trace:
            return
        if self.output and self.trace.resolve() == self.output.resolve():
            raise click.UsageError("give --trace and --output different files")
        if self.trace.is_file() and not (self.overwrite or self.resume or self.update):
            raise TightropeError(f"{self.trace} already exists; add --overwrite to replace it")
        if not self.trace.parent.is_dir():
            raise TightropeError(f"cannot write {self.trace}: there is no folder {self.trace.parent}")

    def check_live(self) -> None:
        """Refuse the options that do not go with live sources."""
        if self.update or self.partial or self.address is not None:
            raise click.UsageError("--update, --partial and --ray do not go with a live source")

    def results_file(self) -> ResultsFile | UpdatedFile | None:
        if self.output is None:
            return None
        if self.update:
            from tightrope.batch.sinks.updated_file import UpdatedFile

            return UpdatedFile(self.output)
        from tightrope.batch.sinks.results_file import ResultsFile

        return ResultsFile(self.output, overwrite=self.overwrite, resume=self.resume)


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
@click.option(
    "--live", is_flag=True, help="Play video files as cameras: at their own speed, and the newest frame wins."
)
@click.option("--partial", is_flag=True, help="Print the pieces of growing outputs as they are made.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an item, in place of the table.")
@click.option("-o", "--output", type=_FILE, help="Write those lines to a file.")
@click.option("--overwrite", is_flag=True, help="Replace the output, trace or video file if it exists.")
@click.option("--resume", is_flag=True, help="Go on from where the output file stops.")
@click.option("--update", is_flag=True, help="Bring the output file up to date: run what is new, changed or failed.")
@click.option("--save", metavar="FOLDER", type=_FOLDER, help="Save pictures, masks and sounds there, as PNG and WAV.")
@click.option("--save-video", "video", type=_FILE, help="Save the frames that ran, with their results drawn.")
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
    """Run a pipeline over files, folders, videos or cameras.

    PIPELINE is a file or a built-in's name. An item that fails does not stop the rest; the exit status is then 1.
    """
    from tightrope.batch.local_job import BatchJob, Extras, in_this_process
    from tightrope.batch.sinks.json_lines import JsonLines
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.batch.sinks.table import Table
    from tightrope.batch.sources import Inputs
    from tightrope.loading.extra_outputs import with_extra_outputs
    from tightrope.runtime.build_graph import check

    if given["output"] == Path("-"):
        given |= {"output": None, "as_json": True}
    options = _RunOptions(**given)
    results = options.results_file()
    document = setup.load(source)
    if document.problems:  # Before the arguments are judged against inputs that may be placeholders.
        check(document)
    document = with_extra_outputs(document, options.shown)
    inputs = Inputs(
        document.spec.inputs,
        options.arguments,
        options.named,
        options.list_file,
        options.every,
        bounded="host" in setup.budget(document),
        avoided=(options.draw, options.save),
        all_live=options.live,
    )
    if inputs.cameras:
        options.check_live()

    stdout = reserve_stdout()
    written = results if isinstance(results, ResultsFile) else None  # An update writes its own lines.
    display: Display | None = None
    if options.as_json:
        display = JsonLines(stdout.buffer)
    elif not results:
        display = Table(stdout, inputs.longest_name)
    is_watched = isinstance(display, Table) and stdout.isatty()
    is_plain_job = options.address is None and not inputs.cameras
    shows_pieces = bool(document.spec.partial) and (options.partial or (is_watched and is_plain_job))

    faults: list[str] = []
    with ExitStack() as stack:
        if options.address is None:
            extras = Extras(
                faults.append,
                draw_folder=options.draw,
                font=options.font,
                trace_file=options.trace,
                on_stats=_print_stats if options.stats else None,
                save_folder=options.save,
                video_file=options.video,
                overwrites_video=options.overwrite,
                gives_pieces=shows_pieces,
            )
            job = stack.enter_context(in_this_process(setup, document, inputs, results, extras))
        else:
            from tightrope.batch.ray_job import on_ray

            finished = on_ray(options.address, source, options.shown, setup, document, inputs, written)
            job = BatchJob(stack.enter_context(finished), inputs.count)
        done, failed = _deliver(job, written, display, log_errors=not is_watched, hides_progress=shows_pieces)
    if failed:
        faults.append(f"{failed:,} of {done:,} {'item' if done == 1 else 'items'} failed")
    for fault in faults:
        log.error("%s", fault)
    if faults:
        sys.exit(1)


def _print_stats(table: str) -> None:
    click.echo(printable_lines(table), err=True)


def _deliver(
    job: BatchJob, file: Sink | None, display: Display | None, *, log_errors: bool, hides_progress: bool
) -> tuple[int, int]:
    """Write each new result under a progress bar. Give how many items there were, and how many failed."""
    from tightrope.batch.items import AlreadyWritten, NewPart

    done = failed = 0
    with progress(job.count, hidden=hides_progress) as advance:
        for outcome in job.outcomes:
            if isinstance(outcome.result, NewPart):
                if display:
                    display.write_piece(outcome.label, *outcome.result)
                continue
            if not isinstance(outcome.result, AlreadyWritten):
                if not hides_progress:  # Or it would erase a row that is still growing.
                    erase_progress()
                for sink in filter(None, (file, display)):
                    sink.write(outcome.label, outcome.result)
            if log_errors and isinstance(outcome.result, TightropeError):
                log.error("%s", printable(f"{outcome.label}: {outcome.result}"))
            done += 1
            failed += outcome.failed
            del outcome  # Not held while the next one is made.
            advance(1)
    return done, failed
