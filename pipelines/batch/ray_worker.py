"""The part of a `--ray` job that runs in Ray's workers."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightrope.batch.job import outcomes
from tightrope.batch.setup import Setup
from tightrope.batch.sources import Reader
from tightrope.loading.extra_outputs import with_extra_outputs
from tightrope.nodes.listing import ListedName
from tightrope.pipeline import Pipeline
from tightrope.schemas.errors import PipelineError, TightropeError
from tightrope.schemas.units import MiB

# Outcomes go back to the driver once they come to either of these.
_MOST_ROWS = 64
_MOST_BYTES = 4 * MiB

NumberedEntry = tuple[int, ListedName]


@dataclass(frozen=True, slots=True)
class WorkerSetup:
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
        document = with_extra_outputs(setup.load(self.source), self.shown)
        return setup.pipeline(document, memory=setup.budget(document))


def try_out(worker: WorkerSetup) -> str | TightropeError:
    """Open the pipeline and give its fingerprint. An error is returned, since Ray would wrap one that is raised."""
    try:
        with worker.open() as pipeline:
            return pipeline.fingerprint()
    except TightropeError as error:
        return error


class Actor:
    """Gives a row for each outcome, or one row with the error that keeps it from working."""

    def __init__(self, worker: WorkerSetup, fingerprint: str) -> None:
        self._reader = worker.reader
        self._pipeline: Pipeline | TightropeError
        try:
            self._pipeline = worker.open()
            if self._pipeline.fingerprint() != fingerprint:
                raise PipelineError("the pipeline, or a model or file that it uses, differs between the Ray workers")
        except TightropeError as error:
            self._pipeline = error

    def __call__(self, batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        if isinstance(self._pipeline, TightropeError):
            yield _block([pickle.dumps(self._pipeline)])
            return
        entries: list[NumberedEntry] = [numbered for packed in batch["item"] for numbered in pickle.loads(packed)]
        items = (item for number, entry in entries for item in self._reader.items(entry, number))
        rows: list[bytes] = []
        for outcome in outcomes(self._pipeline, items, None):
            rows.append(pickle.dumps(outcome._replace(result=_portable(outcome.result))))
            if len(rows) == _MOST_ROWS or sum(map(len, rows)) > _MOST_BYTES:
                yield _block(rows)
                rows = []
        if rows:
            yield _block(rows)


def _block(rows: Sequence[bytes]) -> dict[str, Any]:
    return {"item": np.array(rows, object)}


def _portable(value: Any) -> Any:
    """Copy a value without the classes of a user's op, which the driver may not be able to import."""
    if isinstance(value, TightropeError):
        return TightropeError(str(value))
    if isinstance(value, Mapping):
        return {str(name): _portable(field) for name, field in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_portable(element) for element in value]
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    return None if value is None else str(value)
