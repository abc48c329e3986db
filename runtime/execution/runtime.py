"""A budget, and the pools, models and lanes that the pipelines on it share."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.registry import backend_class
from tightrope.runtime.execution.blueprint import Blueprint
from tightrope.runtime.execution.budgeting import choose_layout, refuse_item, with_margin
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.machine import ThisMachine, check_places
from tightrope.runtime.execution.scheduler import Scheduler
from tightrope.runtime.graph.plan import Budget, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Call, Graph, walk
from tightrope.runtime.memory.pool import Pool, PoolLock, Weights
from tightrope.runtime.memory.workspace import Workspace
from tightrope.runtime.planning.fit import WORK, leanest
from tightrope.runtime.planning.place import ModelDefaults
from tightrope.runtime.planning.verify import verify
from tightrope.runtime.preparing.jobs import Cut
from tightrope.runtime.system.memory import resident_bytes, trim_heap, usable_bytes
from tightrope.schemas.errors import BudgetError, EngineError, PipelineError
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import MiB

_HEADROOM_BYTES = 4 * MiB  # For what the interpreter and libraries gather as they run.
_UNLIMITED = 1 << 60


class Core:
    """All of a runtime but its public face."""

    def __init__(
        self, stated: Mapping[str, int], whole_process: bool, set_aside: int, most_pending: int, most_pending_bytes: int
    ) -> None:
        self.stated = stated
        self._whole_process = whole_process
        self._floor = _HEADROOM_BYTES + set_aside
        self._ledger = PoolLock()
        self.pools = {HOST: Pool(HOST, self._ledger)}
        self.scheduler = Scheduler(self._ledger, self.pools, most_pending, most_pending_bytes)
        self.completions = ThreadPoolExecutor(thread_name_prefix="tightrope-callback")
        self._backends: dict[BackendKey, Backend] = {}
        self._device_budgets: dict[str, Budget] = {}
        self._workspaces: dict[BackendKey, Workspace] = {}
        self._weights: dict[tuple[object, ...], Weights] = {}
        self._blueprints: dict[LoadedPipeline, Blueprint] = {}
        self._changing = threading.RLock()
        self._process = os.getpid()
        self._counted = 0 if whole_process else None  # Real use, less the pool's own, up to which the floor is counted.
        self._is_closed = False
        self.layout: RuntimePlan | None = None
        # Without a budget, a tenth is left for the system and for the page cache.
        self._host_capacity = stated.get(HOST) or usable_bytes() * 9 // 10 - (0 if whole_process else resident_bytes())
        atexit.register(self.close)
        cache.add_user()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("a pipeline cannot be used after fork, which leaves its threads behind; load it again")

    def outside_bytes(self) -> int:
        """Real use that the pool does not explain. Only differences between two readings mean anything."""
        shared = sum(self.pools[place].used for place, budget in self._device_budgets.items() if budget.shares_ram)
        return resident_bytes() - self.pools[HOST].used - shared

    def backend(self, key: BackendKey) -> Backend:
        if key not in self._backends:
            self._backends[key] = backend_class(key[0])(key[1])
        return self._backends[key]

    @property
    def machine(self) -> ThisMachine:
        return ThisMachine(self.backend, self.stated)

    def add(self, graphs: Sequence[tuple[Graph, ModelDefaults]], outside_before: int) -> list[LoadedPipeline]:
        """Fitted in one go, so that a refusal names a budget for all, and no model is prepared whole in vain.

        `outside_before` is `outside_bytes` from before the pipelines were read.
        """
        self.check_process()
        with self._changing:
            if self._is_closed:
                raise PipelineError("the runtime is closed")
            self._counted = 0 if self._counted == 0 else outside_before
            added = {
                LoadedPipeline(self._refuse): Blueprint(graph, defaults, self.machine) for graph, defaults in graphs
            }
            engines = (use.source.engine for graph, _ in graphs for use in graph.models.values())
            check_places(self.stated, self._backends.values(), engines)
            blueprints = self._blueprints | added
            with self.scheduler.paused():
                start = partial(self._start, list(added.values()))
                layout = choose_layout(list(blueprints.values()), self.stated, self.room_to_prepare, start)
                verify(layout)
                self._blueprints = blueprints
                self._install(layout)
            return list(added)

    def room_to_prepare(self) -> int:
        """Idle weights make way, since the child's memory counts with ours."""
        host = self.pools[HOST]
        if host.is_tight:
            host.evict()
        return self._host_capacity - max(host.fixed, self._floor) - max(0, self.outside_bytes() - (self._counted or 0))

    def _start(self, blueprints: Sequence[Blueprint]) -> dict[str, Budget]:
        for step in walk([step for each in blueprints for step in each.graph.steps]):
            if isinstance(step, Call):
                step.op.warm()
        for key, backend in (pair for each in blueprints for pair in each.backends.items()):
            if key not in self._workspaces:
                before = backend.used_bytes()
                backend.start()
                for place in {backend.place, backend.tensor_place} - self.pools.keys():
                    self._device_budgets[place] = self._budget_of(place, backend, before)
                    self.pools[place] = Pool(place, self._ledger)
                self._workspaces[key] = Workspace(backend, self.pools[backend.place])
                self.pools[backend.place].shrink_callbacks.append(self._workspaces[key].give_way)
        trim_heap(0)
        now = self.outside_bytes()
        self._floor += max(0, now - (self._counted or 0))
        self._counted = now
        return {HOST: Budget(self._host_capacity, HOST in self.stated, self._floor), **self._device_budgets}

    def _budget_of(self, place: str, backend: Backend, used_before: int | None) -> Budget:
        """The floor of a device that shares RAM is resident memory, and so part of the host's."""
        device, used = backend.describe(), backend.used_bytes()
        floor = 0 if used is None or used_before is None or device.shares_ram else max(0, used - used_before)
        free = device.memory_bytes - (used_before or 0) if device.memory_bytes else _UNLIMITED
        capacity = min(self.stated[place], free) if place in self.stated else free * 9 // 10
        return Budget(capacity, place in self.stated, floor, device.shares_ram)

    def _install(self, layout: RuntimePlan) -> None:
        self.layout = layout
        self.scheduler.lanes = layout.lanes
        for (program, blueprint), plan in zip(self._blueprints.items(), layout.plans, strict=True):
            program.cores = blueprint.cores
            workspaces = {each.backend: self._workspaces[each.backend] for each in plan.graph.placements.values()}
            program.install(plan, layout, workspaces, partial(self._weights_for, program))
        self._close_unused()
        for key, workspace in self._workspaces.items():
            workspace.backend.grant(layout.peak(workspace.backend.place))
            workspace.plan(layout.work.get(key, 0))
        for place, pool in self.pools.items():
            fixed = sum(layout.fixed[place].values())
            pool.capacity, pool.lanes = layout.allowance(place), layout.lanes
            pool.keeps_weights, pool.work = place in layout.resident, layout.fixed[place].get(WORK, 0)
            pool.planned = layout.committed(place) - fixed
            fixed += sum(map(layout.extra_ram, layout.budgets)) if place == HOST and HOST in self.stated else 0
            pool.most_idle_bytes = layout.lanes * max(plan.claims.get(place, 0) for plan in layout.plans)
            pool.add_fixed(fixed + pool.lent - pool.fixed)
        self.pools[HOST].is_all_ours = self._whole_process
        self.pools[HOST].baseline = 0 if self._whole_process else (self._counted or 0) - self._floor + _HEADROOM_BYTES

    def _weights_for(self, program: LoadedPipeline, model: str, segment: Segment, threads: int) -> Weights:
        placement = program.plan.graph.placements[model]
        threads = threads if placement.place == HOST else 1  # On a device, all lanes share one copy.
        key = (placement.backend, segment.key, threads, placement.settings.cores)
        if key not in self._weights:
            file = program.plan.graph.models[model].source.file
            opened = self._backends[placement.backend].open(file, segment, placement.settings, threads)
            self._weights[key] = Weights(opened, segment.weight_bytes, partial(program.unloaded, model), segment.mapped)
        return self._weights[key]

    def _close_unused(self) -> None:
        crews = (crew for program in self._blueprints for crew in (program.crew, program.solo))
        used = {weights for crew in crews for model in crew.weights.values() for weights in model}
        for key, weights in list(self._weights.items()):
            if weights not in used:
                weights.on_unload = lambda: None
                for pool in self.pools.values():
                    pool.evict((weights,))
                self._weights.pop(key).model.close()

    def _refuse(self, program: LoadedPipeline, place: str, needed: int, inputs: Mapping[str, object]) -> BudgetError:
        work = sum(each.size for each in self._workspaces.values() if each.backend.place == place)
        return refuse_item(program.layout, program.plan, place, needed + work + self.pools[place].lent, inputs)

    def smallest(self) -> dict[str, int]:
        """By place, the least that would run all these pipelines. It may have to prepare their models cut."""
        with self._changing:
            assert self.layout
            cut = [each.request(cut=Cut.ALL, room=self.room_to_prepare) for each in self._blueprints.values()]
            lean = leanest(cut, self.layout.budgets)
            return {place: with_margin(lean.committed(place), place) for place in lean.budgets}

    def digests(self, program: LoadedPipeline) -> Mapping[str, str]:
        return self._blueprints[program].digests

    def remove(self, program: LoadedPipeline) -> None:
        if os.getpid() != self._process:
            return
        self.scheduler.retire(program)
        with self._changing:
            if self._blueprints.pop(program, None):
                self._close_unused()

    def trim(self) -> None:
        for pool in self.pools.values():
            pool.evict()
        for workspace in list(self._workspaces.values()):
            workspace.backend.release_work()
        trim_heap(0)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changing:
            if self._is_closed:
                return
            self._is_closed = True
            for program in list(self._blueprints):
                self.remove(program)
            self.scheduler.close()
            self.trim()
            self.completions.shutdown(wait=False)
            for key in self._workspaces:
                self._backends[key].close()
            atexit.unregister(self.close)
            cache.remove_user()
