"""Every error that Tightrope raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from tightrope.schemas.units import format_size

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault in a pipeline. `where` is `file:line`, when the pipeline came from a file."""

    message: str
    path: KeyPath = ()
    where: str = ""

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, ".".join(map(str, self.path)), self.message) if part)


class TightropeError(Exception):
    """The base of all Tightrope's errors. One that ended an item says at which `node`, and with what `cause`."""

    node: str | None = None
    cause: str | None = None


class PipelineError(TightropeError):
    """The pipeline, or a file that it names, is wrong. `problems` holds every fault found."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = tuple(Problem(given) if isinstance(given, str) else given for given in problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InputError(TightropeError):
    """One item cannot be processed. The pipeline stays usable."""


class BudgetError(TightropeError):
    """The memory budget is too small, for the pipeline or for one item. `smallest_bytes` would do."""

    def __init__(self, message: str, smallest_bytes: int, place: str = "host") -> None:
        super().__init__(message, smallest_bytes, place)
        self.smallest_bytes = smallest_bytes
        self.place = place
        self._words_around_figure = (f"{message}; in all, that takes ", "")

    @classmethod
    def around_figure(cls, before: str, smallest_bytes: int, after: str = "", place: str = "host") -> BudgetError:
        """Make one whose message names the smallest budget between two texts, so that `raised_to` can replace it."""
        error = cls(f"{before}{format_size(smallest_bytes)}{after}", smallest_bytes, place)
        error._words_around_figure = (before, after)
        return error

    def raised_to(self, smallest_bytes: int) -> BudgetError:
        """Give the same refusal with a larger figure, for a program that takes more of a larger budget for itself."""
        before, after = self._words_around_figure
        return self.around_figure(before, smallest_bytes, after, self.place)

    def __str__(self) -> str:
        return str(self.args[0])


class EngineError(TightropeError):
    """An engine or device is missing, or failed."""


class Busy(TightropeError):
    """The queue is full. Try again when some work has finished."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Give the known name that `word` is most likely a misspelling of, if any is close."""
    return next(iter(difflib.get_close_matches(word, sorted(known), n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Give the end of a sentence about an unknown name: the nearest known one, or else the choices."""
    choices = sorted(known)
    if near := nearest(word, choices):
        return f"; did you mean {near!r}?"
    if not choices:
        return ""
    return f"; the choices are {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}"
