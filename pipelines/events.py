"""An item's partial results, as they are made."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

from tightrope.nodes.generation.sampling import Usage
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.values import Record


@dataclass(frozen=True, slots=True)
class Event:
    """A piece of a partial output, or, last of all, the item's result."""

    output: str | None = None
    """The output that the piece belongs to. It is None in the last event."""
    value: Any = None
    """The new end of a text or a sound, or one new element of a list."""
    result: Record | None = None
    """All the outputs, in the last event only."""
    usage: tuple[Usage, ...] = ()
    """The tokens of each `generate` node, in the last event only."""


class Events(Iterator[Event]):
    """The events of one item. Closing it, from any thread, or letting go of it cancels the item."""

    def __init__(self, future: Future[Record], events: SimpleQueue[Event | None]) -> None:
        self._future = future
        self._events = events  # None follows the last of them.
        self._is_over = False
        weakref.finalize(self, _cancel_later, future).atexit = False

    def __next__(self) -> Event:
        try:
            event = None if self._is_over else self._events.get()
        except BaseException:
            self.close()
            raise
        if self._is_over:
            raise StopIteration
        if event is None:
            self._is_over = True
            if self._future.cancelled():
                raise PipelineError("the pipeline was closed while the item ran")
            raise self._future.exception() or StopIteration
        return event

    def close(self) -> None:
        """Stop the item at its next token or step, and give no more events."""
        self._is_over = True
        self._future.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cancel_later(future: Future[Record]) -> None:
    # The collector may strike on any thread, even one that holds the locks that cancelling needs.
    if not future.done():
        threading.Thread(target=future.cancel, daemon=True).start()
