"""Gives each model the file and engine that its precision calls for."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from tightrope.runtime import cache
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.registry import DEFAULT_ENGINE, backend_class
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.steps import Graph, Infer, ModelUse
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.memo import Memo
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.preparing.devices import devices_of
from tightrope.runtime.preparing.precision.variants import OPENVINO, Variant, as_variant, tuned
from tightrope.runtime.system.child import room_for_child
from tightrope.runtime.system.memory import usable_bytes
from tightrope.schemas.spec import InputSpec
from tightrope.schemas.units import MiB, format_size

_ENGINES = (DEFAULT_ENGINE, OPENVINO)
_CHILD_BYTES = 150 * MiB  # The most that quantising or trying an ordinary segment takes.
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class _Choices:
    variants: dict[str, Variant]

    def are_in_the_cache(self) -> bool:
        return all(cache.find("int8", each.int8_key) for each in self.variants.values() if each.int8_key)


def with_precisions(
    graph: Graph,
    defaults: ModelDefaults,
    calibrate: str | os.PathLike[str] | None,
    backends: BackendTable,
    stated_budgets: Mapping[str, int],
    inputs: Mapping[str, InputSpec],
    content: Callable[[], object],
) -> Graph:
    """`content` gives what the pipeline and its files say, by which the choice is remembered."""
    used = dict.fromkeys(step.model for step in walk(graph.steps) if isinstance(step, Infer))
    graph = _with(graph, {model: tuned(graph, defaults, model, graph.models[model]) for model in used})
    wanted = {model: precision for model in used if (precision := _to_settle(graph.models[model], defaults))}
    calibration = None
    if calibrate is not None:
        from tightrope.runtime.preparing.precision.calibration_folder import calibration_in

        calibration = calibration_in(calibrate, inputs)
        if not wanted:
            _log.warning("the calibration folder is not used, since no model on the CPU is in int8, bf16 or fastest")
    if not wanted:
        return graph

    graph = _with(graph, {model: _as_original(graph.models[model]) for model in wanted})
    machine = (cpu_identity(), [package_identity(each) for each in _ENGINES if find_spec(each)])
    models = {model: content_digest(graph.models[model].source) for model in used}
    asked = (
        wanted,
        defaults.threads,
        defaults.devices,
        stated_budgets,
        calibration and calibration.digest(),
    )
    memo = Memo("precisions", cache.key_of(content(), models, machine, asked), ", ".join(wanted), _Choices)
    if not ((choices := memo.read()) and choices.are_in_the_cache()):
        from tightrope.runtime.preparing.precision.choosing import choose

        if (short := _CHILD_BYTES - _room()) > 0:
            _log.warning(
                "settling the precision may pass the budget by about %s, this once; "
                "`tightrope prepare` can do it beforehand",
                format_size(short),
            )
        items = calibration.items() if calibration else {}
        choices = memo.keep(_Choices(choose(graph, wanted, defaults, backends.__getitem__, items, _room)))
    for model, variant in choices.variants.items():
        _log.info("%s: %s", model, variant.notes[0 if wanted[model] == "fastest" else -1])
    return _with(graph, {model: as_variant(graph, defaults, model, each) for model, each in choices.variants.items()})


def _room() -> int:
    room = room_for_child()
    return usable_bytes() if room is None else room


def _with(graph: Graph, models: Mapping[str, ModelUse]) -> Graph:
    return replace(graph, models={**graph.models, **models})


def _as_original(use: ModelUse) -> ModelUse:
    return replace(use, spec=use.spec.model_copy(update={"precision": "original", "device": "cpu"}))


def _to_settle(use: ModelUse, defaults: ModelDefaults) -> str | None:
    """Other devices and engines, and the other precisions, are their backend's business."""
    precision, device = use.spec.precision or defaults.precision, use.spec.device or defaults.device or "auto"
    if (
        precision not in ("int8", "bf16", "fastest")
        or use.source.engine not in _ENGINES
        or device not in ("auto", "cpu")
    ):
        return None
    if precision == "fastest" and device == "auto":
        present = devices_of(backend_class(use.source.engine), remember=True)
        if any(each.name != "cpu" and not each.is_software for each in present):
            return None
    return precision
