"""The one Runtime: a budget, and the pipelines that share it."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tightrope.runtime import cache
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.compile import Folder, compile_pipelines
from tightrope.runtime.execution.executor import Executor
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.scheduler import Scheduler
from tightrope.runtime.execution.task import Task
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.steps import Cut
from tightrope.runtime.memory.idle import IdleWatch
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.memory.pending import PendingItems
from tightrope.runtime.planning.fit import fit
from tightrope.runtime.planning.refusals import smallest_budgets
from tightrope.runtime.planning.verify import verify
from tightrope.runtime.preparing.stage import already_prepared, prepare_graphs, with_strips
from tightrope.runtime.system.child import ChildOutOfMemory
from tightrope.schemas.document import Document
from tightrope.schemas.errors import BudgetError, Busy, EngineError, PipelineError
from tightrope.schemas.facts import HOST
from tightrope.schemas.spec import budget_by_place
from tightrope.schemas.units import parse_size

Memory = str | int | Mapping[str, str | int] | None


def by_place(memory: Memory) -> dict[str, int]:
    """Give a stated budget as bytes by place, or raise PipelineError if it cannot be read."""
    try:
        return budget_by_place(dict(memory) if isinstance(memory, Mapping) else memory)
    except ValueError as error:
        raise PipelineError(f"memory: {error}") from None


class Runtime:
    """A budget that several pipelines share, along with the models that they have in common.

    `memory` bounds what Tightrope adds to the process. With `whole_process` it bounds the process itself, which must
    then allocate no more than `set_aside` bytes on its own account once the pipelines are loaded. `submit` raises
    `Busy` beyond `max_pending` unfinished items, or `max_pending_bytes` of their inputs. After `idle` seconds with no
    work, it gives back all the memory that it can; the next item loads what it needs.

    Programs use `trim` and `close`. The other members are how a `Pipeline` reaches it, and may change.
    """

    def __init__(
        self,
        memory: Memory = None,
        *,
        whole_process: bool = False,
        set_aside: int = 0,
        max_pending: int = 10_000,
        max_pending_bytes: str | int = "1GiB",
        idle: float | None = None,
    ) -> None:
        if idle is not None and not (isinstance(idle, int | float) and idle > 0):
            raise PipelineError(f"`idle` must be a number of seconds above 0, not {idle!r}")
        try:
            most_pending_bytes = parse_size(max_pending_bytes)
        except ValueError as error:
            raise PipelineError(f"max_pending_bytes: {error}") from None
        self.manager = MemoryManager(by_place(memory), is_whole_process=whole_process, set_aside=set_aside)
        self.scheduler = Scheduler(self.manager, max_pending, most_pending_bytes)
        self._executor = Executor(self.manager, self.scheduler)
        self._backends = BackendTable()
        self._pending_items = PendingItems(self.manager.pools[HOST])
        self._callbacks = ThreadPoolExecutor(thread_name_prefix="tightrope-callback")
        self._changing = threading.RLock()  # It is held while pipelines are added or removed.
        self._process = os.getpid()
        self._is_closed = False
        self._idle_watch = None if idle is None else IdleWatch(idle, self._finished_items, self._release_if_open)
        cache.add_user()
        atexit.register(self.close)

    def add(
        self, documents: Sequence[Document], defaults: ModelDefaults, calibrate: Folder, since: int | None = None
    ) -> list[LoadedPipeline]:
        """Load pipelines. `since` is a reading of resident memory from which their growth is counted, if not now."""
        self.check_can_wait()
        with self._changing:
            if self._is_closed:
                raise PipelineError("the runtime is closed")
            with self.scheduler.paused():
                self.manager.begin_loading(since)
            loaded: list[LoadedPipeline] = []
            try:
                plan = self._compile(documents, defaults, calibrate)
                added = [LoadedPipeline(document) for document in documents]
                self._executor.install(plan, [*self._executor.pipelines, *added])
                loaded = added
            finally:
                self.manager.end_loading(loaded)
            return loaded

    def _compile(self, documents: Sequence[Document], defaults: ModelDefaults, calibrate: Folder) -> RuntimePlan:
        """Compile while the other pipelines run. If a child needs their memory too, do it again while they wait."""
        executor = self._executor
        executor.may_share_with_children, executor.has_shared_with_children = True, False
        try:
            return compile_pipelines(documents, defaults, calibrate, executor, self._backends)
        except (ChildOutOfMemory, BudgetError):
            if not executor.has_shared_with_children:
                raise
        executor.may_share_with_children = False
        return compile_pipelines(documents, defaults, calibrate, executor, self._backends)

    def submit(self, task: Task, on_done: Callable[[Task], None]) -> None:
        """Queue a task whose caller does not wait for it, or raise Busy. `on_done` is called on a thread apart."""
        self.check_process()
        scheduler = self.scheduler
        if not self._pending_items.make_room_for(scheduler.pending + 1, may_wait=not scheduler.is_in_a_window()):
            raise Busy(f"the budget has no room for more than {scheduler.pending} pending items; wait for some")

        def call_back(done: Task) -> None:
            self._pending_items.shrink_to(scheduler.pending)
            try:
                self._callbacks.submit(on_done, done)  # A slow callback must not hold up a lane.
            except RuntimeError:  # The interpreter is closing down.
                on_done(done)

        task.on_done = call_back
        scheduler.submit([task], is_bounded=True)

    def remove(self, pipeline: LoadedPipeline) -> None:
        """Cancel a pipeline's work and free its models. The others are planned again, to use its room."""
        if os.getpid() != self._process:
            return
        self.scheduler.retire(pipeline)
        executor = self._executor
        with self._changing:
            if pipeline not in executor.pipelines:
                return
            with self.scheduler.paused():
                executor.remove(pipeline)
                self.manager.forget(pipeline)
                if executor.pipelines:
                    plan = fit([other.graph for other in executor.pipelines], self.manager.budgets())
                    if plan.fits():
                        verify(plan)
                        executor.install(plan, executor.pipelines)

    def smallest_budgets(self, *, may_prepare: bool) -> tuple[dict[str, int], bool]:
        """Give the least budget for each place that runs all the pipelines, and whether it is the least possible.

        Cut models need least. If they have not been prepared, and may not be now, the figure is for the models as
        they are.
        """
        graphs = [pipeline.graph for pipeline in self._executor.pipelines]
        if may_prepare:
            with self._changing, self._executor.hosting_children():
                graphs = prepare_graphs(graphs, Cut.ALL, self._backends) or graphs
                graphs = [with_strips(graph, 0, self._backends) for graph in graphs]
        finest = [already_prepared(graph, Cut.ALL, self._backends) for graph in graphs]
        graphs = [cut or graph for cut, graph in zip(finest, graphs, strict=True)]
        graphs = [with_strips(graph, 0, self._backends, may_prepare=False) for graph in graphs]
        return smallest_budgets(graphs, self.manager.budgets()), all(finest)

    def trim(self) -> None:
        """Unload all idle weights and give free memory back. They load again when needed."""
        self.manager.trim()

    def _finished_items(self) -> int | None:
        """Count the items that have finished, or give None while any is under way or pipelines are being loaded."""
        if self.scheduler.pending or not self._changing.acquire(blocking=False):
            return None
        try:
            return sum(pipeline.stats().items for pipeline in self._executor.pipelines)
        finally:
            self._changing.release()

    def _release_if_open(self) -> None:
        with self._changing:  # Loading measures resident memory, which must not fall meanwhile.
            if not self._is_closed:
                self.manager.release_all()

    def close(self) -> None:
        """Close every pipeline on it. It is safe to repeat."""
        if os.getpid() != self._process:
            return
        self.check_can_wait()
        with self._changing:
            if self._is_closed:
                return
            self._is_closed = True
            if self._idle_watch:
                self._idle_watch.stop()
            for pipeline in self._executor.pipelines:
                self.scheduler.retire(pipeline)
            self._executor.pipelines = []
            self.scheduler.close()
            self._callbacks.shutdown(wait=False)
            self.manager.close()
            cache.remove_user()
            atexit.unregister(self.close)

    def check_process(self) -> None:
        """Raise EngineError in a process that was forked from the one that made this runtime."""
        if os.getpid() != self._process:
            raise EngineError("a pipeline cannot be used after fork, which leaves its threads behind; load it again")

    def check_can_wait(self) -> None:
        """Raise an error if the calling thread would wait for ever for this runtime's lanes."""
        self.check_process()
        if self.scheduler.is_in_a_window():
            raise PipelineError(
                "a node cannot wait for its own runtime, to run, load or close a pipeline; "
                "include the other pipeline by `op: pipeline`, or do this after the item has returned"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
