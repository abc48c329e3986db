"""Running items through a pipeline, and giving the outcome of each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

from tightrope.batch.items import Item, ItemId, ItemOutcome, Label, NewPart
from tightrope.json_text import writable
from tightrope.schemas.errors import BudgetError, EngineError, InputError, TightropeError

if TYPE_CHECKING:
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.pipeline import Pipeline
    from tightrope.submitting import Submitter


_Run = Callable[["Submitter", Iterator[Item]], Iterator[ItemOutcome]]


def outcomes(
    pipeline: Pipeline,
    source: Iterable[Item],
    results: ResultsFile | None,
    *,
    is_single: bool = False,
    gives_pieces: bool = False,
) -> Generator[ItemOutcome, None, None]:
    """Give an outcome for each item, in order. `is_single` says that there is exactly one.

    An item whose line is in `results` already gives `AlreadyWritten`.
    """
    items = iter(source)
    run: _Run = _run_with_pieces if gives_pieces else partial(run_items, is_single=is_single)
    if pipeline.stateful:
        # Items that are already written run again, since the later ones depend on the state that they leave.
        finished = run(pipeline, items) if is_single else _run_in_streams(pipeline, items, run)
        for outcome in finished:
            is_new_part = isinstance(outcome.result, NewPart)
            written = results.find(outcome.id, outcome.label) if results and not is_new_part else None
            yield outcome._replace(result=written) if written else outcome
            del outcome  # Not held while the next one is made.
    else:
        for item in items:
            written = results.find(item.id, item.label) if results else None
            if not written:
                items = chain(_once(item), items)
                del item  # It may be a whole video frame.
                yield from run(pipeline, items)
                break
            yield ItemOutcome(item.id, item.label, written)
    if results:
        results.require_no_more()


def _once(item: Item) -> Iterator[Item]:
    """Unlike a list, which `chain` would keep to the end, a generator lets go of its item."""
    yield item


def _run_in_streams(pipeline: Pipeline, items: Iterator[Item], run: _Run) -> Iterator[ItemOutcome]:
    with pipeline.stream() as shared:
        for stream_number, group in groupby(items, key=lambda item: item.stream):
            if stream_number is None:
                yield from run(shared, group)
            else:
                with pipeline.stream() as own:
                    yield from run(own, group)


def run_items(runner: Submitter, items: Iterator[Item], *, is_single: bool = False) -> Iterator[ItemOutcome]:
    """Put each item's id on its result. This is the one place that relies on `map` keeping their order."""
    under_way: deque[tuple[ItemId, Label]] = deque()  # Only as many as `map` reads ahead.

    def inputs() -> Iterator[Any]:
        for item in items:
            under_way.append((item.id, item.label))
            yield item.inputs
            del item

    # Only a list tells the pipeline that nothing follows, so that it gives the item all the cores.
    for result in runner.map(list(inputs()) if is_single else inputs(), errors="return"):
        yield ItemOutcome(*under_way.popleft(), writable(result))
        del result


def _run_with_pieces(runner: Submitter, items: Iterator[Item]) -> Iterator[ItemOutcome]:
    """Run one item at a time, so that the pieces of two are never mixed."""
    for item in items:
        if isinstance(item.inputs, TightropeError):
            yield ItemOutcome(item.id, item.label, item.inputs)
            continue
        try:
            with runner.events(item.inputs) as events:
                for event in events:
                    if event.result is not None:
                        yield ItemOutcome(item.id, item.label, writable(event.result))
                    elif event.output and not isinstance(writable({event.output: event.value}), TightropeError):
                        yield ItemOutcome(item.id, item.label, NewPart(event.output, event.value))
                    del event
        except (InputError, BudgetError, EngineError) as error:
            yield ItemOutcome(item.id, item.label, error)
