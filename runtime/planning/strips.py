"""Which models to run in strips: those whose feature maps do not fit the budget, or may not.

Where the pipeline leaves the size of a model's input open, it is made ready for strips under any stated budget. Then
a larger budget never runs less than a smaller one, and an item that fits is still run in one piece.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tightrope.runtime.graph.steps import Graph, Infer, slots_used
from tightrope.runtime.graph.walk import walk, with_body
from tightrope.runtime.planning.estimate import estimate_sizes
from tightrope.schemas.facts import ModelFacts
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import MiB

_WORTH_STRIPS_BYTES = 24 * MiB
_WORTH_BEING_READY_BYTES = 64 * MiB  # What a large input of an open size must take.
_LEAST_GAIN = 0.9
_SHORTEST_SIDE = 16  # A shorter axis is taken for channels or the like.
_LARGE_TOKENS, _LARGE_SAMPLES, _LARGE_FRAMES, _LARGE_PICTURE_SIDE, _LARGE_VOLUME_SIDE = 512, 480_000, 3000, 1024, 256


def models_for_strips(graph: Graph, room_bytes: int) -> list[str]:
    """Name the models that should be prepared in strips when weights and feature maps have this much room."""
    wanted = []
    for model, (inputs, is_open) in _largest_inputs(graph).items():
        facts = graph.facts[model]
        if model in graph.facts_in_strips or not facts.can_use_strips or graph.models[model].spec.variant == "whole":
            continue
        need = _feature_bytes(facts, inputs)
        room = room_bytes - min(segment.weight_bytes for segment in facts.segments)
        if need > (min(_WORTH_BEING_READY_BYTES, room) if is_open else room) and need > _WORTH_STRIPS_BYTES:
            wanted.append(model)
    return wanted


def gains_from_strips(graph: Graph, model: str, in_strips: ModelFacts) -> bool:
    """Say whether the model needs clearly less in strips than as the graph has it."""
    inputs, _ = _largest_inputs(graph)[model]
    return _feature_bytes(in_strips, inputs) < _LEAST_GAIN * _feature_bytes(graph.facts[model], inputs)


def outputs_read(graph: Graph, model: str) -> tuple[str, ...]:
    """Name the model's outputs that some step reads, or that the pipeline gives."""
    steps = list(walk(graph.steps))
    ends = [*graph.ends, *(read for body in filter(None, map(with_body, steps)) for read in body.ends)]
    used = {slot for step in steps for slot in slots_used(step)} | {read.slot for read in ends}
    runs = [step for step in steps if isinstance(step, Infer) and step.model == model]
    return tuple(sorted({name for step in runs for name, slot in step.outputs.items() if slot in used}))


def _feature_bytes(facts: ModelFacts, inputs: Mapping[str, TensorType]) -> int:
    """Give what a run needs besides weights: its work, and the tensors on both sides of a segment."""
    run = facts.sizes_for(inputs)
    return run.work_bytes + max(run.most_alive(index) + scratch for index, scratch in enumerate(run.scratch_bytes))


def _largest_inputs(graph: Graph) -> dict[str, tuple[Mapping[str, TensorType], bool]]:
    """Give the inputs to judge each model by, and whether they are large examples of an open size."""
    sizes = estimate_sizes(graph)
    found: dict[str, tuple[Mapping[str, TensorType], bool]] = {}
    for step in walk(graph.steps):
        if isinstance(step, Infer) and not step.cache:  # A decoder sees a few tokens at a time.
            planned = sizes.model_inputs[step.writes[0]]
            large = _enlarged(graph.facts[step.model], planned) if step.model in sizes.open_models else planned
            if step.model not in found or _total_bytes(large) > _total_bytes(found[step.model][0]):
                found[step.model] = large, large != planned
    return found


def _total_bytes(inputs: Mapping[str, TensorType]) -> int:
    return sum(kind.nbytes for kind in inputs.values())


def _enlarged(facts: ModelFacts, inputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """Give a long text, half a minute of sound or a megapixel, by the number of free sides that an input has."""
    axes = [axis for axis in facts.growth.axes if axis.usual_size >= _SHORTEST_SIDE] if facts.growth else []
    side_counts = Counter(axis.input for axis in axes)
    enlarged = dict(inputs)
    for axis in axes:
        kind = enlarged[axis.input]
        shape = list(kind.shape or ())
        shape[axis.index] = max(axis.usual_size, _large_side(kind, side_counts[axis.input]))
        enlarged[axis.input] = TensorType(kind.dtype, tuple(shape))
    return enlarged


def _large_side(kind: TensorType, side_count: int) -> int:
    if side_count > 1:
        return _LARGE_PICTURE_SIDE if side_count == 2 else _LARGE_VOLUME_SIDE
    if kind.dtype in ("int32", "int64"):
        return _LARGE_TOKENS
    other_entries = sum(size is not None and size > 2 for size in kind.shape or ()) > 1
    return _LARGE_FRAMES if other_entries else _LARGE_SAMPLES
