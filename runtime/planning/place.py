"""Which device each model runs on, and with what settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.planning.graph import BackendKey, Graph, Infer, Placement, walk
from tightrope.schemas.facts import Settings
from tightrope.schemas.spec import DeviceSpec


@dataclass(frozen=True, slots=True)
class Wishes:
    """What holds for every model that does not say otherwise."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    devices: Mapping[str, DeviceSpec] = field(default_factory=dict)


def place(graph: Graph, wishes: Wishes, backend_for: Callable[[BackendKey], Backend]) -> dict[str, Placement]:
    placements = {}
    for model in dict.fromkeys(step.model for step in walk(graph.steps) if isinstance(step, Infer)):
        use = graph.models[model]
        stated = use.spec.device or wishes.device or "auto"
        device = "cpu" if stated == "auto" else stated
        common = wishes.devices.get(device, DeviceSpec())
        settings = Settings(
            engine=use.source.engine,
            device=device,
            precision=use.spec.precision or wishes.precision or "original",
            optimize=use.spec.optimize,
            options=common.options | use.spec.options,
            shapes=use.spec.shapes,
            cores=common.cores,
        )
        backend = backend_for((settings.engine, device))
        reason = "it is the only device" if stated == "auto" else "as stated"
        placements[model] = Placement(settings, backend.place, backend.tensor_place, reason)
    return placements
