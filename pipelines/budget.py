"""The public face of a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

from tightrope.runtime.execution.runtime import Core
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.spec import budget_by_place
from tightrope.schemas.units import parse_size

Memory = str | int | Mapping[str, str | int] | None


def by_place(memory: Memory) -> dict[str, int]:
    try:
        return budget_by_place(dict(memory) if isinstance(memory, Mapping) else memory)
    except ValueError as error:
        raise PipelineError(f"memory: {error}") from None


class Runtime:
    """A budget that several pipelines share, along with the models that they have in common.

    `memory` bounds what Tightrope adds to the process; with `whole_process`, the process itself, which must then
    allocate no more than `set_aside` bytes on its own account once the pipelines are loaded. `submit` raises `Busy`
    beyond `max_pending` unfinished items, or `max_pending_bytes` of their inputs.
    """

    def __init__(
        self,
        memory: Memory = None,
        *,
        whole_process: bool = False,
        set_aside: int = 0,
        max_pending: int = 10_000,
        max_pending_bytes: str | int = "1GiB",
    ) -> None:
        try:
            most_bytes = parse_size(max_pending_bytes)
        except ValueError as error:
            raise PipelineError(f"max_pending_bytes: {error}") from None
        self._core = Core(by_place(memory), whole_process, set_aside, max_pending, most_bytes)

    def trim(self) -> None:
        """Unload all idle weights and give free memory back. They load again when needed."""
        self._core.trim()

    def close(self) -> None:
        """Close every pipeline on it."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
