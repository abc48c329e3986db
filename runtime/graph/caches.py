"""Which of a decoder's outputs go straight into its cache, and so take no memory of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tightrope.runtime.graph.steps import Graph, Infer
from tightrope.schemas.facts import HOST, RunSizes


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


def without_cache(graph: Graph, step: Infer, run: RunSizes) -> RunSizes:
    """Leave out of what a run carries between segments all that is in the cache, which is counted as a value."""
    if step.cache is None:
        return run
    carry_bytes, in_cache = [], 0
    for nbytes, overwritten in zip(run.carry_bytes, outputs_in_place(graph, step), strict=True):
        in_cache += sum(run.output_bytes.get(step.cache.present[past], 0) for past in overwritten.values())
        carry_bytes.append(max(0, nbytes - in_cache))
    return replace(run, carry_bytes=tuple(carry_bytes))
