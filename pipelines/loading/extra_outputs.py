"""`--show`: any node's value, as one more output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath
from tightrope.schemas.spec import NodeSpec, Reference

_Includes = dict[KeyPath, Document]


def with_extra_outputs(document: Document, references: Sequence[str]) -> Document:
    """Give a copy of the document that has these references as outputs too, each under its own text."""
    spec = document.spec
    last = next(reversed(spec.nodes))
    outputs = dict(spec.outputs or {last: last})
    added = [reference for reference in references if reference not in outputs]
    if not added:
        return document

    def locate(path: KeyPath) -> str:
        return "--show" if len(path) > 1 and path[0] == "outputs" and path[1] in added else document.locate(path)

    return _with_outputs(replace(document, locate=locate), outputs, {reference: reference for reference in added})


def _with_outputs(document: Document, outputs: Mapping[str, Reference], added: Mapping[str, str]) -> Document:
    nodes, includes = dict(document.spec.nodes), dict(document.includes)
    first_input = next(iter(document.spec.inputs))
    shown = {name: _expose(reference, nodes, ("nodes",), includes, first_input) for name, reference in added.items()}
    spec = document.spec.model_copy(update={"nodes": nodes, "outputs": {**outputs, **shown}})
    return replace(document, spec=spec, includes=includes)


def _expose(reference: str, nodes: dict[str, NodeSpec], path: KeyPath, includes: _Includes, first_input: str) -> str:
    """Give the reference that reads this value from the top level. `first_input` is what the first node reads.

    A node inside a block or an include is read from a twin of that, which is added to `nodes`. A twin runs the work
    again, but leaves every other value as it was.
    """
    name, _, rest = reference.partition(".")
    inner = rest.partition(".")[0]
    node, included = nodes.get(name), includes.get((*path, name))
    if node is None or inner not in (included.spec.nodes if included else node.nodes):
        return reference
    if included and inner in (included.spec.outputs or [next(reversed(included.spec.nodes))]):
        return reference
    candidates = (f"{name}-shown{number}" for number in count(1))
    twin = next(candidate for candidate in candidates if candidate not in nodes)
    if included:
        includes[(*path, twin)] = _with_outputs(included, {}, {"value": rest})
        above = dict(zip(nodes, [first_input, *nodes], strict=False))[name]
        nodes[twin] = node.model_copy(update={"wiring": node.wiring or above, "otherwise": None})
        return f"{twin}.value"
    for where, deeper in list(includes.items()):
        if where[: len(path) + 1] == (*path, name):
            includes[(*path, twin, *where[len(path) + 1 :])] = deeper
    body = dict(node.nodes)
    outputs = {rest: _expose(rest, body, (*path, twin, "nodes"), includes, next(iter(node.carry), node.counter))}
    nodes[twin] = node.model_copy(update={"nodes": body, "outputs": outputs, "otherwise": None})
    return twin
