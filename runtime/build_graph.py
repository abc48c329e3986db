"""Checking a document against the real files that it names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tightrope.runtime.checking.check import check as check_graph
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.models import remote, sources
from tightrope.schemas.document import Document
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import Source
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.validation import problems_from


class Files:
    """Finds what a pipeline names, and remembers which files those were."""

    def __init__(self) -> None:
        self.found: dict[Path, None] = {}
        self._sources: dict[tuple[object, ...], Source] = {}

    def model(self, name: str, spec: ModelSpec, folder: Path) -> Source:
        key = (spec.path, spec.data, spec.entry, spec.engine, spec.python, spec.cache, folder)
        if key not in self._sources:
            self._sources[key] = sources.resolve(name, spec, folder)
        return self._sources[key]

    def file(self, name: str, folder: Path) -> Path:
        path = sources.find_file(name, folder)
        self.found[path] = None
        return path


def check(document: Document, files: Files | None = None) -> Graph:
    """Raises PipelineError with every problem found."""
    return check_graph(document, files or Files())


def documents_in(document: Document) -> Iterator[Document]:
    yield document
    for included in document.includes.values():
        yield from documents_in(included)


def refresh(document: Document) -> None:
    """Ask the hub again what each reference points to."""
    paths = (spec.path or "" for each in documents_in(document) for spec in each.spec.models.values())
    for reference in dict.fromkeys(path for path in paths if path.startswith(remote.HUB)):
        remote.fetch_model(reference, refresh=True)


def signature(model: Any) -> Signature:
    """A model's `inputs` and `outputs`, each with `dtype`, `shape` and `nbytes`, and its `weight_bytes`.

    `model` is whatever may stand under `models` in a pipeline. No weights are read.
    """
    try:
        spec = ModelSpec.model_validate(model)
    except ValidationError as error:
        raise PipelineError(*problems_from(error, ModelSpec)) from None
    return sources.resolve("model", spec, Path.cwd()).signature
