"""Which device each model runs on: the stated one; else its producer's; else the fastest that fits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from tightrope.runtime.backends.base import Backend, Device
from tightrope.runtime.checking.scope import type_at
from tightrope.runtime.graph.steps import BackendKey, Call, Graph, Infer, ModelUse, Placement, walk
from tightrope.schemas.errors import EngineError, PipelineError, did_you_mean
from tightrope.schemas.facts import HOST, ModelFacts, Probe, Settings
from tightrope.schemas.spec import DeviceSpec
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import format_size

# Round figures for a PCIe bus, and for weights that are read and sent again for each window of items.
_COPY_SECONDS, _COPY_BYTES_PER_SECOND = 50e-6, 8e9
_LOAD_BYTES_PER_SECOND, _ITEMS_PER_LOAD = 1e9, 8


@dataclass(frozen=True, slots=True)
class ModelDefaults:
    """What holds for every model that does not say otherwise."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    devices: Mapping[str, DeviceSpec] = field(default_factory=dict)
    folder: Path = Path()  # What the paths in `devices` start from.

    @property
    def cpu(self) -> DeviceSpec:
        return self.devices.get("cpu", DeviceSpec())

    @property
    def stated_threads(self) -> int | None:
        return self.threads or self.cpu.threads or len(set(self.cpu.cores or ())) or None


class Machine(Protocol):
    """All that `auto` asks of the world outside."""

    @property
    def stated(self) -> Mapping[str, int]:
        """Budgets by place."""

    def devices(self, engine: str) -> Sequence[Device]: ...

    def measure(self, use: ModelUse, settings: Settings, probes: Mapping[str, Probe]) -> ModelFacts: ...


def place(
    graph: Graph, defaults: ModelDefaults, backend_for: Callable[[BackendKey], Backend], machine: Machine | None = None
) -> dict[str, Placement]:
    """Without a `machine`, `auto` is the CPU."""
    placer = _Placer(graph, defaults, backend_for, machine)
    made_by: dict[int, str] = {}  # The model that each tensor comes from, through any ops on tensors.
    for step in walk(graph.steps):
        producer = next((made_by[read.slot] for read in step.reads if read.slot in made_by), None)
        if isinstance(step, Infer):
            placer.place(step, producer)
            made_by |= dict.fromkeys(step.writes, step.model)
        elif isinstance(step, Call) and producer and isinstance(graph.types[step.output], TensorType):
            made_by[step.output] = producer
    used = {"cpu", *(each.settings.device for each in placer.placements.values())}
    for name in sorted(
        defaults.devices.keys() - used
    ):  # Settings for another machine's device are fine; a slip is not.
        if ":" not in name and "did you mean" in (hint := did_you_mean(name.lower(), used)):
            raise PipelineError(f"devices: no model runs on {name!r}{hint}")
    return placer.placements


