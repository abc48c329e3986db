"""What the models' timings say about sharing the cores. Only a clear result overrides a default."""

from __future__ import annotations

from collections.abc import Sequence

from tightrope.runtime.graph.plan import Sizes
from tightrope.runtime.graph.steps import Graph
from tightrope.schemas.facts import Scaling

_CLEARLY = 1.3
_LONG_SECONDS = 0.05  # Beside quicker models, the work on the host counts for much, and only lanes share that out.
_NO_GAIN = 1.05


def most_lanes(graphs: Sequence[Graph]) -> int:
    """Give the most lanes that could speed these pipelines up, if memory were free."""
    timings = _timings(graphs)
    sharing_a_run = sum(seconds / scaling.two_threads for seconds, scaling in timings)
    a_run_each = sum(seconds / scaling.two_lanes for seconds, scaling in timings)
    if sharing_a_run > _LONG_SECONDS and a_run_each > _CLEARLY * sharing_a_run:
        return 1
    return max((graph.threads for graph in graphs), default=1)


def gains_from_threads(graphs: Sequence[Graph], sizes: Sequence[Sizes]) -> bool:
    """Say whether a lone item is worth a second set of sessions, which use all the cores."""
    if any(estimated.open_models for estimated in sizes):
        return True  # They were timed on small inputs, which says nothing of large ones.
    timings = _timings(graphs)
    return not timings or any(scaling.two_threads > _NO_GAIN for _, scaling in timings)


def _timings(graphs: Sequence[Graph]) -> list[tuple[float, Scaling]]:
    """Give each model's seconds and scaling. The list is empty unless all were timed."""
    models = [facts for graph in graphs for facts in graph.facts.values()]
    timings = [(facts.seconds, facts.timing.scaling) for facts in models if facts.timing.scaling]
    return timings if len(timings) == len(models) else []
