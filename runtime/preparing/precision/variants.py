"""A variant is a model in one precision on one engine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.parts import NoSuchPart, type_at
from tightrope.runtime.graph.steps import Graph, Infer, ModelUse
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.models import sources
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.types import TensorType

OPENVINO = "openvino"


@dataclass(frozen=True, slots=True)
class Variant:
    """One way to run a model. `notes` say how it was made and chosen, for the plan."""

    engine: str
    precision: str  # original, bf16 or int8.
    int8_key: str | None = None  # The quantised copy, in the cache.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.precision} on {self.engine}"


def as_variant(graph: Graph, defaults: ModelDefaults, model: str, variant: Variant) -> ModelUse:
    """Give one of the graph's models with the file, engine and settings of a variant."""
    use = graph.models[model]
    source = replace(use.source, engine=variant.engine)
    if variant.int8_key:
        copy = sources.resolve_cached(source.file.label, cache.folder_of("int8", variant.int8_key) / "model.onnx")
        signature = replace(
            source.signature,
            weight_bytes=copy.signature.weight_bytes,
            is_dynamically_quantised=copy.signature.is_dynamically_quantised,
        )
        source = replace(
            source,
            file=replace(copy.file, label=f"{source.file.label} in int8"),
            signature=signature,
            weight_files=copy.weight_files,
            digest=copy.digest,
        )
    # To its engine, a quantised copy is just a model to run as it is.
    engine_precision = "bf16" if variant.precision == "bf16" else "original"
    spec = use.spec.model_copy(update={"device": "cpu", "precision": engine_precision})
    use = replace(use, spec=spec, source=source, precision=variant.precision, notes=variant.notes)
    return with_openvino_settings(graph, defaults, model, use)


def with_openvino_settings(graph: Graph, defaults: ModelDefaults, model: str, use: ModelUse) -> ModelUse:
    """Tell OpenVINO how many runs overlap and which sizes the pipeline fixes, since it compiles for those."""
    if use.source.engine != OPENVINO:
        return use
    threads = defaults.stated_threads or usable_cores()
    update: dict[str, Any] = {"options": {"NUM_STREAMS": threads, **use.spec.options}}
    if not use.spec.batch:
        steps = [step for step in walk(graph.steps) if isinstance(step, Infer) and step.model == model]
        shapes = {name: _fixed_shape(graph, steps, name) for name in use.ports}
        update["shapes"] = use.spec.shapes | {name: shape for name, shape in shapes.items() if shape is not None}
    return replace(use, spec=use.spec.model_copy(update=update))


def _fixed_shape(graph: Graph, steps: list[Infer], name: str) -> tuple[int | None, ...] | None:
    """Give the shape that all these steps feed to one input, if it is the same for every item."""
    if any(step.cache for step in steps):  # A decoder's types are those of its largest turn.
        return None
    try:
        kind, *others = {type_at(graph.types[step.inputs[name].slot], step.inputs[name].path) for step in steps}
    except (NoSuchPart, TypeError):
        return None
    return kind.shape if not others and isinstance(kind, TensorType) and kind.is_concrete else None