class _Placer:
    def __init__(
        self,
        graph: Graph,
        defaults: ModelDefaults,
        backend_for: Callable[[BackendKey], Backend],
        machine: Machine | None,
    ) -> None:
        self._backend_for = backend_for
        self._graph = graph
        self._defaults = defaults
        self._machine = machine
        self._weights: Counter[str] = Counter()  # By device, so far.
        self.placements: dict[str, Placement] = {}

    def place(self, step: Infer, producer: str | None) -> None:
        if step.model in self.placements:
            return
        use = self._graph.models[step.model]
        stated, before = use.spec.device or self._defaults.device, self.placements.get(producer or "")
        if stated and stated != "auto":
            device, reason = stated, "as stated"
        elif before and self._follows(before, use.source.engine, is_auto=stated == "auto"):
            device, reason = before.settings.device, f"its input is made there, by {producer}"
        else:
            device, reason = self._fastest(step)
        settings = self._settings(step.model, device)
        backend = self._backend_for((settings.engine, device))
        backend.expect(settings)
        if ends_on_host := bool(use.spec.batch) and backend.tensor_place != HOST:
            reason += "; batches are joined on the host, so each is copied there and back"
        self._weights[device] += use.source.signature.weight_bytes
        self.placements[step.model] = Placement(
            settings, backend.place, backend.tensor_place, reason, backend.runs_onnx_text, ends_on_host
        )

    def _settings(self, model: str, device: str) -> Settings:
        use, defaults = self._graph.models[model], self._defaults
        common, backend = defaults.devices.get(device, DeviceSpec()), self._backend_for((use.source.engine, device))
        try:
            shared = backend.check_options(common.options, defaults.folder)
            options = {**shared, **backend.check_options(use.spec.options, use.folder)}
        except PipelineError as error:
            raise PipelineError(f"model {model!r}: {error}") from None
        return Settings(
            engine=use.source.engine,
            device=device,
            precision=use.spec.precision or defaults.precision or "original",
            optimize=use.spec.optimize,
            options=options,
            shapes=use.spec.shapes,
            cores=common.cores,
            batch=None if device == "cpu" else use.spec.batch,
        )

    def _follows(self, producer: Placement, engine: str, *, is_auto: bool) -> bool:
        if producer.tensor_place == HOST or producer.ends_on_host or producer.settings.engine != engine:
            return False
        return not is_auto or any(
            each.name == producer.settings.device and not each.is_software for each in self._devices(engine)
        )

    def _devices(self, engine: str) -> Sequence[Device]:
        try:
            return self._machine.devices(engine) if self._machine else ()
        except EngineError:  # Using it will say why.
            return ()

    def _fastest(self, step: Infer) -> tuple[str, str]:
        present = self._devices(self._graph.models[step.model].source.engine)
        real = [each for each in present if each.name == "cpu" or not each.is_software]
        said = [f"{each.name} is a software adapter" for each in present if each not in real]
        if len(real) < 2:
            return real[0].name if real else "cpu", "; ".join(said) or "no other device was found"
        seconds, accounts = zip(*(self._cost(step, each) for each in real), strict=True)
        told = [f"{each.name} {account}" for each, account in zip(real, accounts, strict=True)]
        return real[seconds.index(min(seconds))].name, f"the fastest that fits: {'; '.join([*told, *said])}"

    def _cost(self, step: Infer, device: Device) -> tuple[float, str]:
        """Seconds for one item, and how they come about."""
        assert self._machine
        use = self._graph.models[step.model]
        ports, probes = use.ports, {}
        for name, read in step.inputs.items():
            kind = type_at(self._graph.types[read.slot], read.path)
            kind = ports[name].example(kind if isinstance(kind, TensorType) else TensorType(), TensorType())
            if ports[name].batches:
                kind = replace(kind, shape=(ports[name].batches[0], *(kind.shape or ())[1:]))
            probes[name] = Probe(kind)
        try:
            facts = self._machine.measure(use, self._settings(step.model, device.name), probes)
        except (EngineError, PipelineError) as error:
            return math.inf, f"cannot run it ({error})"
        if device.name == "cpu":
            return facts.seconds, f"takes {facts.seconds * 1e3:.3g} ms"
        room = self._machine.stated.get(device.name) or device.memory_bytes or math.inf
        need = max(each.weight_bytes + each.scratch_bytes + each.carry_bytes for each in facts.segments)
        if need + facts.work_bytes > room:
            return math.inf, f"has too little memory for the {format_size(need + facts.work_bytes)} it needs"
        moved = [each.nbytes for each in (*(probe.type for probe in probes.values()), *facts.outputs.values())]
        copies = len(moved) * _COPY_SECONDS + sum(moved) / _COPY_BYTES_PER_SECOND
        swaps = self._weights[device.name] + facts.weight_bytes > room
        loads = swaps * facts.weight_bytes / _LOAD_BYTES_PER_SECOND / _ITEMS_PER_LOAD
        account = f"takes {facts.seconds * 1e3:.3g} ms + {copies * 1e3:.3g} for copies + {loads * 1e3:.3g} for loads"
        return facts.seconds + copies + loads, account
