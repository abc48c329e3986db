"""How much the server may hold on its own account, and for how long."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tightrope.schemas.errors import BudgetError
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import KiB, MiB

MOST_CONNECTIONS = 128
MOST_GRPC_CONNECTIONS = 64
CHUNK_BYTES = 16 * KiB  # What a connection reads or writes at a time, and the most for a request's headers.
LEAST_REQUEST_MEMORY = 4 * MiB

_MOST_REQUEST_MEMORY = 256 * MiB
_BUDGET_SHARE = 12
_CONNECTION_BYTES = 3 * CHUNK_BYTES
_GRPC_CONNECTION_BYTES = 128 * KiB
_WARMING_BYTES = 2 * MiB  # Code and caches that only the first requests touch.


@dataclass(frozen=True, slots=True)
class Limits:
    """The server's options on memory and time, and the sizes that follow from them."""

    budget: int | None
    stated_request_memory: int | None
    has_grpc: bool
    most_requests: int
    most_streams: int
    stream_seconds: float
    client_seconds: float
    drain_seconds: float
    stuck_seconds: float

    @property
    def request_memory(self) -> int:
        """The bytes that bodies, their decoded forms, answers and the state of sequences share."""
        share = self.budget // _BUDGET_SHARE // MiB * MiB if self.budget else _MOST_REQUEST_MEMORY
        return self.stated_request_memory or min(max(share, LEAST_REQUEST_MEMORY), _MOST_REQUEST_MEMORY)

    @property
    def largest_body(self) -> int:
        """The largest request in bytes. It must fit beside its decoded form and its answer."""
        return min((self.request_memory - 256 * KiB) // 3 // MiB, 2047) * MiB

    @property
    def most_freed_heap_bytes(self) -> int:
        """How much memory that requests have freed may stay in the heap."""
        return self.request_memory // 16

    @property
    def most_state_bytes(self) -> int:
        """The most that the state of all sequences may take. Idle ones must leave room for the requests of any."""
        return self.request_memory - self.request_memory // 8

    @property
    def most_stalled_requests(self) -> int:
        """How many requests may wait for stalled pipelines, where others are served too."""
        return min(self.most_requests, MOST_CONNECTIONS) // 2

    @property
    def set_aside(self) -> int:
        """The bytes that the server reserves from the runtime's budget for all its own buffers."""
        nbytes = self.request_memory + self.most_freed_heap_bytes + _WARMING_BYTES
        nbytes += MOST_CONNECTIONS * _CONNECTION_BYTES
        if self.has_grpc:
            # grpcio copies a message twice on its way to Python, one message at a time.
            nbytes += 2 * self.largest_body + MOST_GRPC_CONNECTIONS * _GRPC_CONNECTION_BYTES
        return nbytes

    def restated(self, error: BudgetError) -> BudgetError:
        """Raise the budget that an error names by what the server would set aside of that larger budget."""
        if error.place != HOST:
            return error
        others_bytes = error.smallest_bytes - self.set_aside
        smallest = error.smallest_bytes
        while True:
            named = smallest + -smallest % MiB  # Messages round up to whole MiB.
            needed = others_bytes + replace(self, budget=named).set_aside
            if needed <= smallest:
                return error.raised_to(smallest)
            smallest = needed
