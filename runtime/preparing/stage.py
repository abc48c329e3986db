"""The prepare stage of compile.py: it gives every model of a graph its facts, from the cache or from a child."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.graph.steps import SEGMENT_BYTES, Cut, Graph
from tightrope.runtime.models.digests import weight_digests
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.planning.estimate import Probes, probes_wanted
from tightrope.runtime.planning.strips import gains_from_strips, models_for_strips, outputs_read
from tightrope.runtime.preparing.facts import cached_facts, prepare, prepare_together
from tightrope.runtime.preparing.jobs import batching_of, job_for
from tightrope.runtime.preparing.timing import timing_of
from tightrope.runtime.system.child import LEAST_ROOM_BYTES, ChildOutOfMemory, room_for_child
from tightrope.runtime.system.memory import usable_bytes
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import HOST, ONNX_TEXT, Job, ModelFacts, ModelFile
from tightrope.schemas.units import MiB, format_size

_DRIVER_BYTES = 128 * MiB  # What reaching a device adds to a child.
_COPIES_WHILE_PREPARING = 3  # The weights as given, optimised and packed.
_ROOM_TO_TRY_AGAIN = 170 * MiB  # If a whole model does not fit after all, it is cut with the engines already loaded.

_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class _Request:
    """One model to prepare."""

    backend: Backend
    job: Job
    digest: str
    child_bytes: int  # About what its child will take, or 0 if it needs none.
    is_on_host: bool
    could_be_cut: bool  # It is asked for whole, and a finer cut would need less memory.


def with_model_files(graph: Graph) -> Graph:
    """Write the ops that were lowered to files in the cache, and give the graph with every model's digest."""
    models = dict(graph.models)
    for name, use in graph.models.items():
        if use.is_lowered:
            models[name] = replace(use, source=replace(use.source, file=_written(use.source.file)))
    digests = {name: content_digest(models[name].source) for name in graph.placements}
    return replace(graph, models=models, digests=digests)


def share_weights(graphs: Sequence[Graph]) -> bool:
    """Say whether different models have weights in common. If they are cut, they then have segments in common."""
    files = {}
    for graph in graphs:
        for model, digest in graph.digests.items():
            use = graph.models[model]
            if Cut.ALL.applies_to(use) and use.source.engine == DEFAULT_ENGINE and use.source.file.path:
                files[digest] = use.source.file
    if len(files) < 2:
        return False
    by_model = [weight_digests(file, digest) for digest, file in files.items()]
    return sum(map(len, by_model)) > len(frozenset().union(*by_model))


def prepare_graphs(graphs: Sequence[Graph], cut: Cut, backends: BackendTable) -> list[Graph] | None:
    """Give the graphs with facts for `cut`, or None if a model that could be cut is too large to prepare whole."""
    prepared = []
    for graph in graphs:
        with_facts = _prepare_graph(graph, cut, backends)
        if with_facts is None:
            return None
        prepared.append(with_facts)
    return prepared


def _prepare_graph(graph: Graph, cut: Cut, backends: BackendTable) -> Graph | None:
    facts = {**graph.facts_by_cut.get(cut, {}), **graph.facts_in_strips}
    while wanted := probes_wanted(graph, facts):
        requests = {model: _request(graph, model, probes, cut, backends) for model, probes in wanted.items()}
        measured = {model: _cached(request) for model, request in requests.items()}
        missing = [request for model, request in requests.items() if measured[model] is None]
        if any(_is_too_large(request) for request in missing):
            return None
        _prepare_several_at_once(missing, graph.threads)
        for model, request in requests.items():
            try:
                found = measured[model] or _cached(request) or _prepare(request)
            except ChildOutOfMemory:
                if request.could_be_cut:
                    return None
                raise
            facts[model] = _completed(graph, model, _timed(graph, model, request, found))
    return graph.with_facts(cut, facts)


def already_prepared(graph: Graph, cut: Cut, backends: BackendTable) -> Graph | None:
    """Give the graph with facts for `cut` if they are at hand or in the cache. It prepares nothing."""
    facts = {model: known for model, known in graph.facts.items() if not cut.applies_to(graph.models[model])}
    facts |= {**graph.facts_by_cut.get(cut, {}), **graph.facts_in_strips}
    while wanted := probes_wanted(graph, facts):
        for model, probes in wanted.items():
            found = _cached(_request(graph, model, probes, cut, backends))
            if found is None:
                return None
            facts[model] = found
    return graph.with_facts(cut, facts)


