"""The one way from a pipeline's spec to a verified plan. Read this file first.

    parse -> inspect -> check -> precision -> place -> prepare -> plan -> verify -> run

Parsing has been done by pipelines/loading, and running is execution/. Stages that read files, ask engines or start
child processes give frozen data to the stages in checking/ and planning/, which do none of those things.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from tightrope.runtime import cache
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.build_graph import Files, check
from tightrope.runtime.execution.executor import Executor
from tightrope.runtime.fingerprint import content_of
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.steps import Cut, Graph
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.cuts import best_of, cuts_to_try, is_good_enough
from tightrope.runtime.planning.fit import fit
from tightrope.runtime.planning.lower import lower
from tightrope.runtime.planning.place import place
from tightrope.runtime.planning.refusals import pipelines_refusal
from tightrope.runtime.planning.schedule import schedule
from tightrope.runtime.planning.verify import verify
from tightrope.runtime.preparing.device_probe import check_places, find_candidates
from tightrope.runtime.preparing.precision.stage import (
    PrecisionRequest,
    choice_key,
    precision_request,
    remember_variants,
    remembered_variants,
    with_variants,
)
from tightrope.runtime.preparing.precision.variants import Variant
from tightrope.runtime.preparing.stage import prepare_graphs, share_weights, with_model_files, with_strips
from tightrope.runtime.system.cores import checked_cores
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.document import Document
from tightrope.schemas.facts import HOST

Folder = str | os.PathLike[str] | None

_log = logging.getLogger("tightrope")


def compile_pipelines(
    documents: Sequence[Document], given: ModelDefaults, calibrate: Folder, executor: Executor, backends: BackendTable
) -> RuntimePlan:
    """Give a verified plan for the executor's pipelines and then these, or raise an error that says what would work.

    They are planned together, so that a refusal names one budget for all. The others keep running meanwhile.
    """
    graphs = [pipeline.graph for pipeline in executor.pipelines]
    for document in documents:
        defaults = replace(given, devices=document.spec.devices, folder=document.folder)

        # Inspect and check: read the models' signatures and the ops' files, then the wiring and the types.
        with executor.hosting_children():
            files = Files()
            graph = replace(check(document, files, executor.require_room), files=tuple(files.found))
            request = precision_request(graph, defaults)

        # Precision: choose the file and the engine for each model that asks for int8, bf16 or fastest.
        variants = _chosen_variants(request, document, calibrate, executor, backends)

        # Place: choose a device for each model, move small ops there, add copies, and put the steps in order.
        with executor.hosting_children():
            graph = with_variants(request, variants)
            graph = place(graph, defaults, find_candidates(graph, defaults, backends, executor.memory.stated))
            graphs.append(_ready_to_prepare(schedule(add_copies(lower(graph))), defaults, backends))

    with executor.hosting_children():
        check_places(executor.memory.stated, backends.values(), (engine for engine, _ in list(backends)))
        cuts = cuts_to_try(graphs, executor.memory.room_for_weights())
        if len(cuts) > 1 and share_weights(graphs):
            cuts = [Cut.ALL]
    return _prepare_and_plan(graphs, cuts, executor, backends)


def _ready_to_prepare(graph: Graph, defaults: ModelDefaults, backends: BackendTable) -> Graph:
    """Give a placed graph its threads and its models' digests, and tell each backend what is coming to it."""
    threads = defaults.stated_threads or usable_cores()
    graph = with_model_files(replace(graph, threads=threads, cores=checked_cores(defaults.cpu.cores)))
    for placement in graph.placements.values():
        backends[placement.backend].expect(placement.settings)
    return graph


def _prepare_and_plan(
    graphs: Sequence[Graph], cuts: Sequence[Cut], executor: Executor, backends: BackendTable
) -> RuntimePlan:
    """Give a verified plan with the first of the cuts that is good enough, or else with the best."""
    plans = []
    for cut in cuts:
        # Prepare: cut, optimise and measure each model in a child process, unless the cache has it.
        with executor.hosting_children():
            prepared = prepare_graphs(graphs, cut, backends)
            if prepared is None:
                continue
            room = executor.memory.room_for_weights().get(HOST)
            graphs = prepared if room is None else [with_strips(graph, room, backends) for graph in prepared]

        # Plan: choose lanes, windows and what stays loaded. The engines start only now, so children had their memory.
        plans.append(fit(graphs, executor.start(graphs, backends)))
        if is_good_enough(plans[-1], cut):
            break

    if not any(plan.fits() for plan in plans):  # The last resort is to run in strips all that gains from it.
        with executor.hosting_children():
            graphs = [with_strips(graph, 0, backends) for graph in graphs]
        plans.append(fit(graphs, executor.start(graphs, backends)))

    plan = best_of(plans)
    if not plan.fits():
        raise pipelines_refusal(plan)
    verify(plan)
    return plan


def _chosen_variants(
    request: PrecisionRequest, document: Document, calibrate: Folder, executor: Executor, backends: BackendTable
) -> dict[str, Variant]:
    """Give the variants from the cache, or else choose them, on what the calibration items feed to each model."""
    if not request.wanted and calibrate is None:
        return {}
    from tightrope.runtime.preparing.precision.calibration_folder import calibration_in

    calibration = None if calibrate is None else calibration_in(calibrate, document.spec.inputs)
    if not request.wanted:
        _log.warning("the calibration folder is not used, since no model on the CPU is in int8, bf16 or fastest")
        return {}
    with executor.hosting_children():
        files_digest = calibration.digest() if calibration else None
        key = choice_key(request, content_of(document, request.graph), executor.memory.stated, files_digest)
    if remembered := remembered_variants(key):
        return remembered

    # These are imported only now, since a run that finds its choice in the cache should not pay for them.
    from tightrope.runtime.calibrating import RecordedInputs, record, recording_graph
    from tightrope.runtime.judging import judged_variants
    from tightrope.runtime.preparing.precision.choosing import choose_variants

    defaults = request.defaults

    def plan_trial(graph: Graph, trim: Callable[[Graph], Graph]) -> RuntimePlan:
        with executor.hosting_children():
            graph = place(graph, defaults, find_candidates(graph, defaults, backends, executor.memory.stated))
            graph = _ready_to_prepare(trim(graph), defaults, backends)
        # The cut is the same under any budget, so that the samples are too, down to their rounding.
        others = [pipeline.graph for pipeline in executor.pipelines]
        return _prepare_and_plan([*others, graph], [Cut.ALL], executor, backends)

    variants = judged_variants(request, calibration, document, executor, plan_trial)
    request = replace(
        request, wanted={model: asked for model, asked in request.wanted.items() if model not in variants}
    )
    with cache.scratch_folder("samples") as scratch:
        samples = None
        if calibration and request.wanted:
            recording = RecordedInputs(request.wanted, scratch)
            plan = plan_trial(request.graph, lambda placed: recording_graph(placed, recording))
            record(recording, calibration.items(), plan, document, executor)
            samples = recording.samples()
        with executor.hosting_children():
            variants |= choose_variants(request, samples, scratch)
    remember_variants(key, variants)
    return variants
