"""What the models' timings say about lanes, cores and batches. Only a clear result overrides a default."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tightrope.runtime.planning.estimate import Priced
from tightrope.schemas.facts import Scaling

_CLEARLY = 1.3
_LONG_SECONDS = 0.05  # Beside quicker models, the work on the host counts for much, and only lanes share that out.
_NO_GAIN = 1.05


def _timings(pipelines: Sequence[Priced]) -> list[tuple[float, Scaling]]:
    """Of every model, or of none."""
    facts = [each for priced in pipelines for each in priced.facts.values()]
    timings = [(each.seconds, each.timing.scaling) for each in facts if each.timing.scaling]
    return timings if len(timings) == len(facts) else []


def prefers_one_lane(pipelines: Sequence[Priced]) -> bool:
    """Whether items go faster one at a time on all the cores than each on its own."""
    timings = _timings(pipelines)
    shared = sum(seconds / scaling.two_threads for seconds, scaling in timings)
    apart = sum(seconds / scaling.two_lanes for seconds, scaling in timings)
    return shared > _LONG_SECONDS and apart > _CLEARLY * shared


def gains_from_threads(pipelines: Sequence[Priced]) -> bool:
    """Whether a lone item is worth a second set of sessions."""
    timings = _timings(pipelines)
    return not timings or any(each.two_threads > _NO_GAIN for _, each in timings)


def with_best_batches(priced: Priced) -> Priced:
    """A batch that is no faster only takes more memory."""
    models = dict(priced.graph.models)
    for name, facts in priced.facts.items():
        if batch := facts.timing.best_batch:
            models[name] = replace(models[name], spec=models[name].spec.model_copy(update={"batch": batch}))
    return replace(priced, graph=replace(priced.graph, models=models))
