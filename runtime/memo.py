"""Answers kept in the cache as JSON, and computed in a child when they are missing."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache as once
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tightrope.runtime import cache
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import EngineError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")
_ANSWER = "answer.json"
_ATTEMPTS = 3


@once
def _adapter(shape: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(shape)


@dataclass(frozen=True, slots=True)
class Memo(Generic[T]):
    """A memo is one cache entry that holds a dataclass of type `shape`. `label` is what `cache list` calls it."""

    kind: str
    key: str
    label: str
    shape: type[T]

    def read(self) -> T | None:
        """Give the answer, or None if it is missing or damaged."""
        folder = cache.find(self.kind, self.key)
        if folder is None:
            return None
        try:
            return cast("T", _adapter(cast("type", self.shape)).validate_json((folder / _ANSWER).read_bytes()))
        except (OSError, ValueError):
            return None

    def compute(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` in a child process, and keep its answer. `doing` completes the sentence "... failed".

        This process takes over the cache entries that the child found or built. If the cache is cleared in the moment
        when neither holds them, the child runs again.
        """
        for _ in range(_ATTEMPTS):
            answer, entries = call_in_child(doing, self._compute_and_keep, function, arguments)
            if all(cache.find(kind, key) for kind, key in entries):
                return answer
        raise EngineError(f"{doing} failed: the cache was cleared each time that it ended; run it again")

    def _compute_and_keep(
        self, function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> tuple[T, list[tuple[str, str]]]:
        answer = function(*arguments)
        entries = cache.held_entries()
        return self.keep(answer), entries

    def keep(self, answer: T) -> T:
        """Write the answer to the cache if that can be written, and give it back."""
        try:
            with cache.building(self.kind, self.key, self.label, replace=True) as folder:
                assert folder
                (folder / _ANSWER).write_text(json.dumps(asdict(cast("Any", answer)), default=str))
        except cache.CacheError:
            pass  # A read-only cache costs only the time to work this out again.
        return answer
