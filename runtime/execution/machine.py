"""What placing and lowering ask of the world outside: devices, measurements and files."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device
from tightrope.runtime.backends.registry import backend_class, installed_engines
from tightrope.runtime.graph.steps import BackendKey, ModelUse
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.preparing.devices import devices_of
from tightrope.runtime.preparing.facts import facts_of
from tightrope.runtime.preparing.jobs import Cut, job_for
from tightrope.schemas.errors import PipelineError, TightropeError, did_you_mean
from tightrope.schemas.facts import HOST, ONNX_TEXT, ModelFacts, ModelFile, Probe, Settings


@dataclass(frozen=True, slots=True)
class ThisMachine:
    backend_for: Callable[[BackendKey], Backend]
    stated: Mapping[str, int]

    def devices(self, engine: str) -> Sequence[Device]:
        kind = backend_class(engine)
        return devices_of(kind, remember=True) if kind.may_have_accelerators() else [Device("cpu")]

    def measure(self, use: ModelUse, settings: Settings, probes: Mapping[str, Probe]) -> ModelFacts:
        backend = self.backend_for((settings.engine, settings.device))
        return facts_of(backend, job_for(use, settings, probes, Cut.ALL), content_digest(use.source))


def text_model(label: str, text: str) -> ModelFile:
    key, name = hashlib.sha256(text.encode()).hexdigest()[:32], f"model{ONNX_TEXT}"
    with cache.building("ops", key, label) as draft:
        if draft:
            (draft / name).write_text(text)
    return ModelFile(label, cache.folder_of("ops", key) / name)


def check_places(stated: Iterable[str], used: Iterable[Backend], engines: Iterable[str]) -> None:
    """A budget for a device that no model uses yet is fine, if the device is there. `engines` are asked first."""
    known = {HOST, *(place for each in used for place in (each.place, each.tensor_place))}
    if not (unknown := set(stated) - known):
        return
    for engine in dict.fromkeys([*engines, *installed_engines()]):
        with suppress(TightropeError):
            known |= {each.name for each in devices_of(backend_class(engine))} - {"cpu"}
        if unknown <= known:
            return
    place = min(unknown - known)
    raise PipelineError(f"memory: there is no place {place!r} on this machine{did_you_mean(place, known)}")
