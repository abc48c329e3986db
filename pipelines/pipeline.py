"""Pipeline and Stream: what a program holds. They are a thin facade over a pipeline that is loaded on a runtime."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from tightrope.loading import load
from tightrope.runtime.compile import Folder
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.stats import Stats
from tightrope.runtime.execution.streams import default_stream, open_stream
from tightrope.runtime.execution.task import Task
from tightrope.runtime.fingerprint import fingerprint_of
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.memory.floor import take_reading
from tightrope.runtime.runtime import Memory, Runtime, by_place
from tightrope.schemas.document import Document
from tightrope.schemas.errors import PipelineError, did_you_mean
from tightrope.schemas.spec import InputSpec, PipelineSpec, Precision
from tightrope.submitting import Submitter
from tightrope.view import PipelineView

if TYPE_CHECKING:
    from tightrope.reports.plan import PlanReport

Spec = str | os.PathLike[str] | Mapping[str, Any] | PipelineSpec


class Pipeline(Submitter):
    """A checked, prepared and planned pipeline. It is thread-safe.

    `spec` is a dict or a `PipelineSpec`. `memory` replaces the spec's own budget; on a shared `runtime`, that one's
    holds. `device` and `precision` apply to the models that name none. `set` changes values by dotted path.
    `calibrate` is a folder of typical inputs, for `int8` and `fastest`.
    """

    def __init__(
        self,
        spec: Spec | Document | LoadedPipeline,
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
        defaults = _model_defaults(device, precision, threads)
        owns_runtime = runtime is None
        if isinstance(spec, LoadedPipeline):
            assert runtime is not None
            loaded = spec
        elif runtime is not None:
            (loaded,) = runtime.add([_document(spec, set)], defaults, calibrate)
        else:
            before = take_reading()  # The libraries that read the file are a part of what Tightrope adds.
            document = _document(spec, set)
            limits: dict[str, Any] = {} if max_pending is None else {"max_pending": max_pending}
            runtime = Runtime(document.spec.memory | by_place(memory), **limits)
            try:
                (loaded,) = runtime.add([document], defaults, calibrate, before)
            except BaseException:
                runtime.close()
                raise
        super().__init__(runtime, loaded, default_stream(loaded.graph, runtime.manager))
        self._view = PipelineView(runtime, loaded)
        self._close = runtime.close if owns_runtime else functools.partial(runtime.remove, loaded)
        self._finalizer = _finalizer(self, self._close)

    @classmethod
    def load(cls, source: Spec, **options: Any) -> Pipeline:
        """Load a pipeline from a file, or by a built-in's name. It takes the same options as the class."""
        return cls(source, **options)

    @property
    def inputs(self) -> Mapping[str, InputSpec]:
        """These are the pipeline's inputs as its spec states them, by name."""
        return self._loaded.document.spec.inputs

    @property
    def stateful(self) -> bool:
        """The pipeline has `state`, so an item's answer may depend on the items before it."""
        return bool(self._loaded.graph.states)

    @property
    def partial(self) -> tuple[str, ...]:
        """These outputs are given out in pieces by `events`."""
        return self._loaded.graph.partial

    def stream(self) -> Stream:
        """Open a stream, which has a state of its own and runs its items in order.

        The pipeline's own methods use a default stream. Raises BudgetError if there is no room for the state.
        """
        return Stream(self._runtime, self._loaded, self)

    def plan(self) -> PlanReport:
        """Describe each step with what it loads and unloads, and `peak_bytes` and `smallest_bytes` by place.

        The report can be printed. Making it prepares nothing.
        """
        from tightrope.reports.plan import report

        return report(self._view, may_prepare=False)

    def stats(self) -> Stats:
        """Give a copy of the counts and times of all that the pipeline has done so far."""
        stats = self._loaded.stats()
        stats.peak_bytes = {place: pool.peak for place, pool in self._runtime.manager.pools.items()}
        return stats

    def fingerprint(self) -> str:
        """Give text that changes when the answers might: with the pipeline, its files, models or precision."""
        return fingerprint_of(self._loaded.document, self._loaded.graph)

    def close(self) -> None:
        """Cancel what is pending, stop what is running, and free the models. It is safe to repeat."""
        if self._runtime.scheduler.is_in_a_window():
            self._runtime.check_can_wait()
        self._finalizer.detach()
        self._close()


class Stream(Submitter):
    """A stream's items run one at a time, in the order given. One that fails leaves the state as it was."""

    def __init__(
        self, runtime: Runtime, loaded: LoadedPipeline, pipeline: Pipeline, *, for_server: bool = False
    ) -> None:
        may_wait = not (for_server or runtime.scheduler.is_in_a_window())
        state = open_stream(loaded.bound, runtime.manager, may_wait=may_wait, is_set_aside=for_server)
        super().__init__(runtime, loaded, state)
        self._pipeline = pipeline  # A pipeline that nothing refers to is closed.
        self._finalizer = _finalizer(self, state.close)

    def _task(self, item: Any, priority: int = 0) -> Task:
        if not self._finalizer.alive:
            raise PipelineError("the stream is closed")
        return super()._task(item, priority)

    def close(self) -> None:
        """Free the stream's state. Items that were submitted already still finish."""
        state, self._state = self._state, None
        if self._finalizer.detach() and state:
            state.close()


def view_of(pipeline: Pipeline) -> PipelineView:
    """Give the read-only view that reports and servers use. It is not part of the public interface."""
    return pipeline._view


def server_stream(pipeline: Pipeline) -> Stream:
    """Open a stream without waiting, for a server that has set memory aside for the state's first size on the host."""
    view = view_of(pipeline)
    return Stream(view.runtime, view.loaded, pipeline, for_server=True)


def load_together(
    documents: Sequence[Document], runtime: Runtime, defaults: ModelDefaults, calibrate: Folder
) -> list[Pipeline]:
    """Fit several pipelines into a runtime's budget at once, so that a refusal names one figure for all."""
    return [Pipeline(loaded, runtime=runtime) for loaded in runtime.add(documents, defaults, calibrate)]


def _document(spec: Spec | Document, overrides: Mapping[str, Any] | None) -> Document:
    return spec if isinstance(spec, Document) else load(spec, overrides)


def _model_defaults(device: str | None, precision: Precision | None, threads: int | None) -> ModelDefaults:
    if precision is not None and precision not in get_args(Precision):
        raise PipelineError(f"there is no precision {precision!r}{did_you_mean(precision, get_args(Precision))}")
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise PipelineError(f"`threads` must be a whole number above 0, not {threads!r}")
    return ModelDefaults(device, precision, threads)


def _finalizer(owner: object, clean_up: Callable[[], object]) -> weakref.finalize[Any, Any]:
    """Arrange for `clean_up` to run when nothing refers to `owner` any more."""

    def on_another_thread() -> None:
        # The collector may strike on any thread, even one that holds the locks that cleaning up needs.
        threading.Thread(target=clean_up, daemon=True).start()

    finalizer = weakref.finalize(owner, on_another_thread)
    finalizer.atexit = False
    return finalizer
