"""Fitting a runtime's pipelines into its budgets, and naming the budget that would do when they or an item do not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tightrope.runtime.execution.blueprint import Blueprint, TooLargeToPrepare
from tightrope.runtime.graph.plan import Budget, Plan, RuntimePlan
from tightrope.runtime.models.digests import weight_digests
from tightrope.runtime.planning.estimate import price
from tightrope.runtime.planning.fit import WORK, Request, fit, leanest, most_lanes
from tightrope.runtime.preparing.jobs import Cut
from tightrope.schemas.errors import BudgetError, TightropeError
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import Type
from tightrope.schemas.units import MiB, format_size

_JITTER_BYTES = 2 * MiB  # The floor is measured, and differs a little from one process to the next.
_ENGINE_BYTES = 32 * MiB  # A guess at what starting an engine adds, used only to skip preparing in vain.
_ROUNDS = 8
_WIDE_WINDOW = 6


def with_margin(nbytes: int, place: str) -> int:
    """A budget to name in a message, which must work when pasted back."""
    return nbytes + _JITTER_BYTES + -nbytes % MiB if place == HOST else nbytes


def choose_layout(
    blueprints: Sequence[Blueprint],
    capacities: Mapping[str, int],
    room: Callable[[], int],
    start: Callable[[], Mapping[str, Budget]],
) -> RuntimePlan:
    """Whole models if they can all stay loaded; or else the large ones cut, if that leaves room; or else all.

    `start` loads the engines and measures the floors. It is put off, so that preparing has that memory too.
    """
    could_stay = all(_could_stay(blueprints, place, capacity, room) for place, capacity in capacities.items())
    coarser = [Cut.NONE] * could_stay + [Cut.LARGE] * any(each.has_middling_models() for each in blueprints)
    fallback = None
    for level in coarser if coarser and not _share_weights(blueprints) else ():
        with suppress(TooLargeToPrepare):
            layout = fit([each.request(cut=level, room=room) for each in blueprints], start())
            if layout and _is_roomy(layout, may_swap=level is Cut.LARGE):
                return layout
            fallback = layout or fallback
    cut = [each.request(cut=Cut.ALL, room=room) for each in blueprints]
    budgets = start()
    if layout := fit(cut, budgets) or fallback:
        return layout
    lean = leanest(cut, budgets)
    place = next(place for place, budget in budgets.items() if lean.committed(place) > budget.capacity)
    smallest = with_margin(lean.committed(place), place)
    where = "" if place == HOST else f" on {place}"
    what = "this pipeline" if len(blueprints) == 1 else f"these {len(blueprints)} pipelines"
    message = f"{format_size(budgets[place].capacity)}{where} is too little for {what}"
    raise BudgetError(f"{message}; the smallest budget that works is {format_size(smallest)}", smallest, place)


def _is_roomy(layout: RuntimePlan, *, may_swap: bool) -> bool:
    stays = layout.resident >= layout.budgets.keys()
    swaps_cheaply = may_swap and all(plan.pace.window >= _WIDE_WINDOW for plan in layout.plans)
    return (stays or swaps_cheaply) and layout.lanes == most_lanes(_requests_in(layout))


def _requests_in(layout: RuntimePlan) -> list[Request]:
    return [Request(each.priced, each.threads) for each in layout.plans]


def _could_stay(blueprints: Sequence[Blueprint], place: str, capacity: int, room: Callable[[], int]) -> bool:
    weights = {digest: nbytes for each in blueprints for digest, nbytes in each.weight_bytes(place).items()}
    return sum(weights.values()) <= (room() - _ENGINE_BYTES if place == HOST else capacity)


def _share_weights(blueprints: Sequence[Blueprint]) -> bool:
    """Different models with weights in common are better cut, since they then have segments in common."""
    files = {digest: file for each in blueprints for digest, file in each.shareable().items()}
    each_own = [weight_digests(file, digest) for digest, file in files.items()] if len(files) > 1 else []
    return sum(map(len, each_own)) > len(frozenset().union(*each_own))


def item_need(plan: Plan, item: Mapping[str, Type], budgets: Mapping[str, Budget], place: str) -> int:
    """What an item with inputs of these types needs when it is alone, besides the fixed bytes that cannot give way."""
    priced = price(plan.graph, lambda model, _: plan.priced.facts[model], item)
    alone = leanest([Request(priced, 1)], budgets)
    return alone.committed(place) - firm_bytes(alone, place)


def firm_bytes(layout: RuntimePlan, place: str) -> int:
    return sum(layout.fixed[place].values()) - layout.fixed[place].get(WORK, 0)


def refuse_item(
    layout: RuntimePlan, plan: Plan, place: str, seen_need: int, inputs: Mapping[str, object]
) -> BudgetError:
    """`seen_need` is what the item had asked for when it was stopped. Later steps may need more."""
    need, advice = seen_need, ""
    with suppress(TightropeError):
        kinds = plan.graph.input_kinds
        item = {name: kind.peek(inputs[name]) for name, kind in kinds.items()}
        advice = next(filter(None, (kind.advice_for_large(item[name]) for name, kind in kinds.items())), "")
        need = max(need, item_need(plan, item, layout.budgets, place))
    wanted = firm_bytes(layout, place) + need
    if layout.budgets[place].shares_ram and wanted <= layout.budgets[place].capacity:
        # The host is the limit, and a device gets only a share of what is spare there.
        place, need = HOST, len(layout.budgets) * (wanted - layout.committed(place))
        need += layout.committed(HOST) - firm_bytes(layout, HOST)
    requests = _requests_in(layout)
    smallest = firm_bytes(layout, place) + need
    for _ in range(_ROUNDS):  # A larger budget is laid out differently, and may hold more back.
        budget = replace(layout.budgets[place], capacity=with_margin(smallest, place))
        larger = fit(requests, {**layout.budgets, place: budget}) or layout
        if firm_bytes(larger, place) + need <= smallest:
            break
        smallest = firm_bytes(larger, place) + need
    smallest = with_margin(smallest, place)
    where = "" if place == HOST else f" on {place}"
    hint = f"; {advice}" if advice else ""
    have = format_size(layout.budgets[place].capacity)
    message = f"this item is too large for {have}{where}: it needs a budget of {format_size(smallest)}{hint}"
    return BudgetError(message, smallest, place)
