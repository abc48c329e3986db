"""Answers kept in the cache as JSON, and computed in a child when they are missing."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache as once
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tightrope.runtime import cache
from tightrope.runtime.system.child import call_in_child

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")
_ANSWER = "answer.json"


@once
def _adapter(shape: type) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(shape)


@dataclass(frozen=True, slots=True)
class Memo(Generic[T]):
    """One cache entry, holding a dataclass of type `shape`."""

    kind: str
    key: str
    label: str
    shape: type[T]

    def read(self) -> T | None:
        folder = cache.find(self.kind, self.key)
        try:
            return _adapter(cast("type", self.shape)).validate_json((folder / _ANSWER).read_bytes()) if folder else None
        except (OSError, ValueError):
            return None

    def compute(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        return call_in_child(doing, self._compute_and_keep, function, arguments)

    def _compute_and_keep(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        return self.keep(function(*arguments))

    def keep(self, answer: T) -> T:
        try:
            with cache.building(self.kind, self.key, self.label, replace=True) as folder:
                assert folder
                write_answer(folder, answer)
        except cache.CacheError:
            pass  # A read-only cache costs only the time to work this out again.
        return answer


def write_answer(folder: Path, answer: Any) -> None:
    (folder / _ANSWER).write_text(json.dumps(asdict(answer), default=str))
