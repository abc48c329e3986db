"""`--ray`: the same outcomes in the same order, from actors. Only names go out, and only results come back."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import click

from tightrope.batch.items import ItemId, ItemOutcome
from tightrope.batch.ray_worker import Actor, NumberedEntry, WorkerSetup, try_out
from tightrope.batch.setup import Setup
from tightrope.batch.sinks.results_file import ResultsFile
from tightrope.batch.sources import Inputs
from tightrope.distributed.actor import resources
from tightrope.distributed.cluster import LOCAL, actors_that_fit, connected
from tightrope.runtime.build_graph import check
from tightrope.schemas.document import Document
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError

_ROUND = 250_000  # Entries in one dataset. The actors start afresh for each, and the driver holds its names.
_LARGEST_BATCH = 64
_BATCHES_AN_ACTOR = 4
_TRIES = 4  # At one place in the inputs.

log = logging.getLogger("tightrope")


@contextmanager
def on_ray(
    address: str,
    source: str,
    shown: Sequence[str],
    setup: Setup,
    document: Document,
    inputs: Inputs,
    results: ResultsFile | None,
) -> Iterator[Iterator[ItemOutcome]]:
    """Connect to Ray and give the job's outcomes. `source` and `shown` let each worker load `document` for itself."""
    entries = inputs.entries()
    if check(document).states:
        listed = list(entries)
        entries = iter(listed)
        if not all(entry.error or inputs.reader.is_recording(entry) for entry in listed):
            raise PipelineError(
                "items that share a `state` cannot be shared out; give --ray only videos, or leave it out"
            )
    setup = replace(setup, threads=setup.threads or 1)
    options = resources(document, setup.budget(document), setup.device, setup.threads or 1)
    if "memory" in options:
        options["memory"] += inputs.set_aside
    worker = WorkerSetup(os.getcwd(), source, shown, setup, inputs.reader)  # noqa: PTH109
    with connected(address):
        import ray

        if not actors_that_fit(options):
            needs = ", ".join(f"{name}={amount}" for name, amount in options.items())
            complaint = f"no Ray node has room for an actor with {needs}"
            if address == LOCAL:
                raise EngineError(complaint)
            log.warning("%s; waiting for one", complaint)
        try:
            fingerprint = ray.get(ray.remote(max_calls=1, **options)(try_out).remote(worker))
        except ray.exceptions.RayError as error:
            raise EngineError(f"a Ray worker could not open the pipeline: {_cause(error)}") from error
        if isinstance(fingerprint, TightropeError):
            raise fingerprint
        with (
            results.opened(fingerprint, inputs.settings) if results else nullcontext(),
            closing(_Job(worker, fingerprint, options).outcomes(enumerate(entries), results)) as finished,
        ):
            yield finished


@dataclass(frozen=True, slots=True)
class _Job:
    worker: WorkerSetup
    fingerprint: str
    options: Mapping[str, Any]

    def outcomes(
        self, entries: Iterator[NumberedEntry], results: ResultsFile | None
    ) -> Generator[ItemOutcome, None, None]:
        last_given = ItemId(-1)
        while results and (numbered := next(entries, None)):
            number, entry = numbered
            for item in self.worker.reader.items(entry, number):
                written = results.find(item.id, item.label)
                if not written:
                    break
                last_given = item.id
                yield ItemOutcome(item.id, item.label, written)
            if not results.may_have_more:
                entries = chain([numbered], entries)  # It runs from its start, even if it is a video that is half done.
                break
        while some := list(islice(entries, _ROUND)):
            yield from self._round(some, last_given)
        if results:
            results.require_no_more()

    def _round(self, entries: Sequence[NumberedEntry], last_given: ItemId) -> Iterator[ItemOutcome]:
        """Run entries as one dataset, and give the outcomes whose ids come after `last_given`.

        Ray would restart a lost actor, but waits for ever if its node is gone and the others are full. So actors are
        not restarted. The dataset is, from the entry of the last outcome given, on the nodes that are left.
        """
        from ray.exceptions import RayError

        failures = 0
        while True:
            try:
                for outcome in self._dataset(_from_entry(last_given.entry, entries)):
                    if outcome.id > last_given:
                        last_given, failures = outcome.id, 0
                        yield outcome
                return
            except RayError as error:
                log.debug("Ray failed", exc_info=True)
                failures += 1
                if failures == _TRIES:
                    _, entry = _from_entry(last_given.entry, entries)[0]
                    message = f"Ray failed {_TRIES} times at or soon after {entry.name!r}: {_cause(error)}"
                    raise EngineError(message) from error
                log.warning("Ray lost some work, which runs again: %s", _cause(error))

    def _dataset(self, entries: Sequence[NumberedEntry]) -> Iterator[ItemOutcome]:
        import ray.data

        actors = max(1, actors_that_fit(self.options))
        size = max(1, min(_LARGEST_BATCH, len(entries) // (actors * _BATCHES_AN_ACTOR)))
        batches = [pickle.dumps(batch) for batch in self._batches(entries, size)]
        dataset = ray.data.from_items(batches, override_num_blocks=len(batches)).map_batches(
            Actor,
            fn_constructor_args=(self.worker, self.fingerprint),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(min_size=min(actors, len(batches)), max_size=len(batches)),
            max_restarts=0,
            **self.options,
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in block["item"]:
                outcome: ItemOutcome | TightropeError = pickle.loads(row.as_py())
                if isinstance(outcome, TightropeError):
                    raise outcome
                yield outcome

    def _batches(self, entries: Sequence[NumberedEntry], size: int) -> Iterator[list[NumberedEntry]]:
        """Group entries for the actors. A video is work enough, so it ends its batch."""
        batch = []
        for number, entry in entries:
            batch.append((number, entry))
            if len(batch) == size or self.worker.reader.is_recording(entry):
                yield batch
                batch = []
        if batch:
            yield batch


def _from_entry(first_number: int, entries: Sequence[NumberedEntry]) -> list[NumberedEntry]:
    return [(number, entry) for number, entry in entries if number >= first_number]


def _cause(error: Exception) -> str:
    """Give the first line of what went wrong, since Ray's messages run to pages."""
    inner = getattr(error, "cause", None) or error
    return f"{type(inner).__name__}: " + click.unstyle(str(inner)).strip().partition("\n")[0]
