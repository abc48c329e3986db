"""The order in which a block's nodes can be checked, and the cycles that prevent one."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping
from contextlib import suppress

from tightrope.nodes.conditions.parser import parse_condition
from tightrope.schemas.spec import NodeSpec, Reference, Wiring


def references_in(wiring: Wiring | None) -> list[Reference]:
    """Give the references of an `in`, whichever of its forms it was written in."""
    if wiring is None:
        return []
    if isinstance(wiring, dict):
        return list(wiring.values())
    return wiring if isinstance(wiring, list) else [wiring]


def names_in(*wirings: Wiring | None) -> set[str]:
    """Give the inputs, states and nodes that these references start from."""
    references = (reference for wiring in wirings for reference in references_in(wiring))
    return {reference.partition(".")[0] for reference in references if isinstance(reference, str)}


def _in_condition(condition: str | bool | None) -> list[Reference]:
    with suppress(ValueError):  # Reported when the node is checked.
        return list(parse_condition(condition).references) if isinstance(condition, str) else []
    return []


def names_read(node: NodeSpec) -> set[str]:
    """Give the names outside the node that it mentions."""
    carries = node.carry.values()
    ends = names_in(
        node.outputs, _in_condition(node.keep), _in_condition(node.until), *(carry.next for carry in carries)
    )
    inner = ends.union(*map(names_read, node.nodes.values()))
    outer = names_in(node.wiring, node.otherwise, node.for_each, _in_condition(node.when))
    outer |= names_in(*(carry.initial for carry in carries))
    return outer | (inner - {node.counter, *node.carry, *node.nodes})


def in_order(reads: Mapping[str, set[str]]) -> tuple[list[str], list[list[str]]]:
    """Give the names that can be ordered, and one cycle through each group of names that all read each other."""
    position = {name: index for index, name in enumerate(reads)}
    links = {name: sorted(position.keys() & used, key=position.__getitem__) for name, used in reads.items()}
    if all(position[other] < position[name] for name, used in links.items() for other in used):
        return list(reads), []
    try:
        return list(graphlib.TopologicalSorter(links).static_order()), []
    except graphlib.CycleError:
        cycles = dict(_cycles(links, position))
    in_cycles = set().union(*cycles)
    rest, _ = in_order({name: used for name, used in reads.items() if name not in in_cycles})
    return rest, sorted(cycles.values(), key=lambda cycle: position[cycle[0]])


def _cycles(links: Mapping[str, list[str]], position: Mapping[str, int]) -> Iterator[tuple[frozenset[str], list[str]]]:
    """Give each strongly connected group of names, with a cycle through its first name."""
    # It stays resident at 16 MiB, so only a pipeline that is about to be refused imports it. graphlib sorts the rest.
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph([(name, other) for name, used in links.items() for other in used])
    for group in nx.strongly_connected_components(graph):
        first = min(group, key=position.__getitem__)
        if len(group) > 1 or first in links[first]:
            yield frozenset(group), [edge[0] for edge in nx.find_cycle(graph.subgraph(group), first)]
