"""A job in this process: its pipeline, and all that watches it, inside one budget."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tightrope.batch.cameras import Camera, live_outcomes
from tightrope.batch.items import Item, ItemOutcome
from tightrope.batch.job import outcomes
from tightrope.batch.setup import Setup
from tightrope.batch.sinks.results_file import ResultsFile
from tightrope.batch.sources import Inputs
from tightrope.nodes.imaging.video import format_of_file
from tightrope.pipeline import Pipeline, view_of
from tightrope.schemas.document import Document
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.types import RecordType

if TYPE_CHECKING:
    from tightrope.batch.sinks.pictures import Pictures
    from tightrope.batch.sinks.updated_file import UpdatedFile
    from tightrope.batch.sinks.video_file import VideoFile

log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class Extras:
    """What a job makes besides its results. One that fails loses no result, and `on_fault` is told at the end."""

    on_fault: Callable[[str], object]
    draw_folder: Path | None = None
    font: Path | None = None
    trace_file: Path | None = None
    on_stats: Callable[[str], object] | None = None  # Is given the table of what was planned and measured.
    save_folder: Path | None = None
    video_file: Path | None = None
    overwrites_video: bool = False
    gives_pieces: bool = False  # Each piece of a partial output is an outcome, before its item's own.


@dataclass(frozen=True, slots=True)
class BatchJob:
    """Outcomes, which are made as they are asked for, and how many items they are for, if that is known."""

    outcomes: Iterator[ItemOutcome]
    count: int | None


@contextmanager
def in_this_process(
    setup: Setup, document: Document, inputs: Inputs, results: ResultsFile | UpdatedFile | None, extras: Extras
) -> Iterator[BatchJob]:
    """Open the live sources, the pipeline and the files that the job writes."""
    # These are imported before the pipeline opens, so that the budget counts them, and only if they are wanted.
    if extras.on_stats:
        from tightrope.reports.measured import planned_and_measured
    if extras.trace_file:
        from tightrope.reports.trace import tracing
    saved, settings = None, inputs.settings
    if extras.save_folder:
        from tightrope.batch.sinks.saved_files import SavedFiles

        saved, settings = SavedFiles(extras.save_folder), {**settings, "--save": str(extras.save_folder)}
    resumed, updated = (results, None) if isinstance(results, ResultsFile) else (None, results)

    with ExitStack() as stack:
        # They stay open while the pipeline loads, since a pipe cannot be opened twice.
        cameras = [Camera(source, number, inputs.reader) for number, source in enumerate(inputs.cameras)]
        video = _video_file(inputs, cameras, extras)
        pictures = _pictures(inputs, video, extras, stack)
        set_aside = sum(part.set_aside for part in (inputs, *cameras, video, pictures, saved, updated) if part)
        runtime = stack.enter_context(setup.runtime(document, set_aside))
        if pictures is None:
            (pipeline,) = setup.load_together([document], runtime)
        else:
            pipeline, painter = setup.load_together([document, pictures.document()], runtime)
            stack.enter_context(pictures.opened(painter, extras.on_fault))
        if results:
            stack.enter_context(results.opened(pipeline.fingerprint(), settings))
        if extras.trace_file:
            stack.enter_context(tracing(view_of(pipeline), extras.trace_file, extras.on_fault))

        def before_running(items: Iterable[Item]) -> Iterable[Item]:
            return pictures.keeping_images(items) if pictures else items

        def report() -> None:
            if extras.on_stats:
                extras.on_stats(planned_and_measured(view_of(pipeline), pipeline.stats()))

        source: Generator[ItemOutcome]
        if cameras:
            if resumed:
                resumed.go_to_end()
            stack.callback(report)  # Ctrl-C is the usual end of such a job.
            stack.callback(_log_dropped, pipeline)
            source, count = live_outcomes(pipeline, cameras, before_running), None
        else:
            items, count = _items_to_run(pipeline, inputs, updated)
            source = outcomes(
                pipeline, before_running(items), resumed, is_single=count == 1, gives_pieces=extras.gives_pieces
            )
        finished: Iterator[ItemOutcome] = stack.enter_context(closing(source))
        if pictures:
            finished = pictures.drawing(finished)
        if saved:
            finished = saved.saving(finished, RecordType(view_of(pipeline).output_types()))
        if updated:
            finished = stack.enter_context(closing(updated.writing(finished)))
        yield BatchJob(finished, count)
        if not cameras:
            report()


def _items_to_run(pipeline: Pipeline, inputs: Inputs, updated: UpdatedFile | None) -> tuple[Iterable[Item], int | None]:
    """Give the items, and their number if it is known."""
    if updated is None:
        return inputs, inputs.count
    if inputs.reader.free is None:
        raise TightropeError("--update follows the files or texts given as INPUT, and --input names every input")
    entries = updated.entries_to_run(inputs.entries(), keeps_single_lines=not pipeline.stateful)
    return inputs.reader.items_of_all(entries), inputs.count and updated.count_to_run


def _video_file(inputs: Inputs, cameras: list[Camera], extras: Extras) -> VideoFile | None:
    if extras.video_file is None:
        return None
    from tightrope.batch.sinks.video_file import VideoFile

    name = inputs.sole_name
    if name is None or not (cameras or inputs.has_recordings):
        raise TightropeError("--save-video needs one video or camera, as the only INPUT")
    if extras.video_file.exists() and Path(name).is_file() and extras.video_file.samefile(name):
        raise TightropeError(f"--save-video would replace its own input, {name}; name another file")
    source = cameras[0].format if cameras else format_of_file(name)
    return VideoFile(extras.video_file, source, inputs.reader.every, overwrite=extras.overwrites_video)


def _pictures(inputs: Inputs, video: VideoFile | None, extras: Extras, stack: ExitStack) -> Pictures | None:
    if not (video or extras.draw_folder):
        return None
    from tightrope.batch.sinks.pictures import Pictures

    if video is None:
        assert extras.draw_folder
        return Pictures(extras.draw_folder, extras.font, inputs.reader)
    temporary = stack.enter_context(video.opened())
    return Pictures(extras.draw_folder or temporary, extras.font, inputs.reader, on_drawn=video.append)


def _log_dropped(pipeline: Pipeline) -> None:
    stats = pipeline.stats()
    log.info("%s frames ran, and %s were dropped for newer ones", f"{stats.items:,}", f"{stats.dropped:,}")
