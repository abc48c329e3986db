"""`--ray`: the same outcomes in the same order, from actors. Only names go out, and only results come back."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import click
import numpy as np

from tightrope.batch.job import Outcome, outcomes
from tightrope.batch.setup import Setup
from tightrope.batch.sinks.results_file import ResultsFile
from tightrope.batch.sources import Inputs, Reader
from tightrope.distributed.actor import resources
from tightrope.distributed.cluster import LOCAL, actors_that_fit, connected
from tightrope.loading.extra_outputs import showing
from tightrope.nodes.listing import Entry
from tightrope.pipeline import Pipeline
from tightrope.runtime.build_graph import check
from tightrope.schemas.document import Document
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError

_ROUND = 250_000  # Entries in one dataset. The actors start afresh for each, and the driver holds its names.
_LARGEST_BATCH = 64
_BATCHES_AN_ACTOR = 4
_TRIES = 4  # At one place in the inputs.

log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class _Recipe:
    """How a worker opens the pipeline."""

    folder: str
    source: str
    shown: Sequence[str]
    setup: Setup
    reader: Reader

    def open(self) -> Pipeline:
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise PipelineError(
                f"a Ray worker cannot enter {self.folder}: {error.strerror}; run from a folder that all machines share"
            ) from None
        setup = self.setup
        document = showing(setup.load(self.source), self.shown)
        return setup.pipeline(document, memory=setup.budget(document))


def _try_out(recipe: _Recipe) -> str | TightropeError:
    """The fingerprint. An error is returned, since Ray would wrap one that is raised in a traceback."""
    try:
        with recipe.open() as pipeline:
            return pipeline.fingerprint()
    except TightropeError as error:
        return error


class _Actor:
    """Gives a row for each outcome, or one with the error that keeps it from working."""

    def __init__(self, recipe: _Recipe, fingerprint: str) -> None:
        self._reader = recipe.reader
        self._pipeline: Pipeline | TightropeError
        try:
            self._pipeline = recipe.open()
            if self._pipeline.fingerprint() != fingerprint:
                raise PipelineError("the pipeline, or a model or file that it uses, differs between the Ray workers")
        except TightropeError as error:
            self._pipeline = error

    def __call__(self, batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        if isinstance(self._pipeline, TightropeError):
            yield _rows([(0, self._pipeline)])
            return
        entries = [each for packed in batch["item"] for each in pickle.loads(packed)]
        numbers: list[int] = []

        def items() -> Iterator[Any]:
            for number, entry in entries:
                for item in self._reader.items(entry, number):
                    numbers.append(number)
                    yield item

        finished = enumerate(outcomes(self._pipeline, items(), None))
        portable = ((numbers[index], Outcome(label, _portable(result))) for index, (label, result) in finished)
        while some := list(islice(portable, _LARGEST_BATCH)):
            yield _rows(some)


def _rows(values: Iterable[object]) -> dict[str, Any]:
    return {"item": np.array([pickle.dumps(each) for each in values], object)}


def _portable(value: Any) -> Any:
    """Without the classes of a user's op, which the driver may not be able to import. It prints the same."""
    if isinstance(value, TightropeError):
        return TightropeError(str(value))
    if isinstance(value, Mapping):
        return {str(name): _portable(each) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_portable(each) for each in value]
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return str.__str__(value)
    return None if value is None else np.asarray(value) if hasattr(value, "__array__") else str(value)