def with_strips(graph: Graph, room_bytes: int, backends: BackendTable, *, may_prepare: bool = True) -> Graph:
    """Give a prepared graph with its models in strips, where their feature maps need that to fit in `room_bytes`."""
    for model in models_for_strips(graph, room_bytes):
        others = {name: facts for name, facts in graph.facts.items() if name != model}
        request = _request(graph, model, probes_wanted(graph, others)[model], Cut.ALL, backends)
        job = replace(request.job, segment_bytes=SEGMENT_BYTES, strips_for=outputs_read(graph, model))
        request = replace(request, job=job)
        try:
            found = _cached(request) or (_prepare(request) if may_prepare else None)
        except (ChildOutOfMemory, PipelineError) as error:
            _log.debug("%s cannot run in strips: %s", model, error)
            continue
        if found and gains_from_strips(graph, model, found):
            facts = {model: _completed(graph, model, replace(found, timing=graph.facts[model].timing))}
            graph = replace(graph, facts={**graph.facts, **facts}, facts_in_strips={**graph.facts_in_strips, **facts})
    return graph


def _written(file: ModelFile) -> ModelFile:
    text = file.data or b""
    key, name = hashlib.sha256(text).hexdigest()[:32], f"model{ONNX_TEXT}"
    with cache.building("ops", key, file.label) as draft:
        if draft:
            (draft / name).write_bytes(text)
    return ModelFile(file.label, cache.folder_of("ops", key) / name)


def _request(graph: Graph, model: str, probes: Probes, cut: Cut, backends: BackendTable) -> _Request:
    use, placement = graph.models[model], graph.placements[model]
    backend, job = backends[placement.backend], job_for(use, placement.settings, probes, cut)
    child_bytes = 0
    if backend.needs_child:
        weights_in_hand = job.segment_bytes or use.source.signature.weight_bytes
        child_bytes = LEAST_ROOM_BYTES + _COPIES_WHILE_PREPARING * weights_in_hand
        child_bytes += 0 if placement.place == HOST else _DRIVER_BYTES
    could_be_cut = Cut.ALL.applies_to(use) and not cut.applies_to(use)
    return _Request(backend, job, graph.digests[model], child_bytes, placement.place == HOST, could_be_cut)


def _room() -> int:
    room = room_for_child()
    return usable_bytes() if room is None else room


def _cached(request: _Request) -> ModelFacts | None:
    return cached_facts(request.backend, request.job, request.digest)


def _is_too_large(request: _Request) -> bool:
    if not (request.could_be_cut and request.child_bytes):
        return False
    return max(request.child_bytes, _ROOM_TO_TRY_AGAIN) > _room()


def _prepare_several_at_once(requests: Sequence[_Request], threads: int) -> None:
    """Fill the cache from several children, if they fit together with room to spare."""
    suitable = [request for request in requests if request.child_bytes and request.is_on_host and request.job.file.path]
    if len(suitable) < 2:
        return
    room = _room()
    at_once = min(threads, room // (2 * max(request.child_bytes for request in suitable)))
    if at_once > 1:
        prepare_together([(request.backend, request.job, request.digest) for request in suitable], at_once, room)


def _prepare(request: _Request) -> ModelFacts:
    if request.child_bytes and _room() < LEAST_ROOM_BYTES:
        _log.warning(
            "preparing may pass the budget by about %s, this once; `tightrope prepare` can do it beforehand",
            format_size(request.child_bytes - _room()),
        )
    try:
        return prepare(request.backend, request.job, request.digest, may_be_frugal=not request.could_be_cut)
    except ChildOutOfMemory as error:
        if request.is_on_host:
            raise
        raise ChildOutOfMemory(error.doing, error.room_bytes, max(error.needed_bytes, request.child_bytes)) from None


def _timed(graph: Graph, model: str, request: _Request, facts: ModelFacts) -> ModelFacts:
    if graph.placements[model].backend != (DEFAULT_ENGINE, "cpu"):
        return facts
    timing = timing_of(request.backend, request.job, facts, batching_of(graph.models[model]), _room)
    return replace(facts, timing=timing)


def _completed(graph: Graph, model: str, facts: ModelFacts) -> ModelFacts:
    """Add what the precision stage decided, before the engine saw the model."""
    use = graph.models[model]
    return replace(facts, precision=use.precision or facts.precision, notes=(*use.notes, *facts.notes))
