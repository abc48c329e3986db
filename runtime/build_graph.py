"""The reading that checking needs: models, ops' files, labels and state. checking/ gets it all as data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tightrope.nodes.base import Context, Op, RequireRoom, any_room
from tightrope.nodes.ops.generate import Generate
from tightrope.nodes.registry import input_kind, op_class
from tightrope.nodes.tensor_files import read_tensor, tensor_file_type
from tightrope.runtime.checking.check import CheckedGraph, check_document
from tightrope.runtime.checking.resources import Attempt, BindRequest, Resources
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.models import generative, remote, sources
from tightrope.schemas.document import Document
from tightrope.schemas.errors import BudgetError, KeyPath, PipelineError, Problem, TightropeError
from tightrope.schemas.facts import Source
from tightrope.schemas.generative import GenerativeSource
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import InitialFile, ModelSpec, NodeSpec
from tightrope.schemas.validation import keys_of, problems_from
from tightrope.schemas.values import Array

T = TypeVar("T")
Finder = Callable[[str], Path]

# Keys that other tools have, and what this one calls them.
_OTHER_WORDS = {"from": "in", "if": "when", "input": "in", "inputs": "in"}


class Files:
    """Finds what a pipeline names, and remembers which files those were."""

    def __init__(self, *, snapshots: bool = True) -> None:
        self._snapshots = snapshots  # A pipeline that is only checked, and never run, needs none.
        self.found: dict[Path, None] = {}
        self._sources: dict[tuple[object, ...], Source] = {}

    def model(self, name: str, spec: ModelSpec, folder: Path) -> Source:
        key = (spec.path, spec.data, spec.entry, spec.engine, spec.python, spec.cache, folder)
        if key not in self._sources:
            self._sources[key] = sources.resolve(name, spec, folder, snapshot=self._snapshots)
        return self._sources[key]

    def file(self, name: str, folder: Path) -> Path:
        path = sources.find_file(name, folder)
        self.found[path] = None
        return path


def check(document: Document, files: Files | None = None, require_room: RequireRoom = any_room) -> Graph:
    """Check a pipeline and give its graph. Raises PipelineError with every problem found.

    `require_room` is asked before labels, tokenizers and state are read. Its BudgetError ends the check at once.
    """
    files = files or Files(snapshots=False)
    checking = check_document(document, _read_resources(document, files, require_room))
    try:
        request = next(checking)
        while True:
            request = checking.send(_attempt(files, request.folder, partial(_bind, request, require_room)))
    except StopIteration as finished:
        checked: CheckedGraph = finished.value
    # A fingerprint takes the files in the order of the steps that read them.
    files.found = dict.fromkeys([*checked.files, *files.found])
    return checked.graph


def _attempt(files: Files, folder: Path, read: Callable[[Finder], T]) -> Attempt[T]:
    """Call `read` with a way to find files. A fault of the pipeline's becomes data, for the checker to report."""
    found: list[Path] = []

    def find(name: str) -> Path:
        found.append(files.file(name, folder))
        return found[-1]

    try:
        return Attempt(read(find), tuple(found))
    except BudgetError:
        raise
    except (ValueError, TightropeError) as error:
        return Attempt(error)


def _read_resources(document: Document, files: Files, require_room: RequireRoom) -> Resources:
    """Read all that a document and its includes name, as far as that does not depend on how they are wired."""
    spec = document.spec

    def attempt(read: Callable[[Finder], T]) -> Attempt[T]:
        return _attempt(files, document.folder, read)

    def source_of(name: str) -> Attempt[Source | GenerativeSource]:
        if name in generating:
            return attempt(partial(_generative_source, name, spec.models[name], document.folder))
        return attempt(lambda _: files.model(name, spec.models[name], document.folder))

    ops = _ops_of(document, files)
    generating = _generating_models(document, ops)

    return Resources(
        inputs={
            name: input_kind(given) for name, given in spec.inputs.items() if ("inputs", name) not in document.broken
        },
        models={name: source_of(name) for name in spec.models if ("models", name) not in document.broken},
        state_files={
            name: attempt(partial(_read_state_file, state.initial, require_room))
            for name, state in spec.state.items()
            if isinstance(state.initial, InitialFile)
        },
        ops=ops,
        includes={path: _read_resources(included, files, require_room) for path, included in document.includes.items()},
    )


