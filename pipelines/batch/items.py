"""What flows through a job. A source gives items, the pipeline turns each into an outcome, and sinks take those."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tightrope.schemas.errors import TightropeError

Result = Mapping[str, Any] | TightropeError


class ItemId(NamedTuple):
    """Tells an item from all others in its job, even those with the same name. Ids sort in input order."""

    entry: int  # The file or argument that it came from, counted from 0.
    part: int = 0  # Which of that entry's items it is, since a video has many.


@dataclass(frozen=True, slots=True)
class Label:
    """What names an item in the results, and so from one run to the next."""

    input: str | Mapping[str, str]
    frame: int | None = None
    time: float | None = None
    clock: str | None = None  # When a live frame arrived, in ISO 8601.

    def __str__(self) -> str:
        if not isinstance(self.input, str):
            return " ".join(f"{name}={value}" for name, value in self.input.items())
        return self.input if self.frame is None else f"{self.input} #{self.frame}"


class Item(NamedTuple):
    """One run of the pipeline, before it has happened."""

    id: ItemId
    label: Label
    inputs: Mapping[str, Any] | TightropeError  # An error stands for an item that could not be read.
    stream: int | None = None  # Neighbours with one number share a state of their own, as a video's frames do.


class AlreadyWritten(NamedTuple):
    """Stands for a result that a resumed file already holds."""

    failed: bool


class NewPart(NamedTuple):
    """A new part of an output that is still growing."""

    output: str
    value: Any


class ItemOutcome(NamedTuple):
    """What became of one item, or a piece that comes before that."""

    id: ItemId
    label: Label
    result: Result | AlreadyWritten | NewPart

    @property
    def failed(self) -> bool:
        if isinstance(self.result, AlreadyWritten):
            return self.result.failed
        return isinstance(self.result, TightropeError)


class Sink(Protocol):
    """A place that a job's new results are written to, in input order."""

    def write(self, label: Label, result: Result) -> None: ...


class Display(Sink, Protocol):
    """A sink that someone watches, so it shows pieces too."""

    def write_piece(self, label: Label, output: str, piece: object) -> None: ...
