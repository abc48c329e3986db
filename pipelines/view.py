"""What reports and servers may see of a loaded pipeline."""

from __future__ import annotations

from tightrope.runtime.execution.loaded import LoadedPipeline, Observer
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.plan import Plan, RuntimePlan
from tightrope.runtime.runtime import Runtime
from tightrope.schemas.types import Type


class PipelineView:
    """A read-only view of a loaded pipeline. Its plans are replaced when another pipeline comes or goes."""

    def __init__(self, runtime: Runtime, pipeline: LoadedPipeline) -> None:
        self.runtime = runtime
        self.loaded = pipeline

    @property
    def name(self) -> str:
        return self.loaded.document.name

    @property
    def plan(self) -> Plan:
        return self.loaded.bound.plan

    @property
    def runtime_plan(self) -> RuntimePlan:
        return self.loaded.bound.whole

    @property
    def lanes(self) -> int:
        """This many of its windows may run at once."""
        return self.loaded.bound.lanes

    @property
    def is_closed(self) -> bool:
        return self.loaded.is_closed

    def output_types(self) -> dict[str, Type]:
        graph = self.plan.graph
        return {name: type_at(graph.types[read.slot], read.path) for name, read in graph.outputs.items()}

    def count_dropped(self) -> None:
        """Count a frame of a live source that never ran."""
        self.loaded.count_dropped()

    def running_seconds(self) -> float:
        """Give how long its oldest running item has been under way, or 0 if none is."""
        return self.runtime.scheduler.running_seconds(self.loaded)

    def counted_bytes(self) -> dict[str, int]:
        """Give what each place's pool has on its books at this moment."""
        return {place: pool.fixed + pool.used for place, pool in self.runtime.manager.pools.items()}

    def observe(self, observer: Observer | None) -> None:
        """Have `observer` told of every step, copy, load and unload from now on."""
        self.loaded.observer = observer
