"""Carries out a runtime's plan: it installs plans, and shares memory with the children that prepare the next one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.scheduler import Scheduler
from tightrope.runtime.graph.plan import Budget, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Call, Graph
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.planning.refusals import preparing_refusal
from tightrope.runtime.system.child import ChildOutOfMemory, children_limited_to
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import MiB

_LEAST_SHARED_ROOM = 128 * MiB  # With less, a child would do its work badly or not at all.
_PATIENCE_SECONDS = 5.0  # For running windows to make way for a child.


class Executor:
    """The pipelines that are loaded, with the memory and the scheduler that they share."""

    def __init__(self, memory: MemoryManager, scheduler: Scheduler) -> None:
        self.memory = memory
        self.scheduler = scheduler
        self.pipelines: list[LoadedPipeline] = []
        self.plan: RuntimePlan | None = None
        self.may_share_with_children = True
        self.has_shared_with_children = False

    @contextmanager
    def hosting_children(self) -> Iterator[None]:
        """Count the memory of any child process that is started inside the block, and hold the child to it.

        The other pipelines go on if the budget has room for both. If not, they wait: the budget comes first.
        """
        with ExitStack() as stack:

            @cache
            def reserve_or_pause() -> int | None:
                reserved = self._reserve_beside_pipelines(stack)
                if reserved is None:
                    stack.enter_context(self.scheduler.paused())
                    self.memory.make_room_for_children()
                return reserved

            def room() -> int:
                return reserve_or_pause() or self.memory.room_for_children()

            try:
                with children_limited_to(room):
                    yield
            except ChildOutOfMemory as error:
                raise preparing_refusal(self.memory.host_capacity, error.doing, error.missing_bytes) from None

    def require_room(self, nbytes: int, name: str) -> None:
        """Refuse a file, such as a tokenizer, whose reading would go over a stated budget. Small ones always pass."""
        if HOST in self.memory.stated and nbytes >= MiB:
            with self.scheduler.paused():
                self.memory.require_room(nbytes, name)

    def _reserve_beside_pipelines(self, stack: ExitStack) -> int | None:
        """Reserve half of what the loaded pipelines can do without, and give its size, if a child can work in that."""
        if not self.pipelines or not self.may_share_with_children:
            return None
        host = self.memory.pools[HOST]
        nbytes = max(host.reservable // 2, _LEAST_SHARED_ROOM)
        reservation = self.memory.child_room
        if not reservation.grow(nbytes, seconds=_PATIENCE_SECONDS):
            return None
        stack.callback(reservation.release)
        self.has_shared_with_children = True
        return nbytes

    def start(self, graphs: Sequence[Graph], backends: Mapping[BackendKey, Backend]) -> dict[str, Budget]:
        """Import all that these graphs need to run, and give the budgets with the floors that this leaves."""
        for graph in graphs:
            for step in walk(graph.steps):
                if isinstance(step, Call):
                    step.op.warm()
        with self.scheduler.paused():
            for graph in graphs:
                for placement in graph.placements.values():
                    self.memory.start(placement.backend, backends[placement.backend])
            self.memory.measure_floor()
            return self.memory.budgets()

    def install(self, plan: RuntimePlan, pipelines: Sequence[LoadedPipeline]) -> None:
        """Run these pipelines by this plan from now on. If an engine refuses it, the plan before stays in force."""
        with self.scheduler.paused():
            try:
                self._install(plan, pipelines)
            except BaseException:
                if self.plan and len(self.plan.plans) == len(self.pipelines):
                    self._install(self.plan, self.pipelines)
                raise
            self.plan, self.pipelines = plan, list(pipelines)
            if len(pipelines) > 1:
                self.scheduler.watch_for_stalls()

    def _install(self, plan: RuntimePlan, pipelines: Sequence[LoadedPipeline]) -> None:
        for pipeline, own in zip(pipelines, plan.plans, strict=True):
            pipeline.bind(own, plan, self.memory)
        self._close_unused(pipelines)
        self.memory.apply(plan)
        self.scheduler.lanes = plan.lanes

    def remove(self, pipeline: LoadedPipeline) -> None:
        """Close the sessions that only this pipeline used. It must have been retired from the scheduler."""
        self.pipelines.remove(pipeline)
        self._close_unused(self.pipelines)

    def _close_unused(self, pipelines: Sequence[LoadedPipeline]) -> None:
        in_use = [*(pipeline.bound for pipeline in pipelines), *self.scheduler.plans_in_use()]
        self.memory.close_weights_except({weights for bound in in_use for weights in bound.all_weights()})
