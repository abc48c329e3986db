"""Reading a pipeline: parse it, apply overrides and validate it, then do the same for every include."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError

from tightrope.loading import limits
from tightrope.loading.files import find_pipeline
from tightrope.loading.overrides import NoSuchKey, as_written, override
from tightrope.loading.partial_spec import validate
from tightrope.loading.yaml_file import YamlFile, read_yaml
from tightrope.nodes.registry import input_kind
from tightrope.schemas.document import Document
from tightrope.schemas.documented import DocumentedModel
from tightrope.schemas.errors import KeyPath, PipelineError, Problem
from tightrope.schemas.spec import Location, NodeSpec, PipelineSpec
from tightrope.schemas.validation import problems_from, show


def load(
    source: str | os.PathLike[str] | Mapping[str, Any] | PipelineSpec, overrides: Mapping[str, Any] | None = None
) -> Document:
    """Read a pipeline from a file, a built-in or Python objects.

    Faults are kept in the document, for checking to report. `PipelineError` means that nothing usable is left.
    """
    settings = [_Setting(key, value, Path.cwd(), f"--set {key}") for key, value in (overrides or {}).items()]
    if isinstance(source, str | os.PathLike):
        return _DocumentLoader().from_file(find_pipeline(os.fspath(source), Path()), settings, (), 0)
    return _DocumentLoader().from_data(source, None, settings, (), 0)


class Include(DocumentedModel):
    """Include another pipeline. Its inputs are this node's ports, and its outputs are this node's fields."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    file: Location
    """A pipeline file, or else a built-in's name."""
    set: dict[str, Any] | None = None
    """Changes to it, by dotted path."""


class _Setting(NamedTuple):
    """One override, from `--set` or from the `set` of an include."""

    key: str
    value: Any
    folder: Path  # What files in the value are relative to.
    where: str


@dataclass(frozen=True, slots=True)
class _Locator:
    """Says where a key was written: in an override, or at a line of the file."""

    file: YamlFile | None
    overridden: Sequence[tuple[KeyPath, str]]

    def __call__(self, path: KeyPath) -> str:
        for start, where in reversed(self.overridden):
            if path[: len(start)] == start:
                return where
        return self.file.locate(path) if self.file else ""


class _TooLarge(PipelineError):
    """A fault that ends the whole load. Any other fault in an include breaks only its own node."""


class _DocumentLoader:
    """One load, which reads each file once and counts the nodes of all of them."""

    def __init__(self) -> None:
        self._files: dict[Path, YamlFile] = {}
        self._nodes = 0

    def from_file(self, file: Path, settings: Sequence[_Setting], chain: tuple[Path, ...], depth: int) -> Document:
        """Load a file. `chain` is the files that include it, and `depth` is how deeply it is nested."""
        real = Path(os.path.realpath(file))
        if real in chain:
            cycle = " -> ".join(link.name for link in (*chain[chain.index(real) :], real))
            raise PipelineError(f"these includes form a cycle: {cycle}")
        if real not in self._files:
            self._files[real] = read_yaml(file)
        parsed = replace(self._files[real], name=str(file))
        return self.from_data(parsed.data, parsed, settings, (*chain, real), depth)

    def from_data(
        self, data: Any, file: YamlFile | None, settings: Sequence[_Setting], chain: tuple[Path, ...], depth: int
    ) -> Document:
        overridden: list[tuple[KeyPath, str]] = []
        locate = _Locator(file, overridden)
        if not isinstance(data, Mapping | PipelineSpec):
            found = "and this one is empty" if data is None else f"not {show(data)}"
            raise PipelineError(Problem(f"a pipeline is a mapping with `inputs` and `nodes`, {found}", (), locate(())))
        problems = list(file.problems if file else ())
        for setting in settings:
            try:
                data, path = override(data, setting.key, setting.value, setting.folder)
                overridden.append((path, setting.where))
            except NoSuchKey as error:
                problems.append(Problem(str(error), where=setting.where))
        self._count(data, (), depth, locate)
        spec, faults, broken = validate(as_written(data))
        problems += (replace(fault, where=locate(fault.path)) for fault in faults)
        if spec is None:
            raise PipelineError(*problems)
        for input_name, given in spec.inputs.items():
            try:
                input_kind(given)
            except PipelineError as error:
                broken.add(("inputs", input_name))
                for fault in error.problems:
                    path = ("inputs", input_name, *fault.path)
                    problems.append(Problem(fault.message, path, locate(path)))

        name, folder = (Path(file.name).stem, Path(file.name).parent) if file else ("pipeline", Path())
        includes = {}
        for path, node in _includes(spec.nodes, ("nodes",)):
            try:
                includes[path] = self._include(node, path, folder, locate, chain, depth + len(path) // 2)
            except _TooLarge:
                raise
            except PipelineError as error:
                broken.add(path)
                problems += error.problems
        return Document(spec, name, folder.absolute(), locate, includes, tuple(problems), frozenset(broken))

    def _include(
        self, node: NodeSpec, path: KeyPath, folder: Path, locate: _Locator, chain: tuple[Path, ...], depth: int
    ) -> Document:
        try:
            include = Include.model_validate(node.parameters)
        except ValidationError as error:
            faults = problems_from(error, Include, path)
            raise PipelineError(*(replace(fault, where=locate(fault.path)) for fault in faults)) from None
        settings = [
            _Setting(key, value, folder.absolute(), locate((*path, "set", key)))
            for key, value in (include.set or {}).items()
        ]
        try:
            return self.from_file(find_pipeline(include.file, folder), settings, chain, depth)
        except PipelineError as error:
            at = (*path, "file")
            located = (fault if fault.where else Problem(fault.message, at, locate(at)) for fault in error.problems)
            raise type(error)(*located) from None

    def _count(self, block: Any, path: KeyPath, depth: int, locate: Callable[[KeyPath], str]) -> None:
        """Hold the nodes to the limits. This runs before validation, whose cost is what the limits bound."""
        nodes = block.get("nodes") if isinstance(block, Mapping) else getattr(block, "nodes", None)
        if not isinstance(nodes, Mapping) or not nodes:
            return
        self._nodes += len(nodes)
        where = locate((*path, "nodes"))
        if self._nodes > limits.NODES:
            raise _TooLarge(
                Problem(f"too many nodes; the limit is {limits.NODES:,}, with includes expanded", (), where)
            )
        if depth > limits.NESTING:
            raise _TooLarge(Problem(f"blocks and includes nest too deeply; the limit is {limits.NESTING}", (), where))
        for name, node in nodes.items():
            self._count(node, (*path, "nodes", name), depth + 1, locate)


def _includes(nodes: Mapping[str, NodeSpec], path: KeyPath) -> Iterator[tuple[KeyPath, NodeSpec]]:
    """Give every `op: pipeline` node with its key path, including those in blocks."""
    for name, node in nodes.items():
        if isinstance(node.op, str) and node.op == "pipeline":
            yield (*path, name), node
        yield from _includes(node.nodes, (*path, name, "nodes"))
