"""The backends of one runtime."""

from __future__ import annotations

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.registry import backend_class


class BackendTable(dict[tuple[str, str], Backend]):
    """Holds one backend for each engine and device. Each is made, but not started, when it is first looked up."""

    def __missing__(self, key: tuple[str, str]) -> Backend:
        engine, device = key
        self[key] = backend_class(engine)(device)
        return self[key]