@contextmanager
def on_ray(
    address: str,
    source: str,
    shown: Sequence[str],
    setup: Setup,
    document: Document,
    inputs: Inputs,
    results: ResultsFile | None,
) -> Iterator[Iterator[Outcome]]:
    entries = inputs.entries()
    if check(document).states:
        entries = iter(listed := list(entries))
        if not all(entry.error or inputs.reader.is_video(entry) for entry in listed):
            raise PipelineError(
                "items that share a `state` cannot be shared out; give --ray only videos, or leave it out"
            )
    setup = replace(setup, threads=setup.threads or 1)
    options = resources(document, setup.budget(document), setup.device, setup.threads or 1)
    if "memory" in options:
        options["memory"] += inputs.set_aside
    recipe = _Recipe(os.getcwd(), source, shown, setup, inputs.reader)  # noqa: PTH109
    with connected(address):
        import ray

        if not actors_that_fit(options):
            complaint = f"no Ray node has room for an actor with {', '.join(f'{k}={v}' for k, v in options.items())}"
            if address == LOCAL:
                raise EngineError(complaint)
            log.warning("%s; waiting for one", complaint)
        try:
            fingerprint = ray.get(ray.remote(max_calls=1, **options)(_try_out).remote(recipe))
        except ray.exceptions.RayError as error:
            raise EngineError(f"a Ray worker could not open the pipeline: {_cause(error)}") from error
        if isinstance(fingerprint, TightropeError):
            raise fingerprint
        with (
            results.opened(fingerprint, inputs.settings) if results else nullcontext(),
            closing(_Job(recipe, fingerprint, options).outcomes(entries, results)) as finished,
        ):
            yield finished


@dataclass(frozen=True, slots=True)
class _Job:
    recipe: _Recipe
    fingerprint: str
    options: Mapping[str, Any]

    def outcomes(self, entries: Iterator[Entry], results: ResultsFile | None) -> Generator[Outcome, None, None]:
        written = 0  # Of the first entry that is left, since a video can be partly done.
        while results and (entry := next(entries, None)):
            written = 0
            for item in self.recipe.reader.items(entry, 0):
                if not (earlier := results.earlier(item.label)):
                    break
                written += 1
                yield Outcome(item.label, earlier)
            if not results.may_have_more:
                entries = chain([entry], entries)
                break
        while some := list(islice(entries, _ROUND)):
            yield from self._round(some, written)
            written = 0
        if results:
            results.require_no_more()

    def _round(self, entries: Sequence[Entry], given: int) -> Iterator[Outcome]:
        """Ray would restart a lost actor, but waits for ever if its node is gone and the others are full.

        So actors are not restarted. The dataset is, from the first outcome not yet given, on the nodes that are left.
        """
        from ray.exceptions import RayError

        first, tries = 0, 0
        while True:
            repeats = given
            try:
                for number, outcome in self._dataset(entries, first):
                    if isinstance(outcome, TightropeError):
                        raise outcome
                    if number == first and repeats:
                        repeats -= 1
                        continue
                    first, given, repeats, tries = number, given + 1 if number == first else 1, 0, 0
                    yield outcome
            except RayError as error:
                log.debug("Ray failed", exc_info=True)
                if (tries := tries + 1) == _TRIES:
                    where = f"at or soon after {entries[first].name!r}"
                    raise EngineError(f"Ray failed {_TRIES} times {where}: {_cause(error)}") from error
                log.warning("Ray lost some work, which runs again: %s", _cause(error))
            else:
                return

    def _dataset(self, entries: Sequence[Entry], first: int) -> Iterator[tuple[int, Outcome | TightropeError]]:
        import ray.data

        room = max(1, actors_that_fit(self.options))
        size = max(1, min(_LARGEST_BATCH, (len(entries) - first) // (room * _BATCHES_AN_ACTOR)))
        batches = [pickle.dumps(each) for each in self._batches(entries, first, size)]
        dataset = ray.data.from_items(batches, override_num_blocks=len(batches)).map_batches(
            _Actor,
            fn_constructor_args=(self.recipe, self.fingerprint),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(min_size=min(room, len(batches)), max_size=len(batches)),
            max_restarts=0,
            **self.options,
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from (pickle.loads(each.as_py()) for each in block["item"])

    def _batches(self, entries: Sequence[Entry], first: int, size: int) -> Iterator[list[tuple[int, Entry]]]:
        batch = []
        for number in range(first, len(entries)):
            batch.append((number, entries[number]))
            if len(batch) == size or number == len(entries) - 1 or self.recipe.reader.is_video(entries[number]):
                yield batch
                batch = []


def _cause(error: Exception) -> str:
    """Ray's messages run to pages."""
    inner = getattr(error, "cause", None) or error
    return f"{type(inner).__name__}: " + click.unstyle(str(inner)).strip().partition("\n")[0]
