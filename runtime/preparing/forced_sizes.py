"""Finds the sizes that a model's weights force on axes that its file declares to be free.

Exporters often leave every axis open, although the first layer takes one number of channels, and a table of positions
one length. No everyday guess meets those, so they are read off the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from onnx import GraphProto

from tightrope.runtime.preparing.probes import AxisGuess, FreeAxis
from tightrope.schemas.facts import Probe

_MOST_TRIES = 96  # Each costs one inference of shapes.
_STRIDES = (1, 2, 4)  # By how much the first layers may shorten a sequence.
_MOST_EXTRA_TOKENS = 2  # A table of a picture's positions may also hold a class token or two.


def forced_probes(
    graph: GraphProto, guess: AxisGuess, is_accepted: Callable[[Mapping[str, Probe]], bool]
) -> dict[str, Probe] | None:
    """Give inputs that the model accepts, with the forced axes marked as fixed, or None."""
    for forced in islice(_suggested_sizes(graph, guess), _MOST_TRIES):
        probes = guess.probes_at(tuple(forced.get(axis, axis.planned) for axis in guess.axes))
        if is_accepted(probes):
            return {name: _with_fixed(probe, name, forced) for name, probe in probes.items()}
    return None


def _suggested_sizes(graph: GraphProto, guess: AxisGuess) -> Iterator[dict[FreeAxis, int]]:
    """Take each axis in turn, or none, to be the channels, and the others to be sides of one length."""
    shapes = {weight.name: tuple(weight.dims) for weight in graph.initializer}
    first_layer = _first_layer(graph, shapes)
    if first_layer is None:
        return
    channels, patch = first_layer
    free = [axis for axis in guess.axes if not axis.is_batch]
    for axis in free:
        yield {axis: channels}
    for side in _table_sides(graph, shapes, patch):
        sides = dict.fromkeys(free, side)
        yield sides
        for axis in free:
            yield sides | {axis: channels}


def _first_layer(graph: GraphProto, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int] | None:
    """Give the number of channels that the first layer with weights takes, and the width of its kernel."""
    for node in graph.node:
        shape = shapes.get(node.input[1], ()) if len(node.input) > 1 else ()
        if node.op_type == "Conv" and shape:
            groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
            return shape[1] * groups, shape[-1]
        if node.op_type == "MatMul" and len(shape) == 2:
            return shape[0], 1
    return None


def _table_sides(graph: GraphProto, shapes: Mapping[str, tuple[int, ...]], patch: int) -> list[int]:
    """Give the sides that would suit each table that is added to the features, as a table of positions is."""
    sides = []
    for node in graph.node:
        tables = [shapes[name] for name in node.input if node.op_type == "Add" and len(shapes.get(name, ())) > 1]
        for table in tables:
            positions = table[-2]
            patches_a_side = math.isqrt(positions)
            if positions - patches_a_side**2 <= _MOST_EXTRA_TOKENS:
                sides.append(patches_a_side * patch)
            sides += [positions * stride for stride in _STRIDES]
    return list(dict.fromkeys(sides))


def _with_fixed(probe: Probe, name: str, forced: Iterable[FreeAxis]) -> Probe:
    indices = {index for axis in forced for owner, index in axis.positions if owner == name}
    return replace(probe, fixed_axes=tuple(sorted(indices | set(probe.fixed_axes))))
