"""Which of a decoder's outputs go straight into its cache, and so take no memory of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tightrope.runtime.graph.steps import Graph, Infer
from tightrope.schemas.facts import HOST, RunSizes
from tightrope.schemas.types import TensorType


def outputs_in_place(graph: Graph, step: Infer) -> tuple[Mapping[int, str], ...]:
    """Give, for each segment, the cache's tensors that it may overwrite, by the index of the output that does so.

    A past that a later segment still reads is overwritten only when the whole model has run.
    """
    segments = graph.facts[step.model].segments
    if step.cache is None or graph.placements[step.model].tensor_place != HOST:
        return ({},) * len(segments)
    last_read = {name: index for index, segment in enumerate(segments) for name in segment.inputs}
    past_of = {present: past for past, present in step.cache.present.items()}
    return tuple(
        {
            position: past_of[name]
            for position, name in enumerate(segment.outputs)
            if name in past_of and last_read.get(past_of[name], 0) <= index
        }
        for index, segment in enumerate(segments)
    )


def run_sizes(graph: Graph, step: Infer, inputs: Mapping[str, TensorType]) -> RunSizes:
    """Give the sizes of a step's run on these inputs.

    What a decoder carries between segments leaves out its cache and its other inputs, such as an encoder's keys and
    values, since those are counted as values.
    """
    facts = graph.facts[step.model]
    run = facts.sizes_for(inputs)
    if step.cache is None:
        return run
    last_read = {name: index for index, segment in enumerate(facts.segments) for name in segment.inputs}
    carry_bytes, in_cache = [], 0
    for index, overwritten in enumerate(outputs_in_place(graph, step)):
        in_cache += sum(run.output_bytes.get(step.cache.present[past], 0) for past in overwritten.values())
        still_to_read = sum(kind.nbytes for name, kind in inputs.items() if last_read.get(name, 0) > index)
        carry_bytes.append(max(0, run.carry_bytes[index] - in_cache - still_to_read))
    return replace(run, carry_bytes=tuple(carry_bytes))
