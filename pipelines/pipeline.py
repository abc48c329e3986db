"""The front door: a plan on a runtime."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from tightrope.budget import Memory, Runtime, by_place
from tightrope.loading import load
from tightrope.precision import with_precisions
from tightrope.runtime import cache
from tightrope.runtime.build_graph import Files, check, documents_in
from tightrope.runtime.execution.runtime import Core
from tightrope.runtime.execution.stats import Stats
from tightrope.runtime.execution.task import StreamState, Task
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.planning.place import ModelDefaults
from tightrope.runtime.system.memory import resident_bytes
from tightrope.schemas.document import Document
from tightrope.schemas.errors import PipelineError, did_you_mean
from tightrope.schemas.spec import InputSpec, PipelineSpec, Precision
from tightrope.submitting import Submitter

if TYPE_CHECKING:
    from tightrope.reports.plan import PlanReport

Spec = str | os.PathLike[str] | Mapping[str, Any] | PipelineSpec
Folder = str | os.PathLike[str] | None


class Pipeline(Submitter):
    """A checked, prepared and planned pipeline. It is thread-safe.

    `spec` is a dict or a `PipelineSpec`. `memory` replaces the spec's own budget; on a shared `runtime`, that one's
    holds. `device` and `precision` apply to the models that name none. `set` changes values by dotted path.
    `calibrate` is a folder of typical inputs, for `int8` and `fastest`.
    """

    def __init__(
        self,
        spec: Spec | Document,
        *,
        memory: Memory = None,
        device: str | None = None,
        precision: Precision | None = None,
        calibrate: Folder = None,
        threads: int | None = None,
        set: Mapping[str, Any] | None = None,
        runtime: Runtime | None = None,
        max_pending: int | None = None,
    ) -> None:
        if runtime is not None and (memory is not None or max_pending is not None):
            raise PipelineError("pipelines on a runtime share its `memory` and `max_pending`, so give those to it")
        if precision is not None and precision not in get_args(Precision):
            raise PipelineError(f"there is no precision {precision!r}{did_you_mean(precision, get_args(Precision))}")
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise PipelineError(f"`threads` must be a whole number above 0, not {threads!r}")
        before = runtime._core.outside_bytes() if runtime else resident_bytes()
        graph = self._checked(spec if isinstance(spec, Document) else load(spec, set))
        limits: dict[str, Any] = {} if max_pending is None else {"max_pending": max_pending}
        core = (runtime or Runtime(self._document.spec.memory | by_place(memory), **limits))._core
        try:
            _fit({self: graph}, core, ModelDefaults(device, precision, threads), calibrate, before)
        except BaseException:
            if runtime is None:
                core.close()
            raise
        self._begin(owns_runtime=runtime is None)

    def _checked(self, document: Document) -> Graph:
        self._document, self._files = document, Files()
        return check(document, self._files)

    def _content(self) -> tuple[object, object]:
        specs = [_content_of(each.spec) for each in documents_in(self._document)]
        return specs, [cache.digest_of(path) for path in self._files.found if path.is_file()]

    def _begin(self, *, owns_runtime: bool) -> None:
        core, program = self._core, self._program
        self._state = StreamState() if program.plan.graph.states else None
        self._close = core.close if owns_runtime else lambda: core.remove(program)
        self._finalizer = weakref.finalize(self, _on_another_thread, self._close)
        self._finalizer.atexit = False

    @classmethod
    def load(cls, source: Spec, **options: Any) -> Pipeline:
        """From a file, or a built-in's name. It takes the same options as the class."""
        return cls(source, **options)

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        return self._document.spec.inputs

    @property
    def stateful(self) -> bool:
        return self._state is not None

    def stream(self) -> Stream:
        """The same pipeline with a state of its own. The pipeline's own methods use a default stream."""
        return Stream(self)

    def plan(self) -> PlanReport:
        """Each step with what it loads and unloads, and `peak_bytes` and `smallest_bytes` by place. Print it."""
        from tightrope.reports.plan import report

        return report(self._document.name, self._program, self._core.smallest())

    def stats(self) -> Stats:
        with self._program.lock:
            stats = copy.deepcopy(self._program.stats)
        stats.peak_bytes = {place: pool.peak for place, pool in self._core.pools.items()}
        return stats

    def fingerprint(self) -> str:
        """Changes when the answers might: with the pipeline, its files, its models or their precision."""
        precisions = {model: facts.precision for model, facts in self._program.plan.priced.facts.items()}
        return cache.key_of(*self._content(), self._core.digests(self._program), precisions)

    def close(self) -> None:
        """Cancel what is pending, stop what is running, and free the models. It is safe to repeat."""
        self._finalizer.detach()
        self._close()


def load_together(
    documents: Sequence[Document], runtime: Runtime, defaults: ModelDefaults, calibrate: Folder
) -> list[Pipeline]:
    """Fitted into the runtime's budget at once."""
    before, pipelines = runtime._core.outside_bytes(), [Pipeline.__new__(Pipeline) for _ in documents]
    graphs = {each: each._checked(document) for each, document in zip(pipelines, documents, strict=True)}
    _fit(graphs, runtime._core, defaults, calibrate, before)
    for pipeline in pipelines:
        pipeline._begin(owns_runtime=False)
    return pipelines


def _fit(
    graphs: Mapping[Pipeline, Graph], core: Core, defaults: ModelDefaults, calibrate: Folder, outside_before: int
) -> None:
    settled = []
    for pipeline, graph in graphs.items():
        own = replace(defaults, devices=pipeline._document.spec.devices, folder=pipeline._document.folder)
        settled.append((with_precisions(graph, own, calibrate, core, pipeline.inputs, pipeline._content), own))
    for pipeline, program in zip(graphs, core.add(settled, outside_before), strict=True):
        pipeline._core, pipeline._program = core, program


class Stream(Submitter):
    """Its items run one at a time, in the order given. One that fails leaves the state as it was."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._core, self._program = pipeline._core, pipeline._program
        self._state = StreamState() if pipeline.stateful else None
        graph = self._program.plan.graph
        loans = [(self._core.pools[graph.place_of(each.slot)], each.type.nbytes) for each in graph.states]
        for pool, nbytes in loans:
            pool.lend(nbytes, insist=True)
        self._repay: Callable[[], object] = lambda: [pool.lend(-nbytes) for pool, nbytes in loans]
        self._finalizer = weakref.finalize(self, _on_another_thread, self._repay)
        self._finalizer.atexit = False

    def _task(self, item: Any, priority: int = 0) -> Task:
        if not self._finalizer.alive:
            raise PipelineError("the stream is closed")
        return super()._task(item, priority)

    def close(self) -> None:
        """Items already submitted still finish."""
        if self._finalizer.detach():
            self._repay()
            self._state = None


def _on_another_thread(clean_up: Callable[[], object]) -> None:
    # The collector may strike on any thread, even one that holds the locks needed.
    threading.Thread(target=clean_up, daemon=True).start()


def _content_of(spec: PipelineSpec) -> object:
    """Only what was stated, so that a later release's new defaults do not change it. Models count by their digests."""
    unimportant: dict[str, Any] = {"memory": True, "devices": True, "models": {"__all__": {"path", "data", "variant"}}}
    return list(spec.nodes), spec.model_dump(exclude=unimportant, exclude_defaults=True, by_alias=True)
