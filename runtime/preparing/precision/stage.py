"""The precision stage of compile.py. It gives each model the file and the engine that its precision calls for.

`precision_request` says what must be chosen. `remembered_variants` or else `choosing.choose_variants` answers it, and
`with_variants` applies the answer. The other precisions, and all precisions on other devices, are the engines' own.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.registry import DEFAULT_ENGINE, backend_class
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.steps import Graph, Infer, ModelUse
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.memo import Memo
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.preparing.devices import devices_of
from tightrope.runtime.preparing.precision.variants import OPENVINO, Variant, as_variant, with_openvino_settings

_ENGINES = (DEFAULT_ENGINE, OPENVINO)
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class PrecisionRequest:
    """The precisions that must be chosen for one pipeline, if any."""

    graph: Graph  # The models in `wanted` are at their original precision in it, and on the CPU.
    defaults: ModelDefaults
    wanted: Mapping[str, str]  # By model: int8, bf16 or fastest.


@dataclass(frozen=True, slots=True)
class _ChosenVariants:
    variants: dict[str, Variant]


def precision_request(graph: Graph, defaults: ModelDefaults) -> PrecisionRequest:
    """Find the models of a checked graph whose precision this stage must choose."""
    models, wanted = dict(graph.models), {}
    for model in _models_run(graph):
        use = with_openvino_settings(graph, defaults, model, graph.models[model])
        if precision := _precision_to_choose(use, defaults):
            wanted[model] = precision
            use = replace(use, spec=use.spec.model_copy(update={"precision": "original", "device": "cpu"}))
        models[model] = use
    return PrecisionRequest(replace(graph, models=models), defaults, wanted)


def choice_key(request: PrecisionRequest, *circumstances: Any) -> str:
    """Give the key that a choice is remembered by. `circumstances` are whatever else should make it be made again."""
    graph, defaults = request.graph, request.defaults
    models = {model: content_digest(graph.models[model].source) for model in _models_run(graph)}
    machine = (cpu_identity(), [package_identity(engine) for engine in _ENGINES if find_spec(engine)])
    return cache.key_of(models, machine, request.wanted, defaults.threads, defaults.devices, *circumstances)


def remembered_variants(key: str) -> dict[str, Variant] | None:
    """Give the variants that were chosen before, if they and their int8 copies are still in the cache."""
    choice = Memo("precisions", key, "", _ChosenVariants).read()
    if choice is None:
        return None
    copies = [variant.int8_key for variant in choice.variants.values() if variant.int8_key]
    return choice.variants if all(cache.find("int8", copy) for copy in copies) else None


def remember_variants(key: str, variants: dict[str, Variant]) -> None:
    Memo("precisions", key, ", ".join(variants), _ChosenVariants).keep(_ChosenVariants(variants))


def with_variants(request: PrecisionRequest, variants: Mapping[str, Variant]) -> Graph:
    """Give the request's graph with each model as it is to run."""
    graph, models = request.graph, dict(request.graph.models)
    for model, variant in variants.items():
        _log.info("%s: %s", model, variant.notes[0 if request.wanted[model] == "fastest" else -1])
        models[model] = as_variant(graph, request.defaults, model, variant)
    for model in _models_run(graph):
        models[model] = _with_batch_warning(model, models[model])
    return replace(graph, models=models)


def _models_run(graph: Graph) -> list[str]:
    return list(dict.fromkeys(step.model for step in walk(graph.steps) if isinstance(step, Infer)))


def _precision_to_choose(use: ModelUse, defaults: ModelDefaults) -> str | None:
    precision = use.spec.precision or defaults.precision
    device = use.spec.device or defaults.device or "auto"
    if precision not in ("int8", "bf16", "fastest"):
        return None
    if use.source.engine not in _ENGINES or device not in ("auto", "cpu"):
        return None
    if precision == "fastest" and device == "auto":
        present = devices_of(backend_class(use.source.engine), remember=True)
        if any(other.name != "cpu" and not other.is_software for other in present):
            return None
    return precision


def _with_batch_warning(model: str, use: ModelUse) -> ModelUse:
    if (use.spec.batch or 1) == 1 or not use.source.signature.is_dynamically_quantised:
        return use
    warning = (
        f"with `batch: {use.spec.batch}`, dynamic quantisation takes its ranges over the whole batch, so an item's "
        "answer depends on the items beside it; remove `batch` to give each item the answer that it gets alone"
    )
    _log.warning("model %r: %s", model, warning)
    return replace(use, notes=(*use.notes, warning))
