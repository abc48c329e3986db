"""A spec together with where it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tightrope.schemas.errors import KeyPath, Problem
from tightrope.schemas.spec import PipelineSpec


@dataclass(frozen=True, slots=True, eq=False)
class Document:
    """A loaded pipeline file, with the files that it includes.

    `problems` are the faults found while loading, so that checking can go on and report them with its own.
    An input, model, state or node that was at fault stays in `spec` as a placeholder, with its key path in `broken`.
    """

    spec: PipelineSpec
    name: str  # The file's stem.
    folder: Path  # What relative paths start from.
    locate: Callable[[KeyPath], str]  # `file:line` of the key, or of the nearest one above it; "" without a file.
    includes: Mapping[KeyPath, Document] = field(default_factory=dict)  # By the key path of an `op: pipeline` node.
    problems: tuple[Problem, ...] = ()
    broken: frozenset[KeyPath] = frozenset()

    def problem(self, message: str, path: KeyPath) -> Problem:
        """Make a problem that is located at a key of this document."""
        return Problem(message, path, self.locate(path))