def _ops_of(document: Document, files: Files) -> dict[KeyPath, Attempt[Op]]:
    nodes = _op_nodes(document, document.spec.nodes, ())
    return {path: _attempt(files, document.folder, partial(_make_op, node)) for path, node in nodes}


def _generating_models(document: Document, ops: Mapping[KeyPath, Attempt[Op]]) -> set[str]:
    """Give the models that `generate` nodes name, even those nodes whose other parameters are at fault."""
    nodes = (node for _, node in _op_nodes(document, document.spec.nodes, ()))
    names = {str(node.parameters.get("model")) for node in nodes if node.op == "generate"}
    return names | {made.result.model for made in ops.values() if isinstance(made.result, Generate)}


def _generative_source(name: str, spec: ModelSpec, folder: Path, find: Finder) -> GenerativeSource:
    source = generative.resolve(name, spec, folder)
    find(str(source.layout_file))
    return source


def _op_nodes(document: Document, nodes: Mapping[str, NodeSpec], block: KeyPath) -> Iterator[tuple[KeyPath, NodeSpec]]:
    """Give each node that names an op, with its key path, at any depth."""
    for name, node in nodes.items():
        path = (*block, "nodes", name)
        if path in document.broken or path in document.includes:
            continue
        if node.is_block:
            yield from _op_nodes(document, node.nodes, path)
        elif node.op is not None:
            yield path, node


def _read_state_file(initial: InitialFile, require_room: RequireRoom, find: Finder) -> Array:
    path = find(initial.file)
    require_room(tensor_file_type(path).nbytes, str(path))
    return read_tensor(path)


def _make_op(node: NodeSpec, find: Finder) -> Op:
    """Give the op that a node names, with its parameters. This imports the op's file."""
    if isinstance(node.op, Op):
        if node.parameters:
            key = next(iter(node.parameters))
            raise PipelineError(Problem("this op is already made, so give its parameters to its class", (key,)))
        return node.op
    try:
        kind = op_class(node.op, find)
    except ValueError as error:
        raise PipelineError(Problem(str(error), ("op",))) from None
    try:
        return kind.model_validate(node.parameters)
    except ValidationError as error:
        for key, meant in _OTHER_WORDS.items():
            if key in node.parameters and key not in keys_of(kind):
                raise PipelineError(Problem(f"unknown key {key!r}; did you mean {meant!r}?", (key,))) from None
        raise PipelineError(*problems_from(error, kind)) from None


def _bind(request: BindRequest, require_room: RequireRoom, find: Finder) -> Op:
    return request.op.bind(Context(find, request.models, request.upstream, request.given, require_room))


def documents_in(document: Document) -> Iterator[Document]:
    """Give the document, and all that it includes at any depth."""
    yield document
    for included in document.includes.values():
        yield from documents_in(included)


def refresh(document: Document) -> None:
    """Ask the hub again what each reference points to."""
    references = {}
    for part in documents_in(document):
        generating = _generating_models(part, _ops_of(part, Files(snapshots=False)))
        for name, spec in part.spec.models.items():
            if spec.path and spec.path.startswith(remote.HUB):
                references[spec.path, name in generating] = name
    for (reference, generates), name in references.items():
        if generates:
            generative.resolve(name, ModelSpec(path=reference), document.folder, refresh=True)
        else:
            remote.fetch_model(reference, refresh=True)


def signature(model: Any) -> Signature:
    """Give a model's `inputs` and `outputs`, each with `dtype`, `shape` and `nbytes`, and its `weight_bytes`.

    `model` is whatever may stand under `models` in a pipeline. No weights are read.
    """
    try:
        spec = ModelSpec.model_validate(model)
    except ValidationError as error:
        raise PipelineError(*problems_from(error, ModelSpec)) from None
    return sources.resolve("model", spec, Path.cwd()).signature
