"""The weights of one segment, as the unit that a pool loads and evicts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tightrope.runtime.backends.base import Model


@dataclass(eq=False, slots=True)
class Weights:
    """One session of a segment, with the size of its weights and the number of windows that are using them."""

    model: Model
    nbytes: int
    on_unload: Callable[[], None]
    is_mapped: bool = False  # Loading it again only maps pages. The others must be opened again.
    session_bytes: int = 0  # What it keeps on the host from its first load until it is closed.
    pins: int = 0
    is_loaded: bool = False
    has_opened: bool = False
    loading: threading.Lock = field(default_factory=threading.Lock)


def bytes_of(all_weights: Iterable[Weights]) -> int:
    return sum(weights.nbytes for weights in all_weights)
