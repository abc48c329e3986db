"""Names the budget that would do, when pipelines or a single item do not fit the one that was stated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightrope.runtime.graph.plan import WORK, Budget, Plan, RuntimePlan
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.planning.estimate import estimate_sizes
from tightrope.runtime.planning.fit import fit, leanest
from tightrope.schemas.errors import BudgetError
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import PhotoType, Type
from tightrope.schemas.units import MiB, format_size

_JITTER_BYTES = 2 * MiB  # The floor is measured, and differs a little from one process to the next.
_MOST_ROUNDS = 8
_MOST_ASSUMPTIONS_NAMED = 3


def smallest_budgets(graphs: Sequence[Graph], budgets: Mapping[str, Budget]) -> dict[str, int]:
    """Give, for each place, the least that runs these pipelines on an ordinary item."""
    lean = leanest(graphs, [estimate_sizes(graph) for graph in graphs], budgets)
    return {place: _smallest_budget(lean, place) for place in budgets}


def pipelines_refusal(lean: RuntimePlan) -> BudgetError:
    """Explain why even this plan, which needs least, does not fit."""
    place = next(place for place, budget in lean.budgets.items() if lean.committed(place) > budget.capacity)
    smallest = _smallest_budget(lean, place)
    what = "this pipeline" if len(lean.plans) == 1 else f"these {len(lean.plans)} pipelines"
    too_little = f"{_stated(lean, place)} is too little for {what}{_assumptions(lean)}"
    return BudgetError.around_figure(f"{too_little}; the smallest budget that works is ", smallest, place=place)


def preparing_refusal(capacity: int, doing: str, missing_bytes: int) -> BudgetError:
    """Name the budget under which a child process, which was `doing` something, would have had enough memory."""
    smallest = _with_margin(capacity + missing_bytes, HOST)
    message = f"{format_size(capacity)} is too little for {doing}: that needs a budget of {format_size(smallest)}"
    return BudgetError(f"{message}, or `tightrope prepare` beforehand with no budget", smallest)


def item_need(plan: Plan, item: Mapping[str, Type], budgets: Mapping[str, Budget], place: str) -> int:
    """Give what an item with inputs of these types needs when it is alone, besides the plan's firm bytes."""
    graph = replace(plan.graph, threads=1)
    alone = leanest([graph], [estimate_sizes(graph, item)], budgets)
    return alone.committed(place) - alone.firm_bytes(place)


def item_refusal(whole: RuntimePlan, place: str, need: int, advice: str) -> BudgetError:
    """Name the budget under which an item gets `need` bytes in `place`, besides the plan's firm bytes."""
    smallest, place = _budget_that_leaves(whole, place, need)
    message = f"this item is too large for {_stated(whole, place)}: it needs a budget of "
    return BudgetError.around_figure(message, smallest, f"; {advice}" if advice else "", place)


def stream_refusal(whole: RuntimePlan, place: str, nbytes: int) -> BudgetError:
    """Name the budget under which streams can hold `nbytes` more than the plan counts, and an item can still run."""
    least = max(plan.least.get(place, 0) for plan in whole.plans)
    smallest, place = _budget_that_leaves(whole, place, nbytes + least + whole.fixed[place].get(WORK, 0))
    message = f"{_stated(whole, place)} has no room for the state of another stream"
    return BudgetError.around_figure(f"{message}; close one, or state a budget of ", smallest, place=place)


def _budget_that_leaves(whole: RuntimePlan, place: str, need: int) -> tuple[int, str]:
    """Give the least budget whose plan leaves `need` bytes beyond its firm ones, and the place that it is for."""
    wanted = whole.firm_bytes(place) + need
    if whole.budgets[place].shares_ram and wanted <= whole.budgets[place].capacity:
        # The host is the limit, and a device gets only a share of what is spare there.
        need = len(whole.budgets) * (wanted - whole.committed(place))
        need += whole.committed(HOST) - whole.firm_bytes(HOST)
        place = HOST
    graphs = [plan.graph for plan in whole.plans]
    smallest = whole.firm_bytes(place) + need
    for _ in range(_MOST_ROUNDS):  # A larger budget is planned differently, and may hold more back.
        budget = replace(whole.budgets[place], capacity=_with_margin(smallest, place))
        larger = fit(graphs, {**whole.budgets, place: budget})
        if larger.firm_bytes(place) + need <= smallest:
            break
        smallest = larger.firm_bytes(place) + need
    return _with_margin(smallest, place), place


def _smallest_budget(lean: RuntimePlan, place: str) -> int:
    return _with_margin(max(lean.committed(place), lean.budgets[place].start_up_peak), place)


def _with_margin(nbytes: int, place: str) -> int:
    """Round a need up to a figure that works when it is pasted back as the budget."""
    if place != HOST:
        return nbytes
    return nbytes + _JITTER_BYTES + -nbytes % MiB


def _stated(plan: RuntimePlan, place: str) -> str:
    size = format_size(plan.budgets[place].capacity)
    return size if place == HOST else f"{size} on {place}"


def _assumptions(plan: RuntimePlan) -> str:
    """Say which sizes the plan had to assume, and how to state smaller ones."""
    assumed = {name: kind for pipeline in plan.plans for name, kind in pipeline.sizes.assumed.items()}
    photos = [kind for kind in assumed.values() if isinstance(kind, PhotoType)]
    if photos:
        size = f"{photos[0].width}x{photos[0].height}"
        return f", planned for an image of {size} (`max_pixels` on the input states another size)"
    if assumed:
        sizes = [f"{name} as {kind}" for name, kind in assumed.items()][:_MOST_ASSUMPTIONS_NAMED]
        return f", planned for {' and '.join(sizes)} (the model's `shapes` states another size)"
    return ""
