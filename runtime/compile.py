"""The one way from a pipeline's spec to a verified plan. Read this file first.

    parse -> inspect -> check -> place -> prepare -> plan -> verify -> run

Parsing has been done by pipelines/loading, and running is execution/. Stages that read files, ask engines or start
child processes give frozen data to the stages in checking/ and planning/, which do none of those things.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.build_graph import Files, check
from tightrope.runtime.execution.executor import Executor
from tightrope.runtime.fingerprint import content_of
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.steps import Cut
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.cuts import best_of, cuts_to_try, is_good_enough
from tightrope.runtime.planning.fit import fit
from tightrope.runtime.planning.lower import lower
from tightrope.runtime.planning.place import place
from tightrope.runtime.planning.refusals import pipelines_refusal
from tightrope.runtime.planning.schedule import schedule
from tightrope.runtime.planning.verify import verify
from tightrope.runtime.preparing.device_probe import check_places, find_candidates
from tightrope.runtime.preparing.precision.stage import with_precisions
from tightrope.runtime.preparing.stage import prepare_graphs, share_weights, with_model_files
from tightrope.runtime.system.cores import checked_cores
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.document import Document

Folder = str | os.PathLike[str] | None


def compile_pipelines(
    documents: Sequence[Document], given: ModelDefaults, calibrate: Folder, executor: Executor, backends: BackendTable
) -> RuntimePlan:
    """Give a verified plan for the executor's pipelines and then these, or raise an error that says what would work.

    They are planned together, so that a refusal names one budget for all. The others keep running meanwhile.
    """
    budgets_stated = executor.memory.stated
    graphs = [pipeline.graph for pipeline in executor.pipelines]
    with executor.hosting_children():
        for document in documents:
            defaults = replace(given, devices=document.spec.devices, folder=document.folder)

            # Inspect and check: read the models' signatures and the ops' files, then the wiring and the types.
            files = Files()
            graph = replace(check(document, files), files=tuple(files.found))

            # Give each model the file and the engine that its precision calls for.
            content = partial(content_of, document, graph)
            graph = with_precisions(graph, defaults, calibrate, backends, budgets_stated, document.spec.inputs, content)

            # Place: choose a device for each model, move small ops there, add copies, and put the steps in order.
            graph = place(graph, defaults, find_candidates(graph, defaults, backends, budgets_stated))
            graph = schedule(add_copies(lower(graph)))
            threads = defaults.stated_threads or usable_cores()
            graph = with_model_files(replace(graph, threads=threads, cores=checked_cores(defaults.cpu.cores)))
            for placement in graph.placements.values():
                backends[placement.backend].expect(placement.settings)
            graphs.append(graph)
        check_places(budgets_stated, backends.values(), (engine for engine, _ in list(backends)))
        cuts = cuts_to_try(graphs, executor.memory.room_for_weights())
        if len(cuts) > 1 and share_weights(graphs):
            cuts = [Cut.ALL]

    plans = []
    for cut in cuts:
        # Prepare: cut, optimise and measure each model in a child process, unless the cache has it.
        with executor.hosting_children():
            prepared = prepare_graphs(graphs, cut, backends)
        if prepared is None:
            continue
        graphs = prepared

        # Plan: choose lanes, windows and what stays loaded. The engines start only now, so children had their memory.
        plans.append(fit(graphs, executor.start(graphs, backends)))
        if is_good_enough(plans[-1], cut):
            break

    plan = best_of(plans)
    if not plan.fits():
        raise pipelines_refusal(plan)
    verify(plan)
    return plan
