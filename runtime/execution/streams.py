"""Opens streams, with room in the budget for their state."""

from __future__ import annotations

from collections import Counter

from tightrope.runtime.execution.loaded import BoundPlan
from tightrope.runtime.execution.task import StreamState
from tightrope.runtime.graph.plan import RESERVED
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.memory.reservation import Reservation
from tightrope.runtime.planning.refusals import stream_refusal
from tightrope.schemas.facts import HOST

_PATIENCE_SECONDS = 30.0  # For running windows to make way. Only one that is stuck takes so long.


def default_stream(graph: Graph, memory: MemoryManager) -> StreamState | None:
    """Give the stream that a pipeline's own methods use, if it has state. The plan has room for that at its start."""
    planned = _state_bytes(graph)
    if not planned:
        return None
    return StreamState({place: Reservation(memory.pools[place]) for place in planned}, planned)


def open_stream(bound: BoundPlan, memory: MemoryManager, *, may_wait: bool, is_set_aside: bool = False) -> StreamState:
    """Give a new stream, or raise BudgetError if its state would leave too little to run an item.

    `is_set_aside` says that the program counts the state's first size on the host in the bytes that it set aside.
    """
    sizes = _state_bytes(bound.plan.graph)
    reservations = {place: Reservation(memory.pools[place]) for place in sizes}
    stream = StreamState(reservations, {HOST: sizes.pop(HOST, 0)} if is_set_aside else {})
    for place, nbytes in sizes.items():
        if not stream.reservations[place].grow(nbytes, seconds=_PATIENCE_SECONDS if may_wait else 0):
            stream.close()
            pool = memory.pools[place]
            newly_reserved = max(0, pool.reserved - bound.whole.fixed[place].get(RESERVED, 0))
            raise stream_refusal(bound.whole, place, newly_reserved + nbytes)
    return stream


def _state_bytes(graph: Graph) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for state in graph.states:
        sizes[graph.place_of(state.slot)] += state.starting_bytes
    return dict(sizes)
