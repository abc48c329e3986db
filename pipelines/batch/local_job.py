"""A job in this process: its pipeline, and all that watches it, inside one budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tightrope.batch.items import Item, ItemOutcome
from tightrope.batch.job import outcomes
from tightrope.batch.setup import Setup
from tightrope.batch.sinks.results_file import ResultsFile
from tightrope.batch.sources import Inputs
from tightrope.pipeline import view_of
from tightrope.schemas.document import Document


@dataclass(frozen=True, slots=True)
class Extras:
    """What a job makes besides its results. One that fails loses no result, and `on_fault` is told at the end."""

    on_fault: Callable[[str], object]
    draw_folder: Path | None = None
    font: Path | None = None
    trace_file: Path | None = None
    on_stats: Callable[[str], object] | None = None  # Is given the table of what was planned and measured.


@contextmanager
def in_this_process(
    setup: Setup, document: Document, inputs: Inputs, results: ResultsFile | None, extras: Extras
) -> Iterator[Iterator[ItemOutcome]]:
    """Open the pipeline and give the job's outcomes, which are made as they are asked for."""
    # These are imported before the pipeline opens, so that the budget counts them, and only if they are wanted.
    if extras.on_stats:
        from tightrope.reports.measured import planned_and_measured
    if extras.trace_file:
        from tightrope.reports.trace import tracing
    pictures, set_aside = None, inputs.set_aside
    if extras.draw_folder:
        from tightrope.batch.sinks.pictures import Pictures

        pictures = Pictures(extras.draw_folder, extras.font, inputs.reader)
        set_aside += pictures.set_aside

    with ExitStack() as stack:
        runtime = stack.enter_context(setup.runtime(document, set_aside))
        items: Iterable[Item] = inputs
        if pictures is None:
            (pipeline,) = setup.load_together([document], runtime)
        else:
            pipeline, painter = setup.load_together([document, pictures.document()], runtime)
            stack.enter_context(pictures.opened(painter, extras.on_fault))
            items = pictures.keeping_images(inputs)
        if results:
            stack.enter_context(results.opened(pipeline.fingerprint(), inputs.settings))
        if extras.trace_file:
            stack.enter_context(tracing(view_of(pipeline), extras.trace_file, extras.on_fault))
        finished = stack.enter_context(closing(outcomes(pipeline, items, results, is_single=inputs.count == 1)))
        yield pictures.drawing(finished) if pictures else finished
        if extras.on_stats:
            extras.on_stats(planned_and_measured(view_of(pipeline), pipeline.stats()))
