"""Asks the engines what placing needs to know: which devices each model could run on, and how fast."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from tightrope.runtime.backends.base import Backend, Device
from tightrope.runtime.backends.registry import backend_class, installed_engines
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.graph.devices import Candidate, ModelDefaults
from tightrope.runtime.graph.steps import Cut, Graph, Infer, ModelUse, Placement
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.planning.estimate import Probes, declared_probes
from tightrope.runtime.preparing.devices import devices_of
from tightrope.runtime.preparing.facts import facts_of
from tightrope.runtime.preparing.jobs import job_for
from tightrope.runtime.system.child import room_for_child
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError, did_you_mean
from tightrope.schemas.facts import HOST, Settings
from tightrope.schemas.spec import DeviceSpec
from tightrope.schemas.units import MiB, format_size

_NUMBERED = ("cuda", "ascend", "bpu")  # Without its number, each of these means the first of its kind.
_ITEM_BYTES = 24 * MiB  # About what the host needs for its own part of a pipeline: lanes, decoding and waiting items.


def find_candidates(
    graph: Graph, defaults: ModelDefaults, backends: BackendTable, stated_budgets: Mapping[str, int]
) -> dict[str, list[Candidate]]:
    """Give the devices that each model might be placed on. A model is measured only where `auto` has a real choice."""
    candidates: dict[str, list[Candidate]] = {}
    named: dict[str, set[str]] = {}  # By engine: the devices that earlier models state, which a later one may follow.
    for model in dict.fromkeys(step.model for step in walk(graph.steps) if isinstance(step, Infer)):
        use = graph.models[model]
        engine, stated = use.source.engine, use.spec.device or defaults.device
        if stated and stated != "auto":
            name = f"{stated}:0" if stated in _NUMBERED else stated
            candidates[model] = [Candidate(stated, placement_on(name, model, use, defaults, backends))]
            named.setdefault(engine, set()).add(name)
            continue
        present = {device.name: device for device in _present_devices(engine)}
        found = []
        for name in dict.fromkeys([*present, "cpu", *sorted(named.get(engine, ()))]):
            candidate = _candidate(name, model, use, defaults, backends)
            if device := present.get(name):
                is_software = device.is_software and name != "cpu"
                capacity = stated_budgets.get(name) or device.memory_bytes
                candidate = replace(candidate, is_present=True, is_software=is_software, capacity=capacity)
            found.append(candidate)
        if sum(candidate.is_present and not candidate.is_software for candidate in found) > 1:
            probes = declared_probes(graph)[model]
            found = [_measured(candidate, use, probes, backends) for candidate in found]
        candidates[model] = found
    return candidates


def placement_on(device: str, model: str, use: ModelUse, defaults: ModelDefaults, backends: BackendTable) -> Placement:
    """Give the model's placement on one device, with its options checked by the engine."""
    backend, common = backends[use.source.engine, device], defaults.devices.get(device, DeviceSpec())
    try:
        shared_options = backend.check_options(common.options, defaults.folder)
        own_options = backend.check_options(use.spec.options, use.folder)
    except PipelineError as error:
        raise PipelineError(f"model {model!r}: {error}") from None
    settings = Settings(
        engine=use.source.engine,
        device=device,
        precision=use.spec.precision or defaults.precision or "original",
        optimize=use.spec.optimize,
        options={**shared_options, **own_options},
        shapes=use.spec.shapes,
        cores=common.cores,
        batch=None if device == "cpu" else use.spec.batch,
    )
    ends_on_host = bool(use.spec.batch) and backend.tensor_place != HOST
    return Placement(settings, backend.place, backend.tensor_place, "", backend.runs_onnx_text, ends_on_host)


def check_places(stated_budgets: Iterable[str], used: Iterable[Backend], engines: Iterable[str]) -> None:
    """Refuse a budget for a place that this machine does not have. `engines` are asked first, and then all others."""
    known = {HOST, *(place for backend in used for place in (backend.place, backend.tensor_place))}
    unknown = set(stated_budgets) - known
    if not unknown:
        return
    for engine in dict.fromkeys([*engines, *installed_engines()]):
        with suppress(TightropeError):
            known |= {device.name for device in devices_of(backend_class(engine))} - {"cpu"}
        if unknown <= known:
            return
    place = min(unknown - known)
    raise PipelineError(f"memory: there is no place {place!r} on this machine{did_you_mean(place, known)}")


def _present_devices(engine: str) -> tuple[Device, ...]:
    kind = backend_class(engine)
    try:
        return devices_of(kind, remember=True) if kind.may_have_accelerators() else (Device("cpu"),)
    except EngineError:  # The engine is missing, and using it will say so.
        return ()


def _candidate(device: str, model: str, use: ModelUse, defaults: ModelDefaults, backends: BackendTable) -> Candidate:
    try:
        return Candidate(device, placement_on(device, model, use, defaults, backends))
    except (EngineError, PipelineError) as error:
        return Candidate(device, None, error)


def _measured(candidate: Candidate, use: ModelUse, probes: Probes, backends: BackendTable) -> Candidate:
    placement = candidate.placement
    if placement is None or not candidate.is_present or candidate.is_software:
        return candidate
    try:
        job = job_for(use, placement.settings, probes, Cut.ALL)
        facts = facts_of(backends[placement.backend], job, content_digest(use.source))
    except (EngineError, PipelineError) as error:
        return replace(candidate, problem=error)
    host_bytes, room = backends[placement.backend].host_bytes(facts) + _ITEM_BYTES, room_for_child()
    if placement.place != HOST and room is not None and host_bytes > room:
        problem = f"it takes about {format_size(host_bytes)} on the host, where the budget leaves {format_size(room)}"
        return replace(candidate, problem=EngineError(problem))
    return replace(candidate, facts=facts, input_bytes=tuple(probe.type.nbytes for probe in probes.values()))
