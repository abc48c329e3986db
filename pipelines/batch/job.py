"""Feeding items to a pipeline, and pairing each with what became of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tightrope.batch.sources import Item, Label
from tightrope.schemas.errors import TightropeError

if TYPE_CHECKING:
    from tightrope import Pipeline
    from tightrope.batch.sinks.results_file import ResultsFile
    from tightrope.submitting import Submitter

Result = Mapping[str, Any] | TightropeError


class Earlier(NamedTuple):
    """In place of a result that a resumed file already holds."""

    failed: bool


class Outcome(NamedTuple):
    label: Label
    result: Result | Earlier


class Writer(Protocol):
    def write(self, label: Label, result: Result) -> None: ...


def outcomes(
    pipeline: Pipeline, inputs: Iterable[Item], results: ResultsFile | None, *, is_single: bool = False
) -> Generator[Outcome, None, None]:
    """One for each item, in order. `is_single` says that there is exactly one."""
    items = iter(inputs)
    if pipeline.stateful:
        # Items that are already written run again, since the later ones depend on the state that they leave.
        for label, result in _mapped(pipeline, items, is_single) if is_single else _with_state(pipeline, items):
            yield Outcome(label, (results and results.earlier(label)) or result)
    else:
        for item in items:
            if not (results and (earlier := results.earlier(item.label))):
                items = chain([item], items)
                del item  # It may be a whole video frame.
                yield from _mapped(pipeline, items, is_single)
                break
            yield Outcome(item.label, earlier)
    if results:
        results.require_no_more()


def _with_state(pipeline: Pipeline, items: Iterator[Item]) -> Iterator[Outcome]:
    with pipeline.stream() as shared:
        for video, group in groupby(items, key=lambda item: item.video):
            if video is None:
                yield from _mapped(shared, group)
            else:
                with pipeline.stream() as own:
                    yield from _mapped(own, group)


def _mapped(runner: Submitter, items: Iterator[Item], is_single: bool = False) -> Iterator[Outcome]:
    labels: deque[Label] = deque()  # Only as many as `map` reads ahead.

    def values() -> Iterator[Any]:
        for item in items:
            labels.append(item.label)
            yield item.value

    # Only a list tells the pipeline that nothing follows, so that it gives the item all the cores.
    for result in runner.map(list(values()) if is_single else values(), errors="return"):
        yield Outcome(labels.popleft(), result)
        del result
