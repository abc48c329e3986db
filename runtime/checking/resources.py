"""The data that the checker is given, and the data that it hands back. The checker itself reads nothing."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tightrope.nodes.base import Op
from tightrope.nodes.input_kind import InputKind
from tightrope.schemas.errors import KeyPath
from tightrope.schemas.facts import Source
from tightrope.schemas.generative import GenerativeSource
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import Type
from tightrope.schemas.values import Array

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Attempt(Generic[T]):
    """What came of reading something: the value, or the error to report where the pipeline uses it."""

    result: T | Exception
    files: tuple[Path, ...] = ()  # Those that were read for it.


@dataclass(frozen=True, slots=True)
class Resources:
    """All that one document names outside itself. What the document lists as `broken` is left out."""

    inputs: Mapping[str, InputKind]
    models: Mapping[str, Attempt[Source | GenerativeSource]]
    state_files: Mapping[str, Attempt[Array]]
    ops: Mapping[KeyPath, Attempt[Op]]  # By the node's key path. They are not bound yet.
    includes: Mapping[KeyPath, Resources]


@dataclass(frozen=True, slots=True)
class BindRequest:
    """An op to bind, with what checking has learnt about its inputs so far.

    `Op.bind` may read files, and what it gives decides the types of the nodes after it. So the checker pauses with one
    of these for each op, and carries on with what came of it.
    """

    op: Op
    folder: Path  # What the op's relative paths start from.
    models: Mapping[str, Signature]
    upstream: Signature | None
    given: tuple[Type, ...]


# A part of checking that may pause for ops to be bound, and ends with a T.
Checking = Generator[BindRequest, Attempt[Op], T]
