"""All of one runtime's memory: a pool for each place, a work block for each backend, and every segment's weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.graph.plan import QUEUE, RESERVED, WORK, Budget, RuntimePlan
from tightrope.runtime.graph.steps import BackendKey, Graph
from tightrope.runtime.memory.floor import Floor
from tightrope.runtime.memory.library_pages import allowance_for_libraries, file_backed_bytes
from tightrope.runtime.memory.lock import PoolLock
from tightrope.runtime.memory.pool import Pool, PoolLimits
from tightrope.runtime.memory.reservation import Reservation
from tightrope.runtime.memory.weights import Weights, bytes_of
from tightrope.runtime.memory.work_block import WorkBlock
from tightrope.runtime.system.libraries import drop_library_pages
from tightrope.runtime.system.memory import (
    LINUX,
    map_large_blocks,
    resident_bytes,
    trim_heap,
    usable_bytes,
)
from tightrope.schemas.errors import BudgetError
from tightrope.schemas.facts import HOST, Segment
from tightrope.schemas.units import MiB, format_size

_UNLIMITED = 1 << 60
_USABLE_SHARE = 0.9  # Without a budget, a tenth is left for the system and for the page cache.
_ROOM_FOR_HOLES = 16 * MiB  # With less than this to spare in each lane, the heap may not keep holes.
_ENGINE_BYTES = 32 * MiB  # A guess at what starting an engine adds, used only to skip preparing in vain.
_AMPLE_CHILD_BYTES = 112 * MiB
_WAITING_LIBRARY_BYTES = 10 * MiB  # The pages that come back while this process plans and waits for children.
_CHILD_MARGIN_BYTES = 2 * MiB  # What this process may gather while it waits for a child.


class MemoryManager:
    """Measures the budgets that a plan must fit, and sets the pools up as the plan says.

    Readings of resident memory mean something only while no window allocates, so the executor pauses around the
    methods that take one, and around `apply`.
    """

    def __init__(self, stated: Mapping[str, int], *, is_whole_process: bool = False, set_aside: int = 0) -> None:
        self.stated = stated
        self.lock = PoolLock()
        self.pools = {HOST: Pool(HOST, self.lock)}
        self.pools[HOST].on_unexplained = self._drop_libraries_over_allowance
        self.child_room = Reservation(self.pools[HOST])  # It is for a child process that runs beside the windows.
        self.work_blocks: dict[BackendKey, WorkBlock] = {}
        self._is_whole_process = is_whole_process
        self._set_aside = set_aside
        self._floor = Floor(is_whole_process=is_whole_process, set_aside=set_aside)
        self._device_budgets: dict[str, Budget] = {}
        self._weights: dict[tuple[object, ...], Weights] = {}
        self._library_bytes_before_children = 0
        self._start_up_peak = 0
        self._engine_bytes: dict[BackendKey, int] = {}  # What each engine takes on its first run.
        self._library_bytes = 0  # The least that is counted for libraries, even while their pages are dropped.
        self.host_capacity = stated.get(HOST) or int(usable_bytes() * _USABLE_SHARE)
        if HOST not in stated and not is_whole_process:
            self.host_capacity -= resident_bytes()

    def begin_loading(self, since: int | None) -> None:
        """Take the reading from which the growth of a load is counted, unless one was taken earlier."""
        if self._weights:
            self._release_free_memory()
        self._floor.before_loading(self._unexplained_bytes() if since is None else since)

    def end_loading(self, pipelines: Sequence[Hashable]) -> None:
        """Say which pipelines the load gave, if any, so that the floor falls again when they close."""
        self._floor.after_loading(pipelines)

    def forget(self, pipeline: Hashable) -> None:
        """Take a pipeline that has closed out of the floor."""
        self._release_free_memory()
        self._floor.after_closing(pipeline, self._unexplained_bytes())

    def start(self, key: BackendKey, backend: Backend) -> None:
        """Start a backend, unless it has been, and give it a work block and a pool for each place that it uses."""
        if key in self.work_blocks:
            return
        used_before = backend.used_bytes()
        backend.start()
        for place in {backend.place, backend.tensor_place} - self.pools.keys():
            self._device_budgets[place] = self._device_budget(place, backend, used_before)
            self.pools[place] = Pool(place, self.lock)
        self.work_blocks[key] = WorkBlock(backend, self.pools[backend.place])

    def measure_floor(self) -> None:
        """Bring the floor up to date with all that has been imported and read since loading began."""
        if self._is_whole_process and not self._weights:
            self._start_up_peak = max(self._start_up_peak, resident_bytes())
        self._release_free_memory()
        if self._is_whole_process and HOST in self.stated:
            self._library_bytes = max(self._library_bytes, allowance_for_libraries())
            if self._may_drop_libraries():
                drop_library_pages()
            else:  # A run that prepared nothing would still have the pages that were dropped for a child.
                self._library_bytes = max(self._library_bytes, self._library_bytes_before_children)
        self._floor.while_loading(self._unexplained_bytes())

    def budgets(self) -> dict[str, Budget]:
        """Give what a plan has to work with in each place."""
        host = Budget(self.host_capacity, HOST in self.stated, self._floor.nbytes, start_up_peak=self._start_up_peak)
        budgets = {HOST: host, **self._device_budgets}
        return {place: replace(budget, reserved=self.pools[place].reserved) for place, budget in budgets.items()}

    def apply(self, plan: RuntimePlan) -> None:
        """Size the work blocks and the pools for a new plan."""
        for key, block in self.work_blocks.items():
            block.backend.grant(plan.peak(block.backend.place))
            block.set_planned_size(plan.work.get(key, 0))
        for place, pool in self.pools.items():
            pool.set_limits(self._limits(plan, place))
        for pipeline in plan.plans:
            for model, facts in pipeline.graph.facts.items():
                self._engine_bytes[pipeline.graph.placements[model].backend] = facts.engine_bytes
        if self.pools[HOST].spare < plan.lanes * _ROOM_FOR_HOLES:
            map_large_blocks()

    def weights_for(
        self, graph: Graph, model: str, segment: Segment, threads: int, on_unload: Callable[[], None]
    ) -> Weights:
        """Give the weights of a segment's session with this many threads. All equal segments share them."""
        placement = graph.placements[model]
        if placement.place != HOST:
            threads = 1  # On a device, all lanes share one copy.
        key = (placement.backend, segment.key, threads, placement.settings.cores)
        if key not in self._weights:
            backend = self.work_blocks[placement.backend].backend
            session = backend.open(graph.models[model].source.file, segment, placement.settings, threads)
            self._weights[key] = Weights(session, segment.weight_bytes, on_unload, segment.mapped, segment.fixed_bytes)
        return self._weights[key]

    def close_weights_except(self, wanted: Collection[Weights]) -> None:
        for key, weights in list(self._weights.items()):
            if weights not in wanted:
                weights.on_unload = lambda: None
                for pool in self.pools.values():
                    pool.evict_idle((weights,))
                self._weights.pop(key).model.close()

    def work_bytes(self, place: str) -> int:
        """Give the memory that the work blocks in the place have at present."""
        return sum(block.nbytes for block in self.work_blocks.values() if block.backend.place == place)

    def make_room_for_children(self) -> None:
        """Trim, and if a child would still have little room, drop the pages of libraries too. No window may run."""
        self.trim()
        if self._may_drop_libraries() and self.room_for_children() < _AMPLE_CHILD_BYTES:
            before = max(self._library_bytes_before_children, self._resident_library_bytes())
            self._library_bytes_before_children = before
            self._library_bytes = max(self._library_bytes, _WAITING_LIBRARY_BYTES)
            drop_library_pages()

    def room_for_children(self) -> int:
        """Give what a child process may take while no window runs."""
        host = self.pools[HOST]
        floor = self._floor.measured_with(self._unexplained_bytes())
        ours = floor + self._session_bytes() + host.used + host.reserved + self._set_aside
        return self.host_capacity - ours - _CHILD_MARGIN_BYTES

    def require_room(self, nbytes: int, name: str) -> None:
        """Make room for reading the named file in this process, or raise BudgetError. No window may be running."""
        if nbytes > self.room_for_children():
            self.trim()
        if (shortfall := nbytes - self.room_for_children()) > 0:
            smallest = self.host_capacity + shortfall + _CHILD_MARGIN_BYTES
            message = f"{format_size(self.host_capacity)} is too little to read {name}: that needs a budget of "
            raise BudgetError.around_figure(message, smallest, ", and the rest of the pipeline may need more")

    def room_for_weights(self) -> dict[str, int]:
        """Give a rough upper bound on the weights that could stay loaded, for each place that has a stated budget."""
        room = dict(self.stated)
        if HOST in room:
            room[HOST] = self.room_for_children() + self.pools[HOST].used - _ENGINE_BYTES
        return room

    def trim(self) -> None:
        """Unload all idle weights, and return free memory to the system."""
        for pool in list(self.pools.values()):
            pool.evict_idle()
        self._release_free_memory()

    def release_all(self) -> None:
        """Trim, and in a process that is all ours, drop the pages of libraries too. It is for a long rest."""
        self.trim()
        if self._is_whole_process:
            # They come back with the next item, so a floor that is measured before then must still count them.
            self._library_bytes = self._library_bytes or file_backed_bytes()
            drop_library_pages()

    def trim_heap(self) -> None:
        """Return freed heap to the system, for a program that has released much of what it set aside."""
        trim_heap(0)

    def close(self) -> None:
        self.close_weights_except(())
        self.trim()
        for block in self.work_blocks.values():
            block.backend.close()

    def _release_free_memory(self) -> None:
        for block in list(self.work_blocks.values()):
            block.backend.release_work()
        trim_heap(0)

    def _session_bytes(self) -> int:
        """Give what the sessions that have opened, and their engines, keep on the host."""
        opened = {key: weights for key, weights in self._weights.items() if weights.has_opened}
        backends = {key[0] for key in opened}
        engines = sum(nbytes for backend, nbytes in self._engine_bytes.items() if backend in backends)
        return engines + sum(weights.session_bytes for weights in opened.values() if not weights.model.must_open)

    def _may_drop_libraries(self) -> bool:
        """Only Linux can, and other engines and drivers keep more of their code in use than the allowance covers."""
        has_only_default_engine = self.work_blocks.keys() <= {(DEFAULT_ENGINE, "cpu")}
        return LINUX and self._is_whole_process and HOST in self.stated and has_only_default_engine

    def _resident_library_bytes(self) -> int:
        loaded = (weights for weights in list(self.pools[HOST].loaded) if weights.is_loaded)
        mapped = bytes_of(weights for weights in loaded if weights.is_mapped)
        return max(0, file_backed_bytes() - mapped)

    def _drop_libraries_over_allowance(self) -> None:
        """The pool calls this when real use is near the budget, and no weights are left to evict."""
        allowed = self._library_bytes + sum(self._engine_bytes.values())
        if self._may_drop_libraries() and self._resident_library_bytes() > allowed:
            drop_library_pages()

    def _unexplained_bytes(self) -> int:
        """Give the resident memory that is neither in a pool nor among a plan's other fixed costs."""
        in_ram = [HOST, *(place for place, budget in self._device_budgets.items() if budget.shares_ram)]
        unexplained = resident_bytes() - sum(self.pools[place].used for place in in_ram) - self._session_bytes()
        if self._library_bytes:
            unexplained += max(0, self._library_bytes - self._resident_library_bytes())
        return unexplained

    def _device_budget(self, place: str, backend: Backend, used_before: int | None) -> Budget:
        device, used = backend.describe(), backend.used_bytes()
        floor = 0  # That of a device that shares RAM is resident memory, and so a part of the host's floor.
        if used is not None and used_before is not None and not device.shares_ram:
            floor = max(0, used - used_before)
        free = device.memory_bytes - (used_before or 0) if device.memory_bytes else _UNLIMITED
        capacity = min(self.stated[place], free) if place in self.stated else int(free * _USABLE_SHARE)
        return Budget(capacity, place in self.stated, floor, device.shares_ram)

    def _limits(self, plan: RuntimePlan, place: str) -> PoolLimits:
        parts = plan.fixed[place]
        fixed = plan.fixed_bytes(place) - parts.get(RESERVED, 0)
        if place == HOST and HOST in self.stated:
            fixed += sum(map(plan.extra_ram, plan.budgets))
        return PoolLimits(
            capacity=plan.allowance(place),
            fixed=fixed,
            planned=plan.committed(place) - plan.fixed_bytes(place),
            least=max((pipeline.least.get(place, 0) for pipeline in plan.plans), default=0),
            queue=parts.get(QUEUE, 0),
            work=parts.get(WORK, 0),
            lanes=plan.lanes,
            keeps_weights=place in plan.resident,
            most_idle_page_bytes=plan.lanes * plan.largest_claim(place),
            baseline=self._floor.baseline if place == HOST else None,
            is_whole_process=self._is_whole_process and place == HOST,
        )
