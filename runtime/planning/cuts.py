"""Which models to cut: none if all can stay loaded; or else the large ones, if that leaves room; or else all.

Whole models run a little faster, but cut ones can be swapped a segment at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.steps import Cut, Graph
from tightrope.runtime.planning.threads import most_lanes

_WIDE_WINDOW = 6  # With this many items for each load, swapping costs little.


def cuts_to_try(graphs: Sequence[Graph], room_for_weights: Mapping[str, int]) -> list[Cut]:
    """Give the cuts that are worth preparing, coarsest first. `room_for_weights` has the places with a budget."""
    cuts = []
    if all(_weight_bytes(graphs, place) <= room for place, room in room_for_weights.items()):
        cuts.append(Cut.NONE)
    if any(map(_has_large_and_small_models, graphs)):
        cuts.append(Cut.LARGE)
    return [*cuts, Cut.ALL]


def is_good_enough(plan: RuntimePlan, cut: Cut) -> bool:
    """Say whether the plan fits so well that no finer cut could run faster."""
    if not plan.fits() or plan.lanes < most_lanes([pipeline.graph for pipeline in plan.plans]):
        return False
    if plan.resident >= plan.budgets.keys():
        return True
    return cut is Cut.LARGE and all(pipeline.batch_sizes.window >= _WIDE_WINDOW for pipeline in plan.plans)


def best_of(plans: Sequence[RuntimePlan]) -> RuntimePlan:
    """Give the last plan that fits, which has the finest cut. If none does, give the last, which needs least."""
    fitting = [plan for plan in plans if plan.fits()]
    return fitting[-1] if fitting else plans[-1]


def _weight_bytes(graphs: Sequence[Graph], place: str) -> int:
    """Give the weights that the models' files declare, counting a model that is used twice once."""
    by_digest = {}
    for graph in graphs:
        for model, placement in graph.placements.items():
            if placement.place == place:
                by_digest[graph.digests[model]] = graph.models[model].source.signature.weight_bytes
    return sum(by_digest.values())


def _has_large_and_small_models(graph: Graph) -> bool:
    """Say whether cutting only the large models differs both from cutting all and from cutting none."""
    uses = [graph.models[model] for model in graph.placements]
    return 0 < sum(map(Cut.LARGE.applies_to, uses)) < sum(map(Cut.ALL.applies_to, uses))
